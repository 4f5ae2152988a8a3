"""What `protect` makes of a plain loop: which batch a pass is of, and when a step is over."""

import math
from collections import UserDict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .._batches.tree import version, with_children
from .._diagnose.calls import ModelCall
from .._diagnose.own_loss import LossReader, LossSettings
from .._diagnose.tracked_batch import BatchRegistry, TrackedBatch
from .._hooks import Handle
from .._log import log
from .._model.context import ForwardContext
from .._model.hooks import hidden_from_copies
from .._model.optimizers import gradients_of
from .._values.tensors import one_number
from .._values.transfer import PendingValue
from .._watchdog.watchdog import core_of
from .._writer.writer import SummaryWriter, link_of
from .buffers import SavedBuffers
from .hooks import ForwardHooks, backward_loss
from .left_out import LeftOutBatches
from .monitor import StepMonitor
from .protection import Protection
from .step import MicroBatch, Step, unseen_batch
from .step_hooks import StepHooks

Scalar: TypeAlias = tuple[str, float | PendingValue, int]

#: How far a prefetcher may run ahead of the loop, for a batch still to be replayed.
_MAX_DELIVERED = 3


class _Delivery(NamedTuple):
    tracked_batch: TrackedBatch
    #: With the random state that it met, if there is a `loss_fn`.
    context: ForwardContext | None
    #: Of a mapping, as the loader gave it.
    fields: dict[Any, Any]

    def with_popped_fields(self) -> TrackedBatch:
        """`batch.pop("labels")` is common."""
        batch = self.tracked_batch.batch
        if not self.fields or self.fields.keys() <= batch.keys():
            return self.tracked_batch
        return self.tracked_batch.holding(with_children(batch, self.fields | dict(batch)))


class LoopObserver:
    """Feeds a monitor from hooks on the model, the optimizers and the writer.

    Gradients alone are enough. The model's own hooks never fire if the loop calls its parts, or
    from inside a compiled graph. Hooks on a few parameters then tell of the backward pass, the
    batch is the one that `track` gave last, and the buffers are those that the last step left.
    """

    def __init__(
        self,
        monitor: StepMonitor,
        protection: Protection,
        registry: BatchRegistry,
        writer: SummaryWriter | None,
        *,
        has_loss_fn: bool,
    ) -> None:
        self._monitor = monitor
        self._protection = protection
        self._registry = registry
        self._has_loss_fn = has_loss_fn
        #: What `track` has given last.
        self._delivered: list[_Delivery] = []
        self._spare_buffers: SavedBuffers | None = protection.buffers.save()
        #: The optimizers that have made this step, and the gradients that the others had then.
        self._stepped: list[Optimizer] = []
        self._checked: dict[Optimizer, object] = {}
        #: Those with a backward pass or a pace of their own, as in a GAN. What they hold at
        #: another's turn is left over from their last, so it is checked only at their own.
        self._apart: set[Optimizer] = set()
        self._warned_of_ranks = False
        self._loss_reader = LossReader()
        self.left_out = LeftOutBatches(monitor, protection)
        self._forward_hooks = ForwardHooks(
            protection.model, monitor, self._begin_batch, self._on_backward
        )
        self.step_hooks = StepHooks(monitor, protection.stepper, self._before, self._after)
        #: Those whose gradients have been zeroed since the last backward pass.
        self._zeroed: set[Optimizer] = set()
        for optimizer in protection.stepper.optimizers:
            self.step_hooks.wrap(optimizer, "zero_grad", self._zero_grad)
        self._backward_pass = self._checked_pass = -1
        self._last_step = Step()
        self._handles: list[Handle | RemovableHandle] = [
            parameter.register_post_accumulate_grad_hook(lambda _: self._on_backward())
            for optimizer in protection.stepper.optimizers
            for parameter in _first_and_last_trained(optimizer)
        ]
        if not isinstance(protection.model, torch.jit.ScriptModule):  # which takes no hooks
            handle = protection.model.register_load_state_dict_post_hook(self._on_load)
            self._handles.append(hidden_from_copies([handle]))
        if writer is not None and link_of(writer).watchdog is not monitor.watchdog:
            self._handles.append(link_of(writer).scalar_hooks.register(self._on_scalar))

    def remove(self) -> None:
        self._forward_hooks.remove()
        self.step_hooks.remove()
        for handle in self._handles:
            handle.remove()

    def note_delivered(self, batch: TrackedBatch) -> None:
        context = self._protection.recorder.context() if self._has_loss_fn else None
        fields = dict(batch.batch) if isinstance(batch.batch, dict | UserDict) else {}
        self._delivered = [
            *self._delivered[1 - _MAX_DELIVERED :],
            _Delivery(batch, context, fields),
        ]

    def _on_load(self, *_: object) -> None:
        """A skipped step must not bring back the buffers from before a checkpoint was loaded."""
        step, save = self._monitor.step, self._protection.buffers.save
        step.buffers = step.buffers and save()
        self._spare_buffers = self._spare_buffers and save()

    def _begin_batch(self, call: ModelCall) -> MicroBatch:
        ranks = self._protection.ranks
        wrapper = nn.parallel.DistributedDataParallel._active_ddp_module
        if wrapper and ranks.group is None:  # the user has given us the model inside it
            ranks.join(wrapper.process_group)
        tracked = self._registry.identify_call(call)
        deliveries = (it for it in self._delivered if it.tracked_batch.origin is tracked.origin)
        delivery = next(deliveries, None)
        context = delivery.context if delivery else None
        if delivery and (context or tracked is delivery.tracked_batch):
            tracked = delivery.with_popped_fields()
        earlier = tuple(it.tracked_batch for it in reversed(self._delivered[:-1]))
        batch = self._monitor.begin_batch(
            replace(tracked, earlier=earlier), can_replay=bool(context)
        )
        if context:  # `loss_fn` may draw random numbers before it calls the model
            batch.context = replace(batch.context, random=context.random)
        # A lost device allows no backward pass.
        batch.loss_settings = LossSettings(self._loss_reader.settings.ignore_index)
        return batch

    def _on_backward(self, batch: MicroBatch | None = None) -> None:
        """From a hook on an output of `batch`, or else on a parameter."""
        if torch.compiler.is_compiling():
            return
        step, is_new = self._monitor.step, torch._C._current_graph_task_id() != self._backward_pass
        self._backward_pass = torch._C._current_graph_task_id()
        is_training, loss = backward_loss() if is_new else (False, None)
        if is_training and batch and len(step.batches) > 1 and not self._has_gradients():
            # The loop has thrown the gradients of the earlier batches away.
            step.batches = [it for it in step.batches if it is batch or not it.is_term]
        if batch:
            batch.is_used = True
        if is_training:
            self._zeroed.clear()
            self.left_out.note_backward()
        if not batch:
            if not is_training or any(it.is_used and not it.is_term for it in step.batches):
                return  # which `Guard.loss` has recorded
            batch = unseen_batch()
            if self._delivered:
                delivery = self._delivered[-1]
                tracked, context = delivery.with_popped_fields(), delivery.context
                batch = MicroBatch(tracked, context or batch.context, can_replay=bool(context))
            step.add_batch(batch)
        if loss is not None:
            value = one_number(loss)
            batch.loss = value + batch.loss if batch.is_term and batch.loss is not None else value
            batch.is_term, batch.loss_settings = True, self._loss_reader.read(loss)
            self.step_hooks.note_loss(value, has_ranks=self._protection.ranks.group is not None)

    def _has_gradients(self) -> bool:
        optimizers = (it for it in self._protection.stepper.optimizers if it not in self._zeroed)
        return any(next(gradients_of(it), None) is not None for it in optimizers)

    def _zero_grad(
        self, zero_grad: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        """With `set_to_none=False`, nothing short of reading the gradients would show this."""
        self._zeroed.add(optimizer)
        zero_grad(*args, **kwargs)

    def _before(self, optimizer: Optimizer) -> None:
        optimizers = self._protection.stepper.optimizers
        if optimizer in self._stepped:  # the others take turns less often, if at all
            self._apart.update(it for it in optimizers if it not in self._stepped)
            self._end_step()
        step = self._monitor.step
        if not self._stepped:
            if step.buffers is None:
                step.buffers, self._spare_buffers = self._spare_buffers, None
            self._warn_if_alone()
            others = [it for it in optimizers if it is not optimizer and it not in self._apart]
            self._monitor.before_update([optimizer, *others])
            self._checked = {it: _fingerprint(it) for it in others}
            self._checked_pass = self._backward_pass
        elif self._checked_pass != self._backward_pass:
            self._apart.update([self._stepped[0], optimizer])
            self._monitor.before_update([optimizer])
        elif self._checked.get(optimizer) != _fingerprint(optimizer):
            self._apart.discard(optimizer)
            self._monitor.before_update([optimizer])

    def _after(self, optimizer: Optimizer) -> None:
        self._stepped.append(optimizer)
        if len(self._stepped) == len(self._protection.stepper.optimizers):
            try:
                self._end_step()
            finally:
                # After the watchdog's turn, which may have rolled the model back.
                is_blind = not self._forward_hooks.has_fired
                self._spare_buffers = self._protection.buffers.save() if is_blind else None
                self._forward_hooks.has_fired = False
        elif self._apart or self._last_step.outcome is None:
            # If this turns out to have ended the step, the next one's passes will be over by then.
            self._spare_buffers = self._protection.buffers.save()

    def _end_step(self) -> None:
        self._stepped, self._last_step = [], self._monitor.step
        self._monitor.end_step()

    def _warn_if_alone(self) -> None:
        if self._warned_of_ranks or not (dist.is_available() and dist.is_initialized()):
            return
        self._warned_of_ranks = True
        if self._protection.ranks.group is None and dist.get_world_size() > 1:
            log.warning(
                "protect found neither DDP nor FSDP around the model, so this rank decides alone "
                "which steps to skip. If the ranks share their gradients in another way, pass "
                "group=torch.distributed.group.WORLD."
            )

    def _on_scalar(self, scalar: Scalar) -> None:
        """For a watchdog that the writer does not feed: the loss, where no hook has seen one."""
        if (watchdog := self._monitor.watchdog) is None:
            return
        core, (tag, value, number), step = core_of(watchdog), scalar, self._last_step
        if not core.watches(tag) or core.sync or not core.is_training_loss(tag):
            return
        # Bad steps are known by their gradients, while a running mean may stay NaN for good.
        is_blind = step.outcome == "applied" and step.judged_loss is None
        if is_blind and isinstance(value, float) and math.isfinite(value):
            core.feed(tag, value, number)


def _first_and_last_trained(optimizer: Optimizer) -> set[torch.Tensor]:
    parameters = (it for group in optimizer.param_groups for it in group["params"])
    trained = [it for it in parameters if it.requires_grad and not nn.parameter.is_lazy(it)]
    return {*trained[:1], *trained[-1:]}


def _fingerprint(optimizer: Optimizer) -> list[tuple[int, int]]:
    return [(id(it), version(it)) for it in gradients_of(optimizer)]
