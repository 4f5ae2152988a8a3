"""What the conversions of objects and of tensors have in common."""

import sys

#: How many elements a range or a sparse tensor may grow to: they cost nothing until written out.
MAX_EXPANSION = 2**24


class NoJsonForm(Exception):
    """The object can only be saved as text. The message, if there is one, says why."""


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without an import: a module that is not loaded has no instances."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))
