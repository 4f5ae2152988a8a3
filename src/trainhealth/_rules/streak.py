"""The rule for non-finite values: too many in a row, or short streaks that keep returning."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from .._alerts.alert import AlertKind
from .._counts import KINDS, Kind, kind_of
from .._text import joined, quoted
from .detection import BadStretch, Detection

#: Two streaks can be bad luck.
_RETURNS = 3
#: The fewest finite values in a row after which returning streaks count as a new episode.
_CALM = 100
#: A tag whose bad values the loss has survived for this many of its own is not their cause.
_SURVIVED = 100
_RANKS_SHOWN = 16


@dataclass(slots=True)
class Stretch:
    """Non-finite values that belong together. `start` and `end` are positions in the series."""

    first_step: int
    start: int
    end: int = 0
    last_step: int = 0
    count: int = 0
    streaks: int = 0
    kinds: list[Kind] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    first_ranks: list[int] = field(default_factory=list)

    def add(self, value: float, step: int, position: int, ranks: Collection[int]) -> None:
        if not self.count:
            self.first_ranks = sorted(ranks)
        if not self.count or position != self.end + 1:
            self.streaks += 1
        self.count += 1
        self.end, self.last_step = position, step
        if (kind := kind_of(value)) not in self.kinds:
            self.kinds.append(kind)
        self.ranks = sorted({*self.ranks, *ranks})

    def describe(self) -> str:
        names = " or ".join(KINDS[kind] for kind in self.kinds)
        return f"{names} on {name_ranks(self.ranks)}" if self.ranks else names

    def detection(self, kind: AlertKind, tag: str, text: str) -> Detection:
        """A detection of these values. `text` is the rest of a message that begins with the tag."""
        message, ranks = f"{quoted(tag)} {text}", self.first_ranks if kind == "stopped" else ()
        return Detection(kind, tag, self.first_step, self.last_step, message, self.count, (*ranks,))


class StreakRule:
    """Detects streaks. It gets only the non-finite values, so a healthy one costs nothing.

    A streak gives "stopped" once, however long it lasts. Returning streaks give "nonfinite" once,
    until the series has been finite for longer than they had been going on.
    """

    def __init__(self, tag: str, patience: int) -> None:
        self._tag = tag
        self._patience = patience
        self._stopped = False
        self.streak: Stretch | None = None
        self.episode: Stretch | None = None

    def observe(
        self, value: float, step: int, position: int, ranks: Collection[int]
    ) -> Detection | None:
        """Take a non-finite value. `position` counts all values, the finite ones too."""
        streak, episode = self.streak, self.episode
        # A step that goes back after a stop is a new attempt, from a checkpoint.
        if not streak or position != streak.end + 1 or (self._stopped and step < streak.last_step):
            streak = self.streak = Stretch(step, position)
            self._stopped = False
        streak.add(value, step, position, ranks)
        if streak.count >= self._patience:
            self.episode = None
            if self._stopped:
                return None
            self._stopped = True
            return streak.detection("stopped", self._tag, _describe_streak(streak))

        if not episode or _is_over(episode, position):
            episode = self.episode = Stretch(step, position)
        episode.add(value, step, position, ranks)
        if episode.streaks != _RETURNS or streak.count > 1:
            return None
        text = (
            f"keeps turning {episode.describe()}: {episode.count} times from step "
            f"{episode.first_step} to step {step}, though never {self._patience} in a row."
        )
        return episode.detection("nonfinite", self._tag, text)


def _describe_streak(streak: Stretch) -> str:
    first, last, count = streak.first_step, streak.last_step, streak.count
    if count == 1:
        when = f"at step {last}"
    elif first == last:
        when = f"{count} times in a row at step {last}"
    elif last - first == count - 1:
        when = f"for {count} steps in a row ({first} to {last})"
    else:
        when = f"{count} times in a row (steps {first} to {last})"
    text = f"was {streak.describe()} {when}."
    if streak.first_ranks != streak.ranks:  # the next all-reduce spreads one rank's NaN to all
        text += f" It began on {name_ranks(streak.first_ranks)}."
    return text


def _is_over(episode: Stretch, position: int) -> bool:
    calm = position - episode.end - 1
    return episode.streaks >= _RETURNS and calm >= max(_CALM, episode.end - episode.start)


def name_ranks(ranks: Sequence[int]) -> str:
    listed = joined(list(map(str, ranks)), _RANKS_SHOWN)
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"


def traced(streak: Detection, stretches: Iterable[BadStretch]) -> Detection:
    """Add the first tag to go bad, and the step to resume before."""
    last_good = streak.last_finite[0] if streak.last_finite else streak.first_step
    suspects = [stretch for stretch in stretches if _led_to(stretch, last_good, streak.first_step)]
    first = min(suspects, key=lambda stretch: stretch.first_step, default=None)
    if first and first.tag != streak.tag:
        streak = replace(streak, first_bad=first)
    if streak.last_finite is None:
        return streak
    # The update made from the last finite loss is the likeliest to have spoiled the weights.
    steps = [last_good, streak.onset, *(stretch.first_step for stretch in suspects)]
    return replace(streak, resume_before_step=min(steps))


def _led_to(stretch: BadStretch, last_good: int, first_bad: int) -> bool:
    """Whether a tag's bad values may be why the loss went bad between those two steps."""
    if stretch.last_step is not None and stretch.last_step < last_good:
        return False
    # Some tags are never good, such as the deviation of a single number.
    survived = _SURVIVED * max(1, first_bad - last_good) if stretch.was_good else 0
    return last_good - survived <= stretch.first_step <= first_bad
