"""Converting each kind of object to its JSON form, one level at a time. The walk does the rest.

Tensors of one device, dtype and shape are stacked where they are, and cross to the host together.
"""

import dataclasses
import datetime
import enum
import math
import os
import sys
from collections import UserString, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from types import SimpleNamespace
from typing import Any, NamedTuple

from .numbers import MAX_DIGITS, format_integer, is_too_long, nonfinite_name

#: How many elements a range or a sparse tensor may grow to: they cost nothing until written out.
MAX_EXPANSION = 2**24
_BATCH_ELEMENTS = 2**20  # bounds the device memory that a batch takes
_MAX_WRAPPERS = 8


class NoJsonForm(Exception):
    """The object can only be saved as text. The message, if there is one, says why."""


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without an import: a module that is not loaded has no instances."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


class Unread(NamedTuple):
    """A strided tensor that `read_all` will read later."""

    tensor: Any


def is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def unread(tensor: Any) -> Unread | list[Any]:
    """Prepare any tensor, or split a nested one into its parts. Never runs a collective."""
    torch = sys.modules["torch"]
    if is_instance(tensor, "torch.distributed.tensor", "DTensor"):
        whole = tensor.device_mesh.size() == 1 or all(p.is_replicate() for p in tensor.placements)
        if not whole:
            raise NoJsonForm("this rank holds only a part; call full_tensor() on every rank first")
        tensor = tensor.to_local()
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise NoJsonForm("it holds no data")
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        return Unread(tensor.dequantize())
    return Unread(tensor if tensor.layout == torch.strided else _dense(tensor))


def _dense(tensor: Any) -> Any:
    if tensor.numel() > MAX_EXPANSION:
        raise NoJsonForm(f"more than {MAX_EXPANSION:,} elements when dense")
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and tensor.element_size() == 1:
        tensor = tensor.float()  # float8 has no sparse kernels
    return tensor.to_dense()


def read_all(tensors: Sequence[Any]) -> list[Any]:
    """Each tensor's `tolist()`, or the exception that reading it raised."""
    values: list[Any] = [None] * len(tensors)
    with sys.modules["torch"].no_grad():
        for batch in _batches(tensors):
            for index, value in zip(batch, _read([tensors[i] for i in batch]), strict=True):
                values[index] = value
    return values


def _batches(tensors: Sequence[Any]) -> Iterator[list[int]]:
    """The indices of tensors that can be stacked."""
    groups = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[type(tensor), tensor.device, tensor.dtype, tensor.shape].append(index)
    for (*_, shape), indices in groups.items():
        size = max(1, _BATCH_ELEMENTS // max(1, shape.numel()))
        for start in range(0, len(indices), size):
            yield indices[start : start + size]


def _read(tensors: list[Any]) -> list[Any]:
    try:
        if len(tensors) == 1:
            return [tensors[0].tolist()]
        return list(sys.modules["torch"].stack(tensors).tolist())
    except Exception as error:
        if len(tensors) == 1:
            return [error]
        # A device that is out of memory cannot stack, but it can still be read.
        return [value for tensor in tensors for value in _read([tensor])]


class Pairs(list[tuple[Any, Any]]):
    """The items of a mapping, as a list: a dict might merge keys that the mapping keeps apart."""


_SIMPLE = frozenset({type(None), bool, float, str, list, tuple, dict, Pairs, Unread})


def simplified(value: object) -> Any:
    """Convert the outer level of a value to an int or one of the `_SIMPLE` types.

    Raises `NoJsonForm`, or whatever the object's own methods raise.
    """
    for _ in range(_MAX_WRAPPERS):  # an enum's value may be an array that holds a Path
        if type(value) in _SIMPLE:
            return value
        if type(value) is int:
            if is_too_long(value):
                raise NoJsonForm(f"more than {MAX_DIGITS:,} digits")
            return value
        value = _unwrapped(value)
    raise NoJsonForm


def _unwrapped(value: Any) -> object:
    if is_tensor(value):
        return unread(value)
    if isinstance(value, enum.Enum):
        return value.value
    # The base class's method, since that of a subclass may be meant for display.
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, int):
        return int.__int__(value)
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(type(value), "__array__") and hasattr(type(value), "tolist"):
        return _from_array(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    return _from_container(value)


def _from_array(array: Any) -> object:
    """An array or a scalar of numpy, JAX, CuPy or the like. Masked elements become None."""
    if getattr(array.dtype, "kind", None) in ("M", "m"):
        return array.astype(str).tolist()  # `tolist` alone turns nanosecond dates into integers
    if is_instance(array, "numpy", "longdouble"):
        number = float(array)
        if abs(number) == float("inf") and number != array:
            raise NoJsonForm("beyond the range of a float")
        return number
    return array.tolist()


def members(value: Any) -> Pairs | None:
    """The keys and values of anything that is saved as a JSON object; None for all else."""
    if isinstance(value, Mapping):
        return Pairs(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return Pairs((name, getattr(value, name)) for name in names if hasattr(value, name))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Pairs(zip(value._fields, value, strict=True))
    if isinstance(value, SimpleNamespace) or is_instance(value, "argparse", "Namespace"):
        return Pairs(vars(value).items())
    return None


def _from_container(value: Any) -> object:
    if (pairs := members(value)) is not None:
        return pairs
    if isinstance(value, set | frozenset):
        return _in_order(value)
    if isinstance(value, range) and value[MAX_EXPANSION:]:
        raise NoJsonForm(f"more than {MAX_EXPANSION:,} elements")
    if isinstance(value, bytes | bytearray | memoryview | UserString):
        raise NoJsonForm
    if isinstance(value, Sequence | Set | ValuesView):
        return list(value)
    raise NoJsonForm


def _in_order(items: Set[Any]) -> list[Any]:
    """A set in the same order in every process, so that saved files can be compared."""
    if any(map(is_tensor, items)):
        return list(items)  # to compare or print them would read them one by one
    try:
        return sorted(items)
    except Exception:
        return sorted(items, key=as_text)


def key_text(key: object) -> str:
    """Spell a key as `json` does, and a tuple as Python does. Raises as `simplified` does."""
    simple = simplified(key)
    if isinstance(simple, str):
        return simple
    if simple is None:
        return "null"
    if isinstance(simple, bool):
        return "true" if simple else "false"
    if isinstance(simple, int):
        return format_integer(simple)
    if isinstance(simple, float):
        return repr(simple) if math.isfinite(simple) else nonfinite_name(simple)
    if isinstance(key, tuple):
        return str(key)
    raise NoJsonForm


def as_text(value: object) -> str:
    """Return an object's text, as a last resort. Never raises."""
    if type(value) is int and is_too_long(value):
        return hex(value)
    for show in (str, repr):
        try:
            return str.__str__(show(value))
        except Exception:
            continue
    return f"<{type(value).__name__}>"
