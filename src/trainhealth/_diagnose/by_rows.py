"""The methods of diagnosis that need no `loss_fn`: from one call of the model, and from the batch.

A row in which the failure shows is only a suspect, since the formula, a random number or the device
may have hit any row. It is guilty if it holds bad values, or if it fails again in a replay that
owes nothing to the loop.

A row of the model's input becomes a dataset index only if it is shown to be the loader's row, and
that to be one sample's.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from .._batches.reload import Refetcher
from .._batches.rows import (
    batch_first,
    copied_from,
    is_spoiled_copy,
    is_taken_from,
    kept_their_place,
    sequence_first,
    swapped,
)
from .._batches.tracking import Origin
from .._batches.tree import (
    Path,
    mapped,
    nonfinite_rows,
    row_count,
    same,
    sample_lists,
    spelled,
    tensors,
    with_rows,
)
from .._model.modules import Names
from .._values.tensors import bad_kinds, largest_finite
from .by_replay import (
    NOT_REPEATED,
    UNLUCKY_MASK,
    UNUSUAL,
    Diagnoser,
    FailedBatch,
    explained,
    extremes,
)
from .calls import ModelCall
from .causes import IGNORE_INDEX, no_labels
from .edges import edge_of
from .finding import Doubt, Finding, accusing, only_suspected, opening, with_remark
from .own_loss import unscored_labels
from .replay import LossFn, Replayer, ReplayResult, Unsafe
from .retries import cleared_if_random
from .tracked_batch import TrackedBatch
from .trial_batches import TrialBatches
from .weights import enormous

Rows = frozenset[int]

#: A row stands out if its gradient is this many times that of the usual rows.
_STANDS_OUT = 10
#: If the other rows' gradients have grown so much too, the run is diverging.
_BLOWN_UP = 30
#: A row's values are extreme at this many times those of a good batch, and of the median row. At
#: the second ratio their square overflows.
_EXTREME, _OVERFLOWING = 100, 1e18
#: The loop's values may be bad in the next row too.
_STAND_INS = 4
_LABEL_TYPES = (torch.int64, torch.int32, torch.int16, torch.uint8)

_BY_REPLAY = "The evidence is from replays of the model alone."
_BY_GRADIENT = (
    "The evidence is the gradient of the model's output, which is {} in no other row. "
    "The loss was not replayed."
)
_TO_SETTLE = (
    "That is no proof against the data: the loss, a random number that the loop draws, or the "
    "device may hit any row. A loss_fn would settle it, and so may later failures."
)
_LOOPS_VALUES = "The cause is in values that the loop has made, perhaps at random. " + _TO_SETTLE
_BY_DATA = "The evidence is {} in {}, where the other rows have none. The loss was not replayed."
_BY_SHAPE = "The evidence is the batch's labels and the shape of the model's output."
_LOOPS_LABELS = "The loop itself has masked the labels, perhaps at random, so no sample is named."
_NO_CALL = (
    "No call of the model was seen, or its inputs were too large to keep. A call is not seen "
    "before protection begins, inside a compiled graph, or if only parts are called. With a "
    "loss_fn and track(), the batch can be replayed."
)
_NO_ROWS = (
    "No row stands out in the batch or in the gradient of the model's output, as when the loss "
    "divides by zero or takes the mean or std of too few elements. With a loss_fn the batch can "
    "be replayed."
)


class BatchEvidence:
    """Diagnoses from the loader's batch, with no replay. `finding` holds what is known."""

    def __init__(self, failed: FailedBatch, refetcher: Refetcher | None) -> None:
        self._failed, self._tracked_batch = failed, failed.tracked_batch
        self._trials = TrialBatches(failed.tracked_batch, None, refetcher)
        self.finding = opening(failed.failure)
        if failed.failure.kind == "spike":
            self.finding = replace(self.finding, _source=failed.extremes())
        elif failed.failure.kind == "loss" and (cause := failed.loss_settings.ctc_cause()):
            self.finding = explained(self.finding, cause)

    def by_rows(self) -> Finding | None:
        """Name the rows that hold bad values."""
        corrupt, kind = self._bad_rows(), self._failed.failure.kind
        if corrupt and self._failed.good and kind in ("loss", "gradient", "spike"):
            return self._by_data(*next(iter(corrupt.items())), are_extreme=kind == "spike")
        return None

    def undecided(self) -> Finding:
        """What is known so far, with the reason why it is no more."""
        if self._failed.can_call_loss_fn or self.finding._cause:  # a replay was refused, or traced
            return self.finding
        return with_remark(self.finding, _NO_ROWS if self._failed.call else _NO_CALL)

    def by_labels(self) -> Finding | None:
        """Name the rows whose label is out of range, for an error that nobody has seen raised."""
        failed, size = self._failed, self._tracked_batch.size
        batch, good = batch_first(self._loaded(), size), failed.good_batch
        ignored = failed.loss_settings.ignore_index
        if not (found := failed.call and unscored_labels(batch, size, good, failed.call, ignored)):
            return None
        rows, cause = found
        finding = Finding("inconclusive", _symptom=failed.failure.symptom, _reason=_BY_SHAPE)
        return self._naming(explained(finding, cause), rows)

    def by_state(self, names: Names) -> Finding | None:
        """Give the verdict if the batch has no labels, or the weights are plainly at fault."""
        failed, finding = self._failed, self.finding
        if looks_empty(failed):
            return self._blame_empty(explained(finding, no_labels(_ignored_label(failed))))
        if blamed := failed.blame_nonfinite_weights(finding, names):
            return blamed
        fact = enormous(names) or failed.divergence
        return failed.blame_weights(finding, fact) if fact else None

    def _blame_empty(self, finding: Finding) -> Finding:
        """Accuse all samples of a batch with no labels, if they never have any."""
        if not (self._failed.good and self._trials.can_load()):
            return finding
        if masked := self._blame_masking(finding, _ignored_label(self._failed)):
            return masked
        reason = "The evidence is the batch's labels, which are the same when loaded again."
        return accusing(replace(finding, _reason=reason), self._tracked_batch.keys)

    def _blame_masking(
        self, finding: Finding, ignored: int, rows: Rows | None = None
    ) -> Finding | None:
        """Blame the masking for missing labels, unless these rows never have any."""

        def is_empty(batch: Any) -> bool:
            if rows is None:
                return _has_no_labels(batch, ignored)
            size = self._tracked_batch.size
            fields = with_rows(batch_first(batch, size), size).values()
            return _has_no_labels([field[sorted(rows)] for field in fields], ignored)

        finding = replace(finding, positions=(), descriptions=())
        if not is_empty(self._tracked_batch.batch):
            return replace(finding, verdict="inconclusive", _reason=_LOOPS_LABELS)
        if self._trials.passes_when_loaded_anew(is_empty):
            return replace(finding, verdict="rng", _reason=UNLUCKY_MASK)
        return None

    def _bad_rows(self) -> dict[Path, Rows]:
        """By field, the few rows with unintended NaN or Inf, or in a spike extreme values."""
        if not self._tracked_batch.is_faithful():
            return {}
        size, good = self._tracked_batch.size, self._failed.good
        batch = batch_first(self._tracked_batch.batch, size)
        if self._failed.failure.kind == "spike":
            return _few(_extreme_rows(batch, size, self._failed.good_batch), size)
        allowed = nonfinite_rows(good.batch, good.size or None) if good else {}
        found = _few(nonfinite_rows(batch, size), size)
        return {field: rows for field, rows in found.items() if field not in allowed}

    def _by_overflow(self) -> Finding | None:
        """Name the rows with values whose square is no longer finite."""
        batch, good = self._tracked_batch, self._failed.good_batch
        found = _few(_extreme_rows(batch.batch, batch.size, good, _OVERFLOWING), batch.size)
        if found and batch.is_faithful():
            return self._by_data(*next(iter(found.items())), are_extreme=True)
        return None

    def _by_data(self, field: Path, rows: Rows, *, are_extreme: bool) -> Finding:
        """Accuse rows for the values that they hold in this field."""
        what = "extreme values" if are_extreme else "NaN or Inf"
        remark = _BY_DATA.format(what, spelled("batch", field))
        return self._checked_by_reloading(self._naming(with_remark(self.finding, remark), rows))

    def _checked_by_reloading(self, finding: Finding) -> Finding:
        """Clear samples that are accused of bad values, if a random transform makes those."""
        real, good = self._tracked_batch.batch, self._failed.good_batch
        fields = _nonfinite_fields(real) - _nonfinite_fields(good)

        def is_bad(batch: Any) -> bool:
            if fields:
                return not fields.isdisjoint(_nonfinite_fields(batch))
            return bool(extremes(batch, good, _EXTREME))

        if not (self._tracked_batch.is_faithful() and is_bad(real)):
            return finding
        return cleared_if_random(finding, self._trials, is_bad, is_data_bad=True)

    def _holds_bad_values(self, rows: Rows) -> bool:
        """Whether each of these rows of the loader's batch holds NaN, Inf or unusual values."""
        size = self._tracked_batch.size
        batch = batch_first(self._loaded(), size)
        unusual = _extreme_rows(batch, size, self._failed.good_batch, UNUSUAL)
        only_here = filter(rows.issuperset, nonfinite_rows(batch, size).values())
        return rows <= set().union(*unusual.values(), *only_here, *self._bad_rows().values())

    def _naming(self, finding: Finding, rows: Rows) -> Finding:
        """Accuse these rows of the loader's batch, by their dataset indices if those are known."""
        if keys := self._trials.keys_of_rows(sorted(rows), self._loaded()):
            return accusing(finding, keys)
        if self._tracked_batch.keys:
            remark = "This is no dataset index: collate_fn may have changed the order of the rows."
            finding = with_remark(finding, remark)
        return self._tracked_batch.accusing_rows(finding, sorted(rows))

    def _loaded(self) -> Any:
        """The batch as the loader made it, or made anew if that is gone or has been changed."""
        if self._tracked_batch.is_faithful():
            return self._tracked_batch.batch
        return self._trials.anew(self._tracked_batch.keys)


class CallDiagnoser(BatchEvidence):
    """Diagnoses from `failed.call` as well. Each method adds what it learns to `finding`."""

    def __init__(
        self,
        failed: FailedBatch,
        new_replayer: Callable[[LossFn], Replayer],
        refetcher: Refetcher | None,
    ) -> None:
        call, batch = failed.call, failed.tracked_batch
        assert call
        super().__init__(failed, refetcher)
        self._call, self._new_replayer, self._refetcher = call, new_replayer, refetcher
        can_reload = refetcher and batch.origin.keys and batch.is_faithful()
        self._inputs_of = call.input_builder(batch.batch, failed.good_call) if can_reload else None
        #: Whether trials are made of reloaded samples, since swapping rows cannot undo padding.
        self._from_batch = bool(self._inputs_of and refetcher and not refetcher.stacks)
        self._size, self._moved = (batch.size, []) if self._from_batch else _layout(call, batch)
        self._inputs = swapped(call.inputs, self._moved)
        self._replayer = new_replayer(self._replay)
        self._replayer.batch_name = "batch" if self._from_batch else "input"
        self._is_model_sound = False

    def _replay(self, trial: Any) -> torch.Tensor:
        if self._from_batch and self._inputs_of:
            return self._call.replay(self._inputs_of(trial))
        return self._call.replay(swapped(trial, self._moved))

    def is_at_fault(self) -> bool:
        """Whether some of this call's rows stand out, or the model fails on it again."""
        if any(self._flagged()):
            return True
        with self._replayer.session():
            return self._diagnoser().recurs()

    def by_replay(self) -> Finding | None:
        """Diagnose the model by itself, like any `loss_fn`, if it fails again."""
        failure = self._failed.failure
        with self._replayer.session():
            diagnoser = self._diagnoser()
            if failure.kind in ("loss", "gradient", "spike") and self._gives_other_outputs():
                self._is_model_sound, self.finding = True, replace(self.finding, _doubt="passed")
                return None
            if failure.kind == "spike" and not self._call.returns_loss() and any(self._flagged()):
                return None  # the real loss says more than the size of the outputs
            self._judge_neginf()
            finding = diagnoser.run() if diagnoser.recurs() else None
            rows = frozenset(row for _, row in finding.positions) if finding else frozenset()
            is_loops = rows and not self._from_batch and self._passes_without_loop(diagnoser, rows)
        if finding is None or finding._doubt:
            self._is_model_sound = True
            if failure.kind in ("loss", "gradient"):
                has_passed = finding or self._failed_inside_model()
                doubt = "passed" if has_passed else self._doubt_of_loop()
                self.finding = replace(self.finding, _doubt=doubt)
            return None
        finding = replace(finding, _source=finding._source or self.finding._source)
        if finding.verdict == "inconclusive":
            self.finding = replace(finding, suspects=(), _reason="")
            return None
        if finding.verdict in ("weights", "optimizer"):
            return finding
        finding = with_remark(finding, _BY_REPLAY)
        if not rows or self._from_batch:
            return finding
        if (cause := diagnoser.cause) and cause.ignored is not None:
            # Replays of the model cannot draw another mask.
            some = rows if len(rows) < self._size and self._has_all_rows() else None
            if masked := self._blame_masking(finding, cause.ignored, some):
                return masked
        named, is_bad = self._naming_input_rows(finding, rows)
        if is_loops and not is_bad:
            suspected = only_suspected(named, "inconclusive", _LOOPS_VALUES)
            return replace(suspected, _doubt=self._doubt_of_loop())
        if not (inputs_of := self._inputs_of):
            return self._checked_by_reloading(named)

        def fails(batch: Any) -> bool:
            return diagnoser.fails(swapped(inputs_of(batch), self._moved))

        with self._replayer.session():
            is_bad = is_bad or diagnoser.cause is not None
            return cleared_if_random(named, self._trials, fails, is_data_bad=is_bad)

    def _forward(self, *, trace: bool = False) -> ReplayResult:
        batch = self._tracked_batch.batch if self._from_batch else self._inputs
        return self._replayer.run(batch, self._failed.context, backward=False, trace=trace)

    def _gives_other_outputs(self) -> bool:
        """Whether the real outputs were not finite, or far larger than those of a replay."""
        real, outcome = abs(self._call.real_result()), self._forward()
        return not (outcome.failure or real <= NOT_REPEATED * abs(outcome.loss))

    def _judge_neginf(self) -> None:
        """Count -Inf in the outputs as a failure, if an operation's edge and no mask makes it."""
        if self._failed.failure.kind == "loss" and not self._bad_rows():
            self._call.allows_neginf = False
            source = self._forward(trace=True).source
            self._call.allows_neginf = not (source and source.edge and source.kind != "nan")

    def _failed_inside_model(self) -> bool:
        """Whether the real pass went wrong in the part that a replay of the model covers."""
        failed, call = self._failed, self._call
        if call.returns_loss():
            return True
        if failed.failure.kind == "loss" or failed.loss_settings.edge_ops:
            return False
        if failed.context.autocast:  # a replay's gradients differ in size, and may not overflow
            return False
        return bool(call.output_gradients) and not call.has_bad_gradient(counts_inf=True)

    def _doubt_of_loop(self) -> Doubt:
        """Tell whether the loop drew random numbers between the last good call and this one."""
        failed = self._failed
        good, context = failed.good_call, failed.good_context
        # A loader that shuffles draws a number at the start of each epoch.
        position = failed.tracked_batch.origin.position
        is_same_epoch = not failed.good or failed.good.origin.position < position
        if not (good and context and is_same_epoch and good.inputs_are_intact()):
            return "loop"
        with (replayer := self._new_replayer(good.replay)).session():
            replayer.run(good.inputs, context, backward=False)
            return "random" if failed.context.random.has_advanced() else "loop"

    def _passes_without_loop(self, diagnoser: Diagnoser, rows: Rows) -> bool:
        """Whether these rows pass with another row's values wherever the loader gave none."""
        loaded, size = self._loaded(), self._size
        given = tensors(loaded).values()
        others = [row for row in range(size) if row not in rows][:_STAND_INS]
        compared = [*rows, *others]  # one row of a random draw may rank like the data by chance
        made = [
            path
            for path, field in with_rows(self._inputs, size).items()
            if any(is_spoiled_copy(field, other) for other in given)
            or not (
                any(same(field, other) for other in given)
                or is_taken_from(field, loaded)
                or kept_their_place(compared, field, loaded, size)
            )
        ]
        trials = (
            mapped(self._inputs, lambda path, leaf: leaf[[row] * size] if path in made else leaf)  # noqa: B023
            for row in others
        )
        return bool(made) and not (others and all(map(diagnoser.fails, trials)))

    def _diagnoser(self) -> Diagnoser:
        """Make a diagnoser for which the model is the `loss_fn`."""
        if not self._call.inputs_are_intact():
            raise Unsafe("its input has been changed in place")
        failed, good = self._failed, self._failed.good_call
        failed = failed if self._call.returns_loss() else replace(failed, first_loss=None)
        is_control = good and good.module is self._call.module and good.inputs_are_intact()
        if self._from_batch:
            known = failed.good
            is_alike = known and known.is_faithful() and known.size == failed.tracked_batch.size
            failed = replace(failed, good=known if is_control and is_alike else None)
        else:
            origin = Origin(failed.tracked_batch.origin.position)
            control = TrackedBatch(swapped(good.inputs, self._moved), origin) if good else None
            batch = TrackedBatch(self._inputs, origin, rows=self._size)
            failed = replace(failed, tracked_batch=batch, good=control if is_control else None)
        refetcher = self._refetcher if self._from_batch else None
        return Diagnoser(failed, self._replayer, refetcher, is_model_alone=True)

    def by_rows(self) -> Finding | None:
        """Name the rows that hold bad values, or suspect those that the gradient singles out."""
        kind, flagged = self._failed.failure.kind, self._flagged()
        if kind in ("error", "buffer"):
            return None
        corrupt = self._bad_rows()
        if not flagged if kind == "spike" else self._call.has_bad_gradient(counts_inf=True):
            for field, rows in corrupt.items():
                is_confirmed = any(rows <= answer for answer in flagged) and self._has_all_rows()
                # Where the loss is finite, it has masked such values, as with missing labels.
                is_only_clue = self._failed.good and not flagged and kind != "gradient"
                if is_confirmed or (is_only_clue and self._kept(rows)):
                    return self._by_data(field, rows, are_extreme=kind == "spike")
        if kind == "loss" and not flagged and (blamed := self._by_overflow()):
            return blamed
        settings, finding = self._failed.loss_settings, self.finding
        if self._size == 1 and kind == "loss" and self._failed.good and settings.ctc_cause([0]):
            flagged = {frozenset([0])}
        if finding._doubt in ("loop", "random") and not finding._cause:
            finding = self.finding = _with_edges(finding, settings.edge_ops)
        # A bad weight on another rank's shard spoils just the rows that use it.
        if len(flagged) != 1 or not (self._is_model_sound or kind == "spike"):
            return None
        (rows,) = flagged
        if self._kept(rows) and self._is_contradicted(rows, corrupt):
            return None
        if cause := settings.ctc_cause(rows) if kind == "loss" else None:
            finding = explained(self.finding, cause)
        evidence = _BY_GRADIENT.format("extreme" if kind == "spike" else "NaN or Inf")
        named, is_bad = self._naming_input_rows(with_remark(finding, evidence), rows)
        if is_bad or cause:
            return self._checked_by_reloading(named)
        suspected = only_suspected(named, "inconclusive", f"{evidence} {_TO_SETTLE}")
        return replace(suspected, _doubt=finding._doubt or "loop")

    def _is_contradicted(self, rows: Rows, corrupt: dict[Path, Rows]) -> bool:
        """Whether only other rows have a corrupt target: the loop may have moved those alone."""
        coped_with = set(map(frozenset, nonfinite_rows(self._inputs, self._size).values()))
        targets = set(corrupt.values()) - coped_with
        return bool(targets) and all(map(rows.isdisjoint, targets))

    def _flagged(self) -> set[Rows]:
        """The rows that the outputs' gradients single out: several answers, if they are in doubt.

        An output may have the batch in its first dimension or, like an RNN's, in its second.
        """
        good = self._failed.good_call.gradients if self._failed.good_call else {}
        answers: set[Rows] = set()
        for path, norms in self._call.gradients.items():
            for dim in range(norms.ndim):
                if norms.shape[dim] == self._size:
                    is_known = path in good and good[path].ndim == norms.ndim
                    usual = _by_row(good[path], dim) if is_known else None
                    answers.add(self._standing_out(_by_row(norms, dim), usual))
        return answers - {frozenset(), frozenset(range(self._size))}

    def _standing_out(self, norms: torch.Tensor, usual: torch.Tensor | None) -> Rows:
        """The rows whose gradient is not finite, or in a spike far above the others."""
        level = float(usual.max()) if usual is not None and len(usual) else 0.0
        if self._failed.failure.kind == "spike":
            # Of a gradient that has overflowed, only this much is known.
            dtype = torch.float32 if self._failed.grad_scale == 1 else torch.float16
            norms = norms.nan_to_num(nan=0.0, posinf=torch.finfo(dtype).max)
            bar = _STANDS_OUT * max(level, float(norms.median()))
            is_out = (norms > bar) & (norms > norms.max() / _STANDS_OUT**2) & (bar > 0)
        else:
            # A scale that is too high gives Inf at the output, and only further back NaN.
            is_out = ~norms.isfinite() if self._failed.grad_scale == 1 else norms.isnan()
        others = norms[~is_out]
        if level and len(others) and others.median() > _BLOWN_UP * level:
            return frozenset()
        return frozenset(is_out.nonzero().flatten().tolist())

    def _naming_input_rows(self, finding: Finding, rows: Rows) -> tuple[Finding, bool]:
        """Name the samples in these rows of the input, and say whether their data is bad."""
        loaded = list(with_rows(self._loaded(), self._tracked_batch.size).values())
        sources = rows if self._kept(rows) else copied_from(rows, self._inputs, self._size, loaded)
        if not sources and self._has_all_rows():  # as after mixup, which spreads a bad value
            sources = next((bad for bad in self._bad_rows().values() if bad <= rows), sources)
        if sources:
            return self._naming(finding, sources), self._holds_bad_values(sources)
        remark = "That is a row of the model's input, which could not be matched to the loader's."
        finding = self._tracked_batch.at_positions(finding, sorted(rows))
        return with_remark(finding, remark), False

    def _has_all_rows(self) -> bool:
        return self._size == self._tracked_batch.size

    def _kept(self, rows: Rows) -> bool:
        """Whether these rows of the input are the same rows of the loader's batch."""
        if self._from_batch:  # the input is the loader's own
            return True
        return kept_their_place(rows, self._inputs, self._loaded(), self._size)


def _with_edges(finding: Finding, ops: tuple[str, ...]) -> Finding:
    """Add the ways in which the loop's own loss can fail. Its values are gone, so none is sure."""
    edges = dict.fromkeys(filter(None, map(edge_of, ops)))
    lines = [f"The loss can fail by {edge.fact}. {edge.advice}" for edge in edges]
    return replace(finding, op=next(iter(ops), None), _source="\n".join(lines))


def looks_empty(failed: FailedBatch) -> bool:
    """Whether the loss is not finite, and the labels are all ignored. It takes no replay."""
    if failed.failure.kind == "loss":
        with contextlib.suppress(Exception):
            batch = failed.tracked_batch
            seen = [failed.call and failed.call.inputs, batch.is_faithful() and batch.batch]
            return _has_no_labels(seen, _ignored_label(failed))
    return False


def _ignored_label(failed: FailedBatch) -> int:
    """The label that is ignored: the loss's own if it sent no gradient back, else -100."""
    is_borne_out = failed.call and failed.call.got_no_gradient()
    return failed.loss_settings.ignore_index if is_borne_out else IGNORE_INDEX


def _has_no_labels(batch: Any, ignored: int) -> bool:
    labels = [
        field for field in tensors(batch).values() if field.dtype in _LABEL_TYPES and field.numel()
    ]
    return any(bool((field.long() == ignored).all()) for field in labels)


def _extreme_rows(
    batch: Any, size: int, good: Any, ratio: float = _EXTREME
) -> dict[Path, list[int]]:
    """By field, the rows that far exceed both the good batch and the median row."""
    usual, found = tensors(good), {}
    for path, field in with_rows(batch, size).items():
        if field.is_floating_point() and path in usual:
            peaks = torch.tensor(list(map(largest_finite, field)), dtype=torch.float64)
            level = max(largest_finite(usual[path]), float(peaks.median()) if size > 1 else 0.0)
            found[path] = (peaks > ratio * level).nonzero().flatten().tolist() if level else []
    return found


def _few(found: dict[Path, list[int]], size: int) -> dict[Path, Rows]:
    """Keep the fields that single some rows out, or the only row."""
    return {field: frozenset(rows) for field, rows in found.items() if 0 < len(rows) < max(size, 2)}


def _nonfinite_fields(batch: Any) -> set[Path]:
    return {path for path, field in tensors(batch).items() if bad_kinds(field)}


def _by_row(norms: torch.Tensor, dim: int) -> torch.Tensor:
    rows = norms.cpu().double().movedim(dim, 0)
    return torch.linalg.vector_norm(rows, dim=1) if rows.ndim > 1 else rows


def _layout(call: ModelCall, tracked_batch: TrackedBatch) -> tuple[int, list[Path]]:
    """How many rows the model's input has, and which tensors have them in the second dimension."""
    size = tracked_batch.size
    loaded = list(with_rows(tracked_batch.batch, size).values())

    def is_as_loaded(inputs: Any) -> bool:
        return is_taken_from(inputs, loaded) or kept_their_place([0], inputs, loaded, size)

    if size and (rows := with_rows(call.inputs, size)):
        # A sequence may be as long as the batch is large.
        square = [path for path, field in rows.items() if field.shape[1:2] == (size,)]
        is_moved = square and not is_as_loaded(call.inputs)
        return size, square if is_moved and is_as_loaded(swapped(call.inputs, square)) else []
    if size and any(map(tensors, sample_lists(call.inputs, size).values())):
        return size, []
    # A part of the batch may have as many features as the whole has rows.
    is_part = is_taken_from(call.inputs, loaded)
    if not is_part and (moved := sequence_first(call.inputs, size)):
        return size, moved
    lengths = (len(field) for field in with_rows(call.inputs).values())
    return row_count(call.inputs) or next(lengths, 0), []
