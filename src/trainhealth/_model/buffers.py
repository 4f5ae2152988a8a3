"""Copies of a model's buffers, such as BatchNorm's statistics, and putting them back.

Those of one device and dtype are one flat tensor, so that any number of them costs a few kernels.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import getitem, is_
from typing import Any, NamedTuple

import torch
from torch import nn

from .._values.tensors import wide_sum
from .modules import ModelContents

_flatten: Any = torch._utils._flatten_dense_tensors
_unflatten: Any = torch._utils._unflatten_dense_tensors

STATISTIC_NAMES = "running_mean", "running_var"
#: In elements. Most larger tensors are constant, and copying them at each step would be felt.
SMALL = 2**18
#: A second copy of a larger buffer might not fit in memory, nor might more than this in all.
MAX_COPIED, _MAX_ON_HOST = 2**26, 2**28
#: Steps between readings of a large buffer, since a write through `.data` leaves no other trace.
_READ_EVERY, _FIRST_READINGS = 64, 4
#: More frozen elements than this that a forward pass changes are a teacher, which no batch spoils.
_MAX_FROZEN = 2**24


class Slot(NamedTuple):
    """A buffer, and its place in a module."""

    module: nn.Module
    key: str
    buffer: torch.Tensor
    size: int
    table: str = "_buffers"

    def present(self) -> torch.Tensor | None:
        """What the slot holds now, unless that has changed its form, as a cache does."""
        table, old = getattr(self.module, self.table), self.buffer
        new = table[self.key] if self.key in table else None  # noqa: SIM401 (TorchScript has no get)
        if new is None or new.numel() != self.size:
            return None
        if new is old:
            return new
        is_alike = (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device)
        return new if is_alike and _is_writable(new) else None


def slots_of(modules: Iterable[nn.Module], table: str = "_buffers") -> list[Slot]:
    """The buffers, or the tensors of another table, that can be copied and put back."""
    return [
        Slot(module, key, buffer, buffer.numel(), table)
        for module in modules
        for key, buffer in getattr(module, table).items()
        if buffer is not None and _is_writable(buffer) and 0 < buffer.numel() <= MAX_COPIED
    ]


def _frozen_slots(modules: Iterable[nn.Module]) -> list[Slot]:
    """The frozen parameters that a batch might spoil. An embedding's `max_norm` does no harm."""
    modules = (module for module in modules if vars(module).get("max_norm") is None)
    frozen = (slot for slot in slots_of(modules, "_parameters") if not slot.buffer.requires_grad)
    return [slot for slot in frozen if slot.buffer.is_floating_point()]


def running_statistics(model: nn.Module) -> list[torch.Tensor]:
    """The buffers of norm layers, which no training loss depends on, and every evaluation does."""
    named = ((name, buffer) for name, buffer in model.named_buffers() if _is_writable(buffer))
    return [buffer for name, buffer in named if name.endswith(STATISTIC_NAMES)]


class Group:
    """Buffers of one device and dtype."""

    def __init__(self, slots: list[Slot]) -> None:
        self.slots = slots
        self.buffers = [slot.buffer for slot in slots]
        self.sizes = [slot.size for slot in slots]
        self.size = sum(self.sizes)
        #: Set once their `_probe` has turned out to be non-finite in health, as with a mask.
        self.holds_infinity = False
        self._tables = [getattr(slot.module, slot.table) for slot in slots]
        self._keys = [slot.key for slot in slots]

    def is_in_place(self) -> bool:
        """Whether the slots still hold these very tensors."""
        try:
            return all(map(is_, map(getitem, self._tables, self._keys), self.buffers))
        except KeyError:
            return False

    def live(self, saved: torch.Tensor) -> list[torch.Tensor]:
        """What the slots hold now. For a buffer that is gone, its part of `saved` stands in."""
        pairs = zip(map(Slot.present, self.slots), saved.split(self.sizes), strict=True)
        return [part if buffer is None else buffer for buffer, part in pairs]


def grouped(slots: Iterable[Slot]) -> list[Group]:
    by_kind = defaultdict(list)
    for slot in slots:
        by_kind[slot.buffer.device, slot.buffer.dtype].append(slot)
    return list(map(Group, by_kind.values()))


class SavedBuffers:
    """A copy of buffers. Making it never waits for a GPU."""

    def __init__(self, groups: Sequence[Group], constants: Sequence["_Constant"] = ()) -> None:
        self.copies = [(group, _flat_copy(group.buffers)) for group in groups]
        self._constants = constants

    def turned_bad(self) -> list[Slot]:
        """The buffers in which an element that was finite is so no longer. Waits for the device."""
        found = []
        for group, saved in self.copies:
            if saved.is_floating_point():
                group.holds_infinity = not _probe(saved).isfinite()
                parts = _has_turned(group, saved).cpu().split(group.sizes)
                found += [slot for slot, part in zip(group.slots, parts, strict=True) if part.any()]
        return found

    def has_new_nan(self) -> bool:
        return any(getattr(slot.module, slot.key).isnan().any() for slot in self.turned_bad())

    def restore(self) -> None:
        for group, saved in self.copies:
            # Through `.data`: a buffer whose version changes breaks a pending backward pass.
            live = [buffer.data for buffer in group.live(saved)]
            torch._foreach_copy_(live, _unflatten(saved, live))
        for constant in self._constants:
            constant.repair()


class _Constant:
    """A large buffer that steps have not been seen to change. It is copied once, to the host."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self._has_just_changed = False
        self._copy(float(wide_sum(slot.buffer)))

    def _copy(self, checksum: float) -> None:
        self._checksum, self._version = checksum, self.slot.buffer._version
        self._saved = self.slot.buffer.detach().to("cpu", copy=True)

    def keeps_changing(self, *, must_read: bool) -> bool:
        """Whether it has changed at two steps in a row. One change, such as a load, is copied."""
        buffer, had_changed = self.slot.buffer, self._has_just_changed
        if not (must_read or had_changed or buffer._version != self._version):
            return False
        checksum, self._version = float(wide_sum(buffer)), buffer._version
        self._has_just_changed = checksum != self._checksum and not math.isnan(checksum)
        if self._has_just_changed and not had_changed:
            self._copy(checksum)
        return self._has_just_changed and had_changed

    def repair(self) -> None:
        buffer = self.slot.present()
        if buffer is not None and math.isfinite(self._checksum) and not wide_sum(buffer).isfinite():
            buffer.data.copy_(self._saved)


class BufferSaver:
    """Saves a model's buffers at each step, and goes through the model only when it has changed."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._saves = 0
        self._groups: list[Group] = []
        #: By module and key, the large buffers: those that are constant, and the others.
        self._constants: dict[tuple[nn.Module, str], _Constant] = {}
        self._changing: set[tuple[nn.Module, str]] = set()
        self._contents: ModelContents | None = None
        #: The frozen parameters that serve as buffers, and what all held before the first pass.
        self._frozen: set[tuple[nn.Module, str]] = set()
        self._checksums: list[tuple[Slot, torch.Tensor]] | None = None

    def before_pass(self) -> None:
        if self._checksums is None:
            frozen = _frozen_slots(self._model.modules())
            self._checksums = [(slot, wide_sum(slot.buffer)) for slot in frozen]

    def after_pass(self) -> None:
        """From now on, save the frozen parameters that the first pass has changed: a codebook."""
        if self._checksums:
            checksums, self._checksums = self._checksums, []
            changed = [
                slot
                for slot, before in checksums
                if slot.present() is slot.buffer and not wide_sum(slot.buffer).equal(before)
            ]
            if sum(slot.size for slot in changed) <= _MAX_FROZEN:
                self._frozen, self._contents = {(slot.module, slot.key) for slot in changed}, None

    def save(self) -> SavedBuffers:
        if not self._contents or self._contents.have_changed():
            self._scan()
        if self._constants:
            self._review_constants()
        self._saves += 1
        saved = SavedBuffers(self._groups, list(self._constants.values()))
        for group, copy in saved.copies:
            if copy.numel() != group.size:  # a buffer has been resized in place
                self._scan()
                return SavedBuffers(self._groups, list(self._constants.values()))
        return saved

    def probes(self, saved: SavedBuffers) -> list[torch.Tensor]:
        """Numbers on the device, which are all finite unless a buffer may have turned bad."""
        probes = []
        for group, copy in saved.copies:
            if not copy.is_floating_point():
                continue
            if group.holds_infinity:
                probes.append(torch.where(_has_turned(group, copy).any(), math.nan, 0.0))
            else:
                probes.append(
                    _probe(_flatten(group.buffers if group.is_in_place() else group.live(copy)))
                )
        return probes

    def _scan(self) -> None:
        tables = ("_buffers", "_parameters") if self._frozen else ("_buffers",)
        self._contents = ModelContents(self._model, *tables)
        frozen = _frozen_slots({module for module, _ in self._frozen})
        copied = [slot for slot in frozen if (slot.module, slot.key) in self._frozen]
        known, self._constants, room = self._constants, {}, _MAX_ON_HOST
        for slot in slots_of(self._contents.modules):
            place = slot.module, slot.key
            if slot.size <= SMALL or place in self._changing:
                copied.append(slot)
            elif slot.buffer.is_floating_point() and (room := room - slot.size) >= 0:
                constant = known.get(place)
                if constant is None or constant.slot.present() is None:
                    constant = _Constant(slot)
                constant.slot, self._constants[place] = slot, constant
        self._groups = grouped(copied)

    def _review_constants(self) -> None:
        must_read = self._saves < _FIRST_READINGS or self._saves % _READ_EVERY == 0
        constants = self._constants.items()
        if found := {at for at, buffer in constants if buffer.keeps_changing(must_read=must_read)}:
            self._changing |= found
            self._scan()


def _flat_copy(buffers: list[torch.Tensor]) -> torch.Tensor:
    flat: torch.Tensor = _flatten(buffers)
    flat = flat.detach() if flat.requires_grad else flat
    return flat.clone() if len(buffers) == 1 else flat  # of one tensor it is a view


def _probe(flat: torch.Tensor) -> torch.Tensor:
    """A number that is finite only if all of them are. BLAS is the fastest way to one."""
    return (
        flat.dot(flat) if flat.dtype is torch.float32 and not flat.requires_grad else wide_sum(flat)
    )


def _has_turned(group: Group, saved: torch.Tensor) -> torch.Tensor:
    """For each element, whether it was finite and is so no longer."""
    has_turned: torch.Tensor = saved.isfinite() > _flatten(group.live(saved)).isfinite()
    return has_turned


def _is_writable(buffer: torch.Tensor) -> bool:
    return (
        type(buffer) in (torch.Tensor, nn.Parameter)
        and buffer.layout == torch.strided
        and not (buffer.is_meta or buffer.is_quantized or buffer.is_inference())
        and (buffer.element_size() > 1 or not buffer.is_floating_point())  # float8 has few kernels
        and 0 not in buffer.stride()  # an expanded constant cannot be written to
    )
