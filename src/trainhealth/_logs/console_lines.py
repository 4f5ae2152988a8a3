"""What the numbers in a line of console output are, going by the words around them.

A program prints lines of a few shapes, each many times with other numbers. A shape is worked out
once, as a `Layout`, and after that a line costs one split.
"""

import re
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from .cells import MULTIPLES
from .series import unused_tag

_MAX_NUMBERS = 400
#: A number that is no part of a name, as it is in `top1`, `Acc@5`, `top-1` and `3d_loss`.
NUMBER = re.compile(
    r"""(?=[-+.\dni])(
        (?: (?<![\w.@]) (?<![a-z]-(?=\d++(?!\.\d)))
          | (?<=epoch) | (?<=step) | (?<=iter) | (?<=batch) | (?<=rank) | (?<=default)
          | (?<=epoch[-_]) | (?<=step[-_]) | (?<=iter[-_])
          | (?:(?<=loss)|(?<=loss_))(?=-?\d+\.\d\d)
        )
        (?:(?<![a-z\d-])[-+])?
        (?: (?: \d{1,3}(?:,\d{3}(?!\d))++(?:\.\d++)? | \d++(?:\.\d*+)?+ | \.\d++ ) (?:e[-+]?\d++)?+
            (?![a-z]*_|d\b) (?:(?-i:[kKM])\b)?
          | (?:nan|inf(?:inity)?)(?=\W|$|xxx)  # Paddle pads it with x
          | (?:(?<=[:=])|(?<=[:=]\ )|(?<=-)|(?<=loss\ ))  # nandB, but not nanoGPT or InfoNCE
            (?:nan(?=[a-np-z])|inf(?=db\b|[mck]?m\b))
        )
    )""",
    re.ASCII | re.IGNORECASE | re.VERBOSE,
)
#: Numbers that are not about the training: times, dates, places in the code, and so on.
_NOISE = re.compile(
    r"""\b[IWEF]\d{4}\ [\d:.]+\ +\d+                        # glog
      | (?<![\d.])20\d\d[-/.]\d\d?[-/.]\d\d?(?:T|(?![\d.]))
      | (?:\b\d\d?[-/]\d\d?(?:[-/]\d{2,4})?|\b[JFMASOND][a-z]{2}\ +\d\d?)
        (?=,?[\ _-]+\d\d?:\d\d:\d\d|\ \d\d:\d\d\b)
      | (?<![\d.])\d+:\d\d?:\d\d?(?:[.,:]\d+)?
        (?:Z|[-+]\d\d:?\d\d|\ [AP]M|\ [A-Z]{3}\ 20\d\d|\ 20\d\d(?=[\]:]))?
      | (?<![\w.:])\d\d?:\d\d(?![\d.])
      | \b\d+\ days?, | \bnanm?s\b
      | \b\d+%\ ?\|(?:(?![A-Za-z]{2})[^|/])*\|              # a progress bar
      | \[[=>.\#\ -]{5,}\]
      | (?:(?<![\d.])[\d.]++|\?)\ ?(?:\w{1,20}+/s|s/\w++)(?=[,\]])  # its speed
      | (?<![\w./-])[\w./-]++(?:(?<=\.py)|(?<=\.cpp)|(?<=\.cc)|(?<=\.pt)|(?<=\.pth)|(?<=\.ckpt))
        (?:["',:\ \[(-]*line[:\ ]*\d+|[:(]\ ?\d+|\ \d+(?=[\]):]))?
      | \(\w+:\d+\) | \b[Ll]ine[:\ ]\ *\d+ | \b(?i:pid|cuda|process|thread)[=:\ -]\d+
      | (?<![\w/])(?:\w+://|\.{0,2}/)[\w.-]+/[^\s,|]*       # a path
      | (?<![\d.])\d+\.\d+\.\d+[\w.+]*                      # a version or an address
      | \b(?:INFO|DEBUG|WARNING|CRITICAL|ERROR(?!\W*\d))\b
    """,
    re.VERBOSE,
)
#: tqdm's count, and the time after it.
_BAR = re.compile(r"(?:\d/\d+|\d(?:it|batch|step)\w*) \[\d+:\d\d|\d/\d+ [\d.]+(?:it/s|s/it)")
#: What stands between a name and its number.
_LINK = re.compile(
    r"""(?: [\s:=>'"(\[{|#*~_\uff1a│→≈-]
          | (?<=[\w:=]['"]),  # a tuple
          | (?<=loss\ )of
          | (?<!\w)(?: is | was | tensor | tf\.tensor | array | some | np\.\w+ )(?!\w)
        )*$""",
    re.IGNORECASE | re.VERBOSE,
)
_WORD = r"[^\W\d][\w@/.+-]*(?<![.-])(?: ?[(\[][^\W\d][\w /%]{0,15}[)\]])?"
_PHRASE = re.compile(rf"(?<!\w)(?:\d+(?=[^\W\d]))?{_WORD}(?: {_WORD}){{0,5}}$")
_NAME_AFTER = re.compile(r"(?: |(?=LR))([^\W\d]\w*(?: \w+)?) *(?:[,|;]|$)")
_TIME_UNIT = re.compile(r"(?:ms|s|secs?)\b(?![:=])")
_UNIT = re.compile(r"^(?:[a-zA-Zµ%/]+(?![\w:=])| (?:ms|s|secs?|seconds|min|[KMG]i?B)\b)")
_FILLER = re.compile(
    r"an?|after|and|at|by|during|for|from|got|has|in|is|no|of|on|or|over|than|the|to|was|with"
    r"|[a-z]{1,2}\d{3,}"  # a count, as in E001
)
_EVALUATION = re.compile(
    r"(?<![a-z])(?:val|valid?(?:ation|ating|ate)?|eval(?:uation|uating|uate)?|dev|cv|test(?:ing)?)"
    r"(?![a-z])",
    re.IGNORECASE,
)
_TRAINING = re.compile(r"(?<![a-z])train(?:ing)?(?![a-z])", re.IGNORECASE)
#: The end of a line that says only there what it is about.
_LAST_LABEL = re.compile(
    r"""(?:\s[(\[]|\b(?:mode|phase|split|stage)['"]?[:=]\s*['"]?)(\w+)['")\]}\s]*$""", re.IGNORECASE
)
_LOSS_LABEL = re.compile(r"""(\w*loss(?:es)?)\W*[\[{(:]['"\s]*$""", re.IGNORECASE)
_AT = re.compile(r" (?:at|after|for|in|on|of) (?:the )?\w+$", re.IGNORECASE)
_NOT_NOW = re.compile(
    r"(?<![a-z])(?:per|max|every|best|last|start|from|warm\w*|skipped|nan|accum\w*|save|log|time)"
    r"[ _/-]\w+$|/(?:step|it|iter|batch|epoch)$"
    r"|(?<![a-z])(?:number of|total|num|n)[ _](?:epochs?|batch\w*|iter\w*s|steps)$"
)
_RANK_BEFORE = re.compile(r"(?:\b(?:local_)?rank|\[default|\bgpu|\bworker)[ :=_-]*$", re.IGNORECASE)


class Counter(IntEnum):
    """What counts the steps in a line. Of several, the highest is believed."""

    #: Whole numbers without a name, at the start of the line.
    BARE = 1
    FRACTION = 2
    BATCH = 3
    ITERATION = 4
    STEP = 5
    GLOBAL_STEP = 6
    #: Of the environment, in reinforcement learning.
    TIMESTEP = 7


_INDEX = r"[ _]?(?:idx|id|index|no|num|number|count)"
_COUNTERS = {
    Counter.TIMESTEP: r"total[ _]timesteps",
    Counter.GLOBAL_STEP: r"(?:global|glob|total)[ _-]?(?:step|it|iter|iteration)|global[ _]steps"
    r"|n(?:um)?[ _]?updates?|gstep",
    Counter.STEP: rf"(?:train|opt_|optimizer_)?step(?:s|{_INDEX})?|updates?|upd|(?:训练)?步数",
    Counter.ITERATION: rf"it|itr|(?:n_?)?iter|iter(?:ation)?(?:s|{_INDEX})?|round|episodes?|tick"
    r"|(?:训练|迭代)次数",
    Counter.BATCH: rf"(?:mini[ -]?)?batch(?:es|{_INDEX})?",
}
_COUNTER_NAMES = {
    counter: re.compile(rf"(?:^|[ /.]|(?:train|training|cur|current|val|valid|eval)_)(?:{names})$")
    for counter, names in _COUNTERS.items()
}
_EPOCH = re.compile(r"(?:^|[ /.]|(?:train|cur|current)_)(?:epoch|ep|epo)$|^(?:e|epochs)$")


@dataclass(slots=True)
class Layout:
    """Where things are among the numbers of a line."""

    values: list[tuple[int, str]] = field(default_factory=list)
    #: Values without a name, in a line that has none before them.
    unnamed: list[int] = field(default_factory=list)
    counter: Counter | None = None
    step: int | None = None
    total: int | None = None
    epoch: int | None = None
    rank: int | None = None
    is_bar: bool = False
    #: Whether the line is from a loop over evaluation data, whose count is not the run's.
    is_evaluation: bool = False
    #: Whether it gives the place in the epoch beside the step, as an epoch's summary does not.
    has_second_count: bool = False
    #: What the line would say of those after it, if it had no values.
    heading: str = ""
    is_code: bool = False
    #: Whether one of its values is a training loss.
    has_loss: bool = False

    # The rest is learned from the lines of this shape.

    #: False once such a line has said nothing about the job's ending.
    may_end: bool = True
    #: Whether a line of this shape has ever been ahead of the line with a loss before it.
    has_led: bool = False
    #: The step and the epoch in the last line of this shape, or else its values.
    last_mark: list[str] | None = None
    #: The step and the total of the last line of this shape.
    last_fraction: tuple[int | None, int] | None = None
    #: The epoch and the step of the last line of this shape that was about the training.
    last_count: tuple[int | None, int | None] = (None, None)

    def under(self, split: str) -> "Layout":
        """The layout of this line under a heading such as "Validation"."""
        values = [(place, f"{split}/{tag}") for place, tag in self.values]
        return replace(self, values=values, is_evaluation=True)


class _Number(NamedTuple):
    place: int
    text: str
    before: str
    after: str

    @property
    def is_whole(self) -> bool:
        is_digits = self.text.replace(",", "").removesuffix(".").isdigit()
        return (is_digits or self.text[-1] in MULTIPLES) and self.after[:1] != "%"

    @property
    def stands_alone(self) -> bool:
        """Whether it is a measurement without a unit, and no cell of a matrix or of CSV."""
        is_cell = re.search(r"\[\s*\[|(?<!,)[,;]$", self.before.strip())
        return not (self.is_whole or is_cell) and bool(re.match(r"[\s,)\]]|$", self.after))


def is_evaluation(tag: str) -> bool:
    return _EVALUATION.search(tag) is not None


def is_counter(name: str) -> bool:
    return _is_epoch(name) or _counter_called(name) is not None


def without_noise(line: str) -> str:
    """A line of the same length, with commas for what is not about the training."""
    return _NOISE.sub(lambda found: "," * len(found[0]), line)


def heading_in(line: str) -> str:
    """The word of a short line such as "Validating...", which may head an evaluation's lines."""
    found = _EVALUATION.search(text := without_noise(line))
    is_short = len(re.findall(r"[^\W\d]+", text)) <= 8
    return found[0].lower() if found and is_short and not _TRAINING.search(text) else ""


def layout_of(line: str) -> Layout:
    """Work out a line's layout. It is empty for a whole history or a matrix."""
    if len(NUMBER.findall(line)) > _MAX_NUMBERS:
        return Layout()
    layout = _LayoutFinder(line).layout
    return Layout() if any(tag.lower().endswith("loss (5)") for _, tag in layout.values) else layout


class _LayoutFinder:
    """Goes through the numbers of a line from left to right."""

    def __init__(self, line: str) -> None:
        self.layout = Layout(is_bar=_BAR.search(line) is not None)
        self._numbers = _numbers_in(line)
        #: The whole numbers and fractions without a name that come before all values.
        self._bare: list[tuple[_Number, int | None]] = []
        self._has_values = False
        self._split = self._last_split = ""
        if (label := _LAST_LABEL.search(line)) and not _TRAINING.search(line):
            self._notice_split(label[1])
        #: A name whose number is still to come, as in "loss at step 7: 0.5".
        self._waiting = ""
        numbers, index = self._numbers, 0
        while index < len(numbers):
            number, following = numbers[index], numbers[index + 1 : index + 2]
            is_over = (
                number.after.strip(" []") in ("/", "of") and following and following[0].is_whole
            )
            total = following[0].place if is_over and number.is_whole else None
            self._take(number, total, is_first=not index)
            index += 1 if total is None else 2
        self._count_by_bare_numbers()

    def _take(self, number: _Number, total: int | None, *, is_first: bool) -> None:
        layout = self.layout
        before = number.before if is_first else _UNIT.sub("", number.before)
        lead, phrase = _split_name(before)
        name = _without_fillers(phrase)
        self._notice_split(lead)
        is_loss, is_early = "loss" in name.lower(), number.is_whole and not self._has_values
        if _TIME_UNIT.match(number.after) and (is_loss or is_counter(name)):
            return  # how long it took
        if is_early and _RANK_BEFORE.search(before):
            layout.rank = number.place
        elif self._takes_as_counter(number, phrase, total):
            self._notice_split(phrase)
            if about := _AT.search(phrase):
                self._waiting = _without_fillers(phrase[: about.start()])
        elif total is not None and not is_loss:
            if self._counts_steps(number, name, lead):
                self._notice_split(phrase)
                self._bare.append((number, total))
        elif is_early and before.endswith(" #"):
            self._notice_split(phrase)  # as in "Test net output #1: loss = 0.5"
            self._bare += [(number, None)] * (not name)
        elif is_early and _is_label(name):
            self._notice_split(phrase)
            self._bare.append((number, None))
        elif is_loss and number.is_whole and number.after in (" ", ":", ": ", " = "):
            self._waiting = name  # as in "loss 2: 0.5"
            self._bare += [(number, None)] * (is_early and not self._bare)
        elif name := name or self._name_from_elsewhere(number, phrase):
            label = _LOSS_LABEL.search(lead)
            self._add_value(number, f"{label[1]}/{name}" if label and label[1] != name else name)
        elif not (layout.values or phrase) and number.stands_alone:
            layout.unnamed.append(number.place)
            self._has_values = True

    def _counts_steps(self, fraction: _Number, name: str, lead: str) -> bool:
        """Whether a fraction counts steps, unlike "accuracy 98/100" or "(shard 2/9)"."""
        if not self._has_values:
            is_score = re.search("acc|correct", name, re.IGNORECASE)
            return not (is_score or (self._bare and name and "(" in lead))
        if self.layout.is_bar:
            return fraction.before[-1:] in ", "
        is_last = fraction is self._numbers[-2] and not self._numbers[-1].after.strip()
        is_apart = is_last and re.search(r"[)|\]] +$", fraction.before) is not None
        return not (name or self._bare) and (is_apart or fraction.before.rstrip().endswith("["))

    def _takes_as_counter(self, number: _Number, phrase: str, total: int | None) -> bool:
        """Record the number as the epoch or the step, and return True, if its name says so."""
        # ESPnet writes 3epoch and 1-100batch, and tqdm 201it.
        suffix = re.match(r"(?:th |st |nd |rd )?(epoch|batch|it|step|iter)\b", number.after)
        name = suffix[1] if suffix and number.is_whole else phrase
        layout = self.layout
        if _is_epoch(name) and number.after[:1] != "%":
            layout.epoch = number.place if layout.epoch is None else layout.epoch
            return True
        if (counter := _counter_called(name)) is None or not number.is_whole:
            return False
        if counter > (layout.counter or 0):
            layout.counter, layout.step, layout.total = counter, number.place, total
        return True

    def _name_from_elsewhere(self, number: _Number, phrase: str) -> str:
        """The name of a number that has none before it: one that is waiting, or one after it."""
        waiting, self._waiting = self._waiting, ""
        if phrase or waiting:
            return "" if phrase else waiting
        is_last = number is self._numbers[-1]
        found = _NAME_AFTER.match(number.after if is_last else number.after + "0")
        is_word = found and number.text[-1].isalpha() and not number.place  # as in "NaN loss"
        is_unit = _UNIT.match(number.after.removeprefix("LR"))
        return found[1] if found and not (is_word or is_unit) else ""

    def _add_value(self, number: _Number, name: str) -> None:
        layout = self.layout
        taken = {tag for _, tag in layout.values}
        if own := _EVALUATION.search(name):
            self._last_split = own[0].lower()
        elif not _TRAINING.search(name):
            split = self._split or (self._last_split if name in taken else "")
            name = f"{split}/{name}" if split else name
        layout.is_evaluation |= bool(self._split) and not layout.values
        layout.values.append((number.place, unused_tag(name, taken)))
        self._has_values |= not number.is_whole or "loss" in name.lower()

    def _notice_split(self, text: str) -> None:
        """Remember a word such as "Test:" or "[train]", which applies to the values after it."""
        for word in re.findall(r"[^\W\d_]+", text):
            if _EVALUATION.fullmatch(word):
                self._split = word.lower()
            elif _TRAINING.fullmatch(word):
                self._split = ""

    def _count_by_bare_numbers(self) -> None:
        """Take the last two unnamed counts as the epoch and the step, as in `[3][50/900]`."""
        layout, bare = self.layout, self._bare
        layout.is_evaluation |= bool(self._split) and not layout.values
        fractions = [index for index, (_, total) in enumerate(bare) if total is not None]
        ends_after_value = layout.values and bare and bare[-1][0].place > layout.values[0][0]
        if len(fractions) == 1 and fractions[0] > 1 and ends_after_value:
            bare = bare[:-1]  # the text before a bar gives the epoch and the step
        elif fractions and bare[-1][0].before.strip() != "][":
            bare = bare[: fractions[-1] + 1]
        layout.has_second_count = bool(layout.counter and fractions)
        if layout.counter is None and bare:
            (step, total), bare = bare[-1], bare[:-1]
            layout.counter = Counter.BARE if total is None else Counter.FRACTION
            layout.step, layout.total = step.place, total
        if bare and layout.counter:
            first, total = bare[0]
            if not first.place and not first.before.strip() and first.after.startswith(": "):
                layout.rank, bare = first.place, bare[1:]  # srun --label
        if bare and layout.epoch is None and (layout.counter or 0) <= Counter.BATCH:
            layout.epoch = bare[-1][0].place


def _numbers_in(line: str) -> list[_Number]:
    clean = without_noise(line)
    found = [
        (place, number)
        for place, number in enumerate(NUMBER.finditer(line))
        if clean[number.start() : number.end()] == number[0]
    ]
    ends = [0, *(number.end() for _, number in found)]
    starts = [*(number.start() for _, number in found), len(line)]
    gaps = [clean[end:start] for end, start in zip(ends, starts, strict=True)]
    return [
        _Number(place, number[0], gaps[index][-120:], gaps[index + 1][:40])
        for index, (place, number) in enumerate(found)
    ]


@lru_cache(maxsize=4096)
def _split_name(before: str) -> tuple[str, str]:
    """The words that lead up to a number, after whatever comes before them."""
    link = _LINK.search(before)
    text = before[: link.start()] if link else before
    phrase = _PHRASE.search(text)
    return (text[: phrase.start()], phrase[0]) if phrase else (text, "")


def _without_fillers(phrase: str) -> str:
    """The name in a phrase: `loss` in "diverged with loss", and nothing in "improved from"."""
    words = phrase.split(" ")
    last = max((i for i, word in enumerate(words) if _FILLER.fullmatch(word.lower())), default=-1)
    if "loss" in " ".join(words[: max(last, 0)]).lower() and last < len(words) - 1:
        return phrase  # as in "loss on the test set"
    return " ".join(words[last + 1 :]) if len(words) > 1 or len(phrase) > 1 else phrase


def _is_label(name: str) -> bool:
    return not name or bool(_TRAINING.fullmatch(name) or _EVALUATION.fullmatch(name))


def _plain(name: str) -> str:
    """A name in lower case and without its brackets: `epoch` for "Epoch(train)"."""
    return re.sub(r" ?[(\[].*", "", name.lower())


def _is_epoch(name: str) -> bool:
    return bool(_EPOCH.search(name := _plain(name))) and not _NOT_NOW.search(name)


def _counter_called(name: str) -> Counter | None:
    name = _plain(name)
    found = next((counter for counter, names in _COUNTER_NAMES.items() if names.search(name)), None)
    return found if (found or 0) >= Counter.GLOBAL_STEP or not _NOT_NOW.search(name) else None
