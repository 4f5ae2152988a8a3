"""What each tag of a run is, guessed from its name and from the run's other tags."""

import copy
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, TypeAlias, get_args

from .._globs import Globs
from .layer_figures import CHART_GROUPS

Role: TypeAlias = Literal[
    "loss",
    "moving_target",
    "term",
    "evaluation",
    "gradient_norm",
    "loss_scale",
    "learning_rate",
    "reward",
    "other",
]
ROLES: tuple[Role, ...] = get_args(Role)
#: The roles whose trouble is the run's.
DECIDING: tuple[Role, ...] = ("loss", "moving_target")
#: The roles that tell of the optimizer. They are followed whatever `tags` says.
GAUGES: tuple[Role, ...] = ("gradient_norm", "loss_scale", "learning_rate")
DEFAULT_TAGS = "*loss*"

_PLAIN = (
    r"train(ing)?|tr|batch|step|epoch|iter|current|global|running|avg|average|mean|ema|raw"
    r"|smooth(ed)?|reduced|value|\d+"
)
_EVALUATION = r"\b(val|valid|validation|eval|evaluation|test|dev|held ?out)(loss)?\b(?!.*\btrain)"
_EVALUATION_REWARD = rf"^(?!.*loss).*{_EVALUATION}.*\b(rewards?|returns?|rew)\b"
_STATISTICS = r"std|var|variance|weight|coeff?|lambda|count|num|tokens|time|acc|accuracy|values"
#: `loss_value` is just the loss, `d0.loss` that of a decoder's layer, and `loss_q0` a quartile's.
_MOVING = (
    r"policy|pi|pg|ppo|grpo|actor|act|critic|(?<!loss )value|vf|qf|(?<!loss )q|q(?! \d)|dqn|td"
    r"|g|gen|generator|d(?! \d| model)|disc|discriminator|adv(ersarial)?|w?gan"
)
#: Patterns for a tag's words, in lower case and with " / " between folders. The first match wins.
_GUESSES: list[tuple[Role, str]] = [
    ("loss_scale", r"\b(loss|(grad|amp|scaler)( /)?) scal(e|er|ing)( step| value)?$"),
    ("gradient_norm", r"\b(grad(ient)?s?( l| \d+)* (/ )?norm|g ?norm)( total| global| step)*$"),
    ("learning_rate", r"\b(lr|learning rate)\b(?!.*loss| \d+ (\d|e\b))"),  # not "lr=0.1"
    # Preference tuning and imitation have a fixed target, but log a reward.
    ("other", r"^(?!.*loss)(?=.*\brewards?\b).*\b(chosen|reject(ed)?|margins?|accuracies)\b"),
    ("other", _EVALUATION_REWARD),
    ("reward", r"^(?!.*loss).*\b(rewards?|returns?|rew)\b"),
    ("other", rf"loss.*\b({_STATISTICS})$"),
    ("other", r"\b(approx kl|clip ?frac(tion)?|explained var(iance)?|(?<!cross )entropy)$"),
    ("other", r"\b(best( \w+)? loss|loss (/ )?best)$"),
    ("evaluation", _EVALUATION),
    ("moving_target", rf"\b({_MOVING})(loss)?\b"),
    ("loss", rf"\b(tot|total|overall)\b|(^|/ )(({_PLAIN}) )*(train)?loss( ({_PLAIN}|/))*$"),
]
#: Megatron and Keras log a tag again over another axis.
_AXIS = re.compile(r" (vs|over) (samples|tokens|steps|iterations|time)$")
#: Some patterns take quadratic time, and it is a tag's end that tells what it is.
_LONGEST = 200
_KL = re.compile(r"(?<![a-z])kl(d|div|loss)?(?![a-z])", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+[dD](?![a-z])|\d+|/")
#: The reader of console output tells two series of one name apart with " #2".
_NUMBERED = re.compile(r"(?<![#\d])\d+$")
_POLICY_STATISTIC = re.compile(r"(?<!cross )\b(kl|entropy)( (div|divergence|loss|mean|avg))*$")
_GAN_TERM = re.compile(r"(\w+ / )?(err )?(g|d|gen|disc?)( (gan|adv|real|fake|total|l \d|a|b))*")
_ERROR = re.compile(r"\b(r?mse|mae|nll|cost|err|error|residual|ppl|perplexity|cross entropy)\b")
#: These are no measure of success, and fall in healthy runs.
_REWARD_STATISTIC = re.compile(
    r"\b(std|var|min|max|frac|count|num|len|length|time|timing|penalty|kl|non score|intrinsic"
    r"|coeff?|weight|scale|chosen|rejected|margins?|accuracies|critic / returns)\b"
)
_PLAIN_IN_REWARD = re.compile(rf"{_PLAIN}|rewards?|returns?|rew|total|ep|episod(es?|ic)|/")


@lru_cache(maxsize=4096)
def guess(tag: str) -> Role:
    """A tag's role by its name alone. A name that says nothing is taken for a term of the loss."""
    if _is_layer_chart(tag):  # a module may have any name
        return "other"
    words = _words(tag)
    return next((role for role, pattern in _GUESSES if re.search(pattern, words)), "term")


@lru_cache(maxsize=4096)
def _words(tag: str) -> str:
    return _AXIS.sub("", " ".join(_WORD.findall(tag[-_LONGEST:])).lower())


def _is_layer_chart(tag: str) -> bool:
    return "/" in tag and tag.partition("/")[0] in CHART_GROUPS


def _policy_statistic(tag: str) -> str | None:
    """Which of "kl" and "entropy" it is, if either. They say how a collapse came about."""
    found = _POLICY_STATISTIC.search(_words(tag))
    return found[1] if found and not _is_layer_chart(tag) else None


def evident_losses(tags: Iterable[str]) -> tuple[tuple[str, Role], ...]:
    """Roles for a log in which nothing is called a loss: a GAN's terms, or else its errors."""
    words = {tag: _words(tag) for tag in tags if guess(tag) not in GAUGES}
    if len(terms := [tag for tag in words if _GAN_TERM.fullmatch(words[tag])]) > 1:
        return tuple((tag, "moving_target") for tag in terms)
    errors: dict[str, Role] = {tag: guess(tag) for tag in words if _ERROR.search(words[tag])}
    if total := min(errors, key=lambda tag: (errors[tag] == "evaluation", len(tag)), default=None):
        errors[total] = "loss"
    return tuple(errors.items())


def is_named_a_loss(tag: str) -> bool:
    """Whether "loss" is in the tag's own name, and not only in the name of its folder."""
    return "loss" in tag.removesuffix("/mean").rpartition("/")[2].lower()


@dataclass(frozen=True, slots=True)
class Settings:
    """The arguments of `Watchdog` that bear on a verdict. The fields are a stored format."""

    patience: int = 5
    tags: tuple[str, ...] = (DEFAULT_TAGS,)
    divergence: Literal["alert", "raise", "ignore"] = "alert"
    sensitivity: float = 1.0
    #: Globs, each with its role.
    roles: tuple[tuple[str, Role], ...] = ()


class Roles:
    """The roles in one run. A tag's role may change as other tags appear."""

    def __init__(self, settings: Settings) -> None:
        self._tags = Globs(settings.tags, "tags")
        chosen = Globs([glob for glob in settings.tags if glob != DEFAULT_TAGS], "tags")
        self._stated = [(Globs(glob, "roles"), role) for glob, role in settings.roles]
        self._stated.append((chosen, "loss"))
        #: Whether a reward, or a loss of RL or of a GAN, has been seen.
        self.has_moving_target = False
        self.has_kl_term = False
        #: The tags under which guards report their own steps.
        self.guarded: set[str] = set()
        #: Whether a guard has kept a step from the model. A logged mean may still hold its loss.
        self.has_skipped = False
        #: How many values each tag had at the latest such step. A log does not tell.
        self.seen_at_skip: dict[str, int] | None = None
        #: The tags that were given to `update`.
        self.updated: set[str] = set()
        #: A framework's metrics, and those that may stop the run since all ranks judge them.
        self.metrics: set[str] = set()
        self.decisive: set[str] = set()
        #: By role, the tag that tells of the whole model.
        self.gauges: dict[Role, str] = {}
        #: The reward that is judged, and the tags of the policy's "kl" and "entropy".
        self.reward: str | None = None
        self.policy: dict[str, str] = {}
        #: The training losses that are judged: a total, one that is called a loss, and any at all.
        self.total: str | None = None
        self._has_named = self._has_any = False
        self._has_evaluation = False

    def for_next_run(self) -> "Roles":
        """Fresh roles that keep what the names have shown, since each is examined only once."""
        roles = copy.copy(self)
        roles.updated, roles.metrics = set(self.updated), set(self.metrics)
        roles.total = None
        roles._has_named = roles._has_any = roles._has_evaluation = False
        return roles

    def stated(self, tag: str) -> Role | None:
        """The role that the user gave it, through `roles` or by naming it in `tags`."""
        return next((role for globs, role in self._stated if globs.match(tag)), None)

    def named(self, tag: str) -> Role:
        """Its role, whatever the other tags are."""
        if role := self.stated(tag):
            return role
        role = guess(tag)
        is_nameless = role == "term" and "loss" not in tag.lower()
        return "loss" if is_nameless and tag in self.updated else role

    def is_watched(self, tag: str) -> bool:
        """Whether it is to be judged as a loss of some kind."""
        if (role := self.stated(tag)) is not None:
            return role not in (*GAUGES, "reward", "other")
        return tag in self.updated or (self._tags.match(tag) and guess(tag) not in GAUGES)

    def notice(self, tag: str) -> bool:
        """Learn what a tag's name tells of the run. Returns whether its values are wanted."""
        role = self.named(tag)
        if role in GAUGES:
            # Of several, such as one for each layer, the plainest name is the model's.
            self.gauges[role] = min(self.gauges.get(role, tag), tag, key=len)
            return self.gauges[role] == tag or tag in self.updated
        is_watched = self.is_watched(tag)
        is_moving = role == "moving_target" and is_watched and not self.stated(tag)
        self.has_moving_target |= is_moving or role == "reward"
        self.has_kl_term |= role == "term" and bool(_KL.search(tag))
        if self.is_reward(tag):
            self.reward = min(self.reward or tag, tag, key=self._rank_of_reward)
        if name := _policy_statistic(tag):
            self.policy[name] = min(self.policy.get(name, tag), tag, key=len)
        return is_watched or tag == self.reward or tag in self.policy.values()

    def is_reward(self, tag: str) -> bool:
        """Whether it measures the policy's success, in training or in evaluation."""
        if stated := self.stated(tag):
            return stated == "reward"
        words = _words(tag)
        is_named = guess(tag) == "reward" or re.search(_EVALUATION_REWARD, words)
        return bool(is_named) and not _REWARD_STATISTIC.search(words)

    def _rank_of_reward(self, tag: str) -> tuple[int, ...]:
        """A sort key: the user's reward first, then the training's, and totals before terms."""
        details = sum(not _PLAIN_IN_REWARD.fullmatch(word) for word in _words(tag).split())
        return not self.stated(tag), self.named(tag) != "reward", details, len(tag)

    def is_context(self, tag: str) -> bool:
        """Whether it is followed only to be quoted in an alert."""
        return bool(_policy_statistic(tag)) and not self.is_watched(tag)

    def add(self, tag: str) -> None:
        """Take note of a tag that is judged."""
        role = "other" if self.is_context(tag) else self.named(tag)
        self._has_evaluation |= role == "evaluation"
        if role in (*DECIDING, "term"):
            self._has_any = True
            self._has_named |= role == "loss" or is_named_a_loss(tag)
            if role == "loss" and self.total not in self.updated and not self._is_numbered(tag):
                self.total = tag

    def _is_numbered(self, tag: str) -> bool:
        """Whether it is a term such as `loss_1`, beside a total without a number."""
        has_total = self.total is not None and not _NUMBERED.search(self.total)
        return has_total and bool(_NUMBERED.search(tag)) and tag not in self.updated

    def add_updated(self, tag: str) -> None:
        self.updated.add(tag)
        self.metrics.discard(tag)
        self.add(tag)

    def of(self, tag: str) -> Role:
        """Its role among the tags that the run has so far."""
        role = self.named(tag)
        if self.stated(tag):
            return role
        if self.is_context(tag):
            return "other"
        if role == "loss" and self._is_numbered(tag):
            role = "term"
        if role not in (*DECIDING, "term", "evaluation"):
            # `loss_time` may be a duration, or the loss in the time domain. A run has some loss.
            is_only = role == "other" and not (self._has_any or self._has_evaluation)
            return "loss" if is_only and is_named_a_loss(tag) else role
        if role == "evaluation":
            # It stands in for a training loss that is not logged, unless it is one of each batch.
            if self._has_any or tag.lower().endswith(("step", "batch")):
                return role
        elif self.total in self.updated and (
            tag in self.metrics or (self.has_skipped and tag not in self.updated)
        ):
            return "term"  # a callback or a guard sees the loss itself, at every step
        elif role == "term":
            is_outranked = self.total is not None and not self.has_moving_target
            if is_outranked or (self._has_named and not is_named_a_loss(tag)):
                return role
        return "moving_target" if self.has_moving_target else "loss"
