"""Converting any object to plain data.

Pieces that are already plain take the fast path in `plain`; the rest is walked item by item.

Only a broken structure raises: a cycle, colliding keys or nesting past `MAX_DEPTH`. A value that
cannot be converted becomes text instead, and the walk ends with one warning about all of those.
The input is never changed.
"""

from collections.abc import Callable, Iterator, Sequence
from operator import countOf
from typing import Any, NamedTuple

from .._log import log
from .._text import printable, quoted, shortened
from .convert import NoJsonForm, Pairs, Unread, as_text, key_text, read_all, simplified
from .numbers import Nonfinite, names_for
from .plain import Spelling, pieces

#: Within the 254 levels that orjson writes, and within Python's stack at two frames a level.
MAX_DEPTH = 200
_PLACES_IN_WARNING = 10


class Place(NamedTuple):
    """Where in the user's object a value is: under `key` in `owner`, which is at `parent`."""

    parent: "Place | None"
    owner: object
    key: str | int
    depth: int

    def ancestry(self) -> Iterator["Place"]:
        """This place and those around it, innermost first, without the top level."""
        place = self
        while place.parent is not None:
            yield place
            place = place.parent

    def names(self) -> tuple[str, ...]:
        """The keys without the indices: what all the items of a list have in common."""
        return tuple(place.key for place in self.ancestry() if isinstance(place.key, str))

    def __str__(self) -> str:
        """As in `config.sampler`, `history[3]` or `metrics['val/loss']`."""
        path = "".join(reversed([_step(place.key) for place in self.ancestry()]))
        return printable(shortened(path.removeprefix("."), 300)) or "the top level"


TOP = Place(None, None, 0, 0)


def _step(key: str | int) -> str:
    if isinstance(key, int):
        return f"[{key}]"
    return f".{key}" if key.isidentifier() else f"[{quoted(key)}]"


def sanitize(obj: object, *, nonfinite: Nonfinite = "string") -> Any:
    """Return a copy made only of dicts with str keys, lists, str, int, finite floats, bool, None.

    NaN and Inf become "NaN", "Infinity" and "-Infinity", or None with `nonfinite="null"`.

    An object with no JSON form becomes text, with a warning that gives its path. So do bytes,
    complex numbers, decimals, iterators (which are not consumed), meta and uninitialized tensors,
    sharded and partial DTensors, sparse tensors and ranges of over 2**24 elements, and integers of
    over 100,000 digits (in hexadecimal).

    Raises `ValueError` for a cycle, keys that collide as strings, or more than 200 levels.
    """
    return Walk(Spelling(names_for(nonfinite), {})).run(obj)


class Walk:
    """Converts one object to plain data.

    `encode` turns a plain piece, as a list or a dict, into one object that takes the place
    of the first of them. It may decline with None, and then the items are walked one by one.
    """

    def __init__(
        self,
        spelling: Spelling,
        encode: Callable[[Any], object] | None = None,
        *,
        sort_keys: bool = False,
    ) -> None:
        self._spelling = spelling
        self._encode = encode
        self._sort_keys = sort_keys
        self._waiting: list[tuple[Any, Any, Place, Any]] = []
        # One example for each type and `Place.names`, so that a long list cannot hide the rest.
        self._as_text: dict[tuple[type, tuple[str, ...]], str] = {}
        self._as_text_count = 0

    def run(self, obj: object) -> Any:
        top = [None]
        self._put(top, 0, TOP, obj)
        if self._waiting:
            self._put_tensors()
        if self._as_text:
            self._warn()
        return top[0]

    def _put(self, out: Any, key: str | int, place: Place, original: object) -> None:
        """Store the plain form of `original` in `out[key]`; a tensor's, at the end."""
        try:
            value = simplified(original)
        except Exception as error:
            value = self._save_as_text(original, place, error)

        kind = type(value)
        if kind is float:
            value = self._spelling.of(value)
        elif kind is str:
            value = self._spelling.escapes.get(value, value)
        elif kind is list or kind is tuple:
            value = self._list(value, original, place)
        elif kind is dict or kind is Pairs:
            value = self._dict(value, original, place)
        elif kind is Unread:
            self._waiting.append((out, key, place, value.tensor))
        out[key] = value

    def _put_tensors(self) -> None:
        values = read_all([tensor for *_, tensor in self._waiting])
        for (out, key, place, tensor), value in zip(self._waiting, values, strict=True):
            if isinstance(value, Exception):
                value = self._save_as_text(tensor, place, value)
            self._put(out, key, place, value)

    def _list(self, items: Sequence[Any], owner: object, place: Place) -> list[Any]:
        depth = _enter(owner, place)
        out: list[Any] = []
        items = list(items)  # another thread may change the original meanwhile
        for indices, plain in self._pieces(len(items), items.__getitem__, place):
            if plain and self._encode is None:
                out += plain
            elif plain and self._encode and (encoded := self._encode(plain)):
                out.append(encoded)
            else:
                for index in indices:
                    out.append(None)
                    self._put(out, len(out) - 1, Place(place, owner, index, depth), items[index])
        return out

    def _dict(self, members: dict[Any, Any] | Pairs, owner: object, place: Place) -> dict[str, Any]:
        depth = _enter(owner, place)
        out: dict[str, Any] = {}
        keys, values = self._columns(members, place)

        def piece(part: slice) -> dict[str | int, Any]:
            return dict(zip(keys[part], values[part], strict=True))

        for indices, plain in self._pieces(len(keys), piece, place):
            if plain and self._encode is None:
                out |= plain
            elif plain and self._encode and (encoded := self._encode(plain)):
                out[next(iter(plain))] = encoded
            else:
                for index in indices:
                    name = str(keys[index])
                    self._put(out, name, Place(place, owner, name, depth), values[index])
        return out

    def _pieces(
        self, size: int, piece: Callable[[slice], object], place: Place
    ) -> Iterator[tuple[range, Any]]:
        return pieces(size, piece, MAX_DEPTH - place.depth, self._spelling)

    def _columns(
        self, members: dict[Any, Any] | Pairs, place: Place
    ) -> tuple[list[str | int], list[Any]]:
        """Keys that are distinct in JSON, in the order of writing, and their values."""
        if isinstance(members, dict):
            members = members.copy()  # as for a list
            if not self._sort_keys and _has_simple_keys(members):
                return list(members), list(members.values())
        named: dict[str, tuple[object, object]] = {}
        for key, value in members.items() if isinstance(members, dict) else members:
            name = key if type(key) is str else self._key(key, place)
            if name in named:
                raise ValueError(
                    f"the keys {_shown(named[name][0])} and {_shown(key)} at {place} collide: "
                    f"both are {quoted(name)} in JSON"
                )
            named[name] = key, value
        names = sorted(named) if self._sort_keys else list(named)
        return list(names), [named[name][1] for name in names]

    def _key(self, key: object, place: Place) -> str:
        try:
            return key_text(key)
        except Exception:
            return self._save_as_text(key, place, NoJsonForm("a key"))

    def _save_as_text(self, value: object, place: Place, error: Exception) -> str:
        self._as_text_count += 1
        if (group := (type(value), place.names())) not in self._as_text:
            why = as_text(error).partition("\n")[0]
            if not isinstance(error, NoJsonForm):
                why = f"{type(error).__name__}: {why}"
            what = f"{type(value).__name__}; {why}" if why else type(value).__name__
            self._as_text[group] = f"{place} ({printable(shortened(what))})"
        return as_text(value)

    def _warn(self) -> None:
        shown = list(self._as_text.values())[:_PLACES_IN_WARNING]
        more = self._as_text_count - len(shown)
        rest = f" and {more:,} more" if more else ""
        log.warning("Saved as text, for lack of a JSON form: %s%s.", ", ".join(shown), rest)


def _has_simple_keys(members: dict[Any, Any]) -> bool:
    """Whether the keys are all strings or all short integers, and so cannot collide."""
    kind = type(next(iter(members), ""))
    if kind not in (str, int) or countOf(map(type, members), kind) < len(members):
        return False
    return kind is str or max(map(abs, members)) < 2**63


def _enter(container: object, place: Place) -> int:
    """Return the depth of a container's items, or raise for a cycle or too deep nesting."""
    for outer in place.ancestry():
        if outer.owner is container:
            raise ValueError(f"JSON cannot hold a cycle: {place} refers back to {outer.parent}")
    if place.depth >= MAX_DEPTH:
        raise ValueError(f"nesting is deeper than the limit of {MAX_DEPTH} levels at {place}")
    return place.depth + 1


def _shown(key: object) -> str:
    text = quoted(key) if isinstance(key, str) else printable(shortened(as_text(key)))
    return f"{text} ({type(key).__name__})"
