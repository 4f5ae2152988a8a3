"""Reading the numbers in a summary value, however its writer encoded them."""

import struct
from array import array
from math import isfinite
from typing import Any

from tensorboard.compat.proto import types_pb2

# For each type of tensor: its field, and the format of an element of `tensor_content`.
_TENSOR_TYPES = {
    types_pb2.DT_FLOAT: ("float_val", "f"),
    types_pb2.DT_DOUBLE: ("double_val", "d"),
    types_pb2.DT_INT32: ("int_val", "i"),
    types_pb2.DT_INT64: ("int64_val", "q"),
}
_HALF_TYPES = (types_pb2.DT_HALF, types_pb2.DT_BFLOAT16)
FLOAT_TYPES = (types_pb2.DT_FLOAT, types_pb2.DT_DOUBLE, *_HALF_TYPES)


def scalar_in(value: Any) -> float | None:
    """The number, if a `Summary.Value` is a scalar."""
    if value.HasField("simple_value"):
        return float(value.simple_value)
    plugin = value.metadata.plugin_data.plugin_name
    # TensorFlow may give a tag's metadata only with its first value.
    if plugin == "scalars" or not (plugin or value.tensor.tensor_shape.dim):
        numbers = numbers_in(value.tensor)
        if len(numbers) == 1:
            return float(numbers[0])
    return None


def worst_in(value: Any) -> float:
    """A non-finite number from a histogram or a tensor, or 0 if it holds none."""
    if value.HasField("histo"):
        numbers = [value.histo.max, value.histo.min, value.histo.sum]
    else:
        numbers = numbers_in(value.tensor)
    return 0.0 if isfinite(sum(numbers)) else next((x for x in numbers if not isfinite(x)), 0.0)


def _half_numbers(tensor: Any) -> list[float]:
    """Decode the elements of a float16 or bfloat16 `TensorProto`.

    TensorFlow stores each element's 16 bits, and torch the 32 bits of the same number. The bits
    show which: no 16-bit float but 0 has an upper half of zeros as a float32.
    """
    content = tensor.tensor_content
    patterns = array("H", content[: len(content) // 2 * 2]) if content else tensor.half_val
    is_bfloat = tensor.dtype == types_pb2.DT_BFLOAT16

    def number(bits: int) -> Any:
        if not 0 <= bits < 2**16:
            return struct.unpack("<f", struct.pack("<i", bits))[0]
        low = bits.to_bytes(2, "little")
        return (struct.unpack("<f", b"\0\0" + low) if is_bfloat else struct.unpack("<e", low))[0]

    return list(map(number, patterns))


def numbers_in(tensor: Any) -> Any:
    """The elements of a `TensorProto`, as a flat sequence. Empty for a type that is not read."""
    if tensor.dtype in _HALF_TYPES:
        return _half_numbers(tensor)
    if tensor.dtype not in _TENSOR_TYPES:
        return ()
    name, code = _TENSOR_TYPES[tensor.dtype]
    if content := tensor.tensor_content:
        return array(code, content[: len(content) - len(content) % struct.calcsize(code)])
    return getattr(tensor, name)
