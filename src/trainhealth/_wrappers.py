"""Stepping in where there is no hook: wrappers on single objects, never on their classes."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

_ABSENT = object()


class Wrappers:  # released pickles name this class
    """The attributes that have been replaced for a while, and how to put them back."""

    def __init__(self) -> None:
        self._replaced: list[tuple[object, str, object, object]] = []

    def replace(self, owner: object, name: str, value: object) -> None:
        self._replaced.append((owner, name, vars(owner).get(name, _ABSENT), value))
        vars(owner)[name] = value

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Until `remove`, calls of the method go to `wrapper`, which is given the method first."""
        method, replaced = getattr(owner, name), self._replaced

        # A bound method with the marks of the one that it wraps, as a scheduler expects to find.
        @functools.wraps(getattr(method, "__func__", method))
        def wrapped(_: object, *args: Any, **kwargs: Any) -> Any:
            return wrapper(method, *args, **kwargs) if replaced else method(*args, **kwargs)

        self.replace(owner, name, MethodType(wrapped, owner))

    def remove(self) -> None:
        """A wrapper that somebody else has wrapped since stays, and passes calls on."""
        replaced, self._replaced = self._replaced, []
        while replaced:
            owner, name, original, ours = replaced.pop()
            if vars(owner).get(name) is not ours:
                continue
            if original is _ABSENT:
                del vars(owner)[name]
            else:
                vars(owner)[name] = original
