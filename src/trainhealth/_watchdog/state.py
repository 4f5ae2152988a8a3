"""A watchdog's memory: its analyzer, and for each tag the value that still waits to be judged."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

from .._log import log
from .._rules.analyzer import RunAnalyzer
from .._rules.detection import Detection
from .._rules.journal import JournalValue
from .._rules.roles import Settings
from .._text import quoted
from .._values.transfer import PendingValue

MAX_TAGS = 10_000
#: Version 2 has added keys. A rule or field that a state lacks begins afresh.
_VERSION = 2


class TagState:
    """One tag's state. `held` is the value of `step`, until it has been judged."""

    __slots__ = ("analyzer", "held", "journal", "step", "tag")

    def __init__(self, tag: str, analyzer: RunAnalyzer) -> None:
        self.tag = tag
        self.analyzer = analyzer
        self.step = -1
        self.held: float | PendingValue | None = None
        #: Where judged values go on their way to the journal. None for a tag that a writer logs.
        self.journal: list[JournalValue] | None = None

    @property
    def seen(self) -> int:
        return self.analyzer.detector_of(self.tag).seen

    @property
    def is_shared(self) -> bool:
        """Whether all ranks judge it together, if there are several."""
        roles = self.analyzer.roles
        return self.tag not in roles.metrics or self.tag in roles.decisive

    def judge(self, value: float, ranks: Collection[int] = ()) -> Detection | None:
        """Judge the value of `step`."""
        if self.journal is not None:
            self.journal.append((self.tag, self.step, value))
        return self.analyzer.observe(self.tag, self.step, value, ranks)

    def peek(self) -> float | None:
        """The held value, once the device has delivered it."""
        held = self.held
        if isinstance(held, PendingValue):
            try:
                held.wait()
            except Exception:
                self.held = None  # the device has failed, which needs saying only once
                raise
        return None if held is None else float(held)


class TagStates(dict[str, TagState]):
    """The states by tag, made on first use, and never more than `MAX_TAGS`."""

    def __init__(self, settings: Settings) -> None:
        self.analyzer = RunAnalyzer(settings)
        self._overflowed = False

    def __missing__(self, tag: str) -> TagState:
        if len(self) >= MAX_TAGS:
            self._make_room(tag)
        tag_state = self[tag] = TagState(tag, self.analyzer)
        return tag_state

    def reset(self) -> None:
        self.analyzer = self.analyzer.for_next_run()
        self.clear()

    def _make_room(self, newcomer: str) -> None:
        # Turning newcomers away instead would leave a real loss that starts late unwatched.
        for tag in sorted(self, key=lambda tag: self[tag].seen)[: MAX_TAGS // 2]:
            del self[tag]
            self.analyzer.forget(tag)
        if not self._overflowed:
            self._overflowed = True
            log.warning(
                "The watchdog follows at most %d tags, and forgets those with the fewest values "
                "to make room for %s. Is a step or an id part of the tag? Narrow `tags`.",
                MAX_TAGS,
                quoted(newcomer),
            )

    def state_dict(self) -> dict[str, Any]:
        # A held value is saved as it is, not judged, so that saving has no verdict to raise or
        # lose, and needs no other rank. As text, it is safe in any JSON writer.
        states = [
            {
                "tag": tag_state.tag,
                "step": tag_state.step,
                "updated": tag_state.tag in self.analyzer.roles.updated,
                "metric": tag_state.tag in self.analyzer.roles.metrics,
                "held": None if (held := tag_state.peek()) is None else repr(held),
                "judge": self.analyzer.detector_of(tag_state.tag).state_dict(),
            }
            for tag_state in list(self.values())
        ]
        return {"version": _VERSION, "tracks": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace all tags' states, or raise ValueError and change nothing."""
        analyzer = self.analyzer.for_next_run()
        try:
            if state["version"] > _VERSION:
                raise ValueError(
                    f"it has format version {state['version']}, and this trainhealth reads up to "
                    f"{_VERSION}; upgrade trainhealth"
                )
            states = [_restore(saved, analyzer) for saved in copy.deepcopy(state["tracks"])]
        except ValueError as error:
            raise ValueError(f"Cannot load the watchdog's state: {error}") from None
        except (LookupError, TypeError) as error:
            raise ValueError(
                f"Cannot load the watchdog's state: it is not from Watchdog.state_dict ({error!r})"
            ) from None
        analyzer.resumes = [tag_state.step for tag_state in states]
        self.analyzer = analyzer
        self.clear()
        self.update((tag_state.tag, tag_state) for tag_state in states)


def _restore(saved: Mapping[str, Any], analyzer: RunAnalyzer) -> TagState:
    tag_state = TagState(saved["tag"], analyzer)
    tag_state.step = saved["step"]
    tag_state.held = None if saved["held"] is None else float(saved["held"])
    # Version 1 does not say how a value came, and then any that it held could stop the run.
    if saved.get("updated", tag_state.held is not None):
        analyzer.roles.add_updated(tag_state.tag)
    if saved.get("metric"):
        analyzer.roles.metrics.add(tag_state.tag)
    analyzer.restore(tag_state.tag, saved["judge"])
    return tag_state
