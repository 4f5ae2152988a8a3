"""Converting any tensor, array or list to a plain one, or saying why that is impossible.

Also searching for NaN and Inf in tensors of any layout, which waits for their device.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeGuard, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray

from .._counts import Kind
from .._text import printable, shortened

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
PLAIN_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_dispatch_mode = torch._C._get_dispatch_mode
_TRACING_MODES = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY


class Unusable(ValueError):
    """A value cannot be logged. The message completes "... because"."""


def describe(value: object) -> str:
    """The type and shape of a value, for a message."""
    name = type(value).__name__
    if isinstance(value, torch.Tensor) and value.is_nested:
        return f"nested {name}"
    if isinstance(value, torch.Tensor) and torch.nn.parameter.is_lazy(value):  # it has no shape yet
        return name
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{name} of shape {tuple(value.shape)} and dtype {value.dtype}"
    if isinstance(value, list | tuple | dict):
        return f"{name} of length {len(value)}"
    if isinstance(value, str):
        return f"{name} {shortened(value, 40)!r}"
    return "None" if value is None else name


def require(holds: bool, name: str, expected: str, value: object) -> None:
    """Raise `TypeError` for the argument `name`, unless the condition holds."""
    if not holds:
        raise TypeError(f"{name} must be {expected}, got {describe(value)}")


def explain(error: Exception) -> str:
    """Why a value was refused: our own reason, or the first line of what a library said."""
    line = printable(shortened(str(error).strip().partition("\n")[0].rstrip(".")))
    return line if isinstance(error, Unusable) else f"of {type(error).__name__}: {line}"


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The real elements that this process holds: detached, and strided or sparse."""
    if type(tensor) is not torch.Tensor and _is_packed(tensor):
        raise Unusable("it holds packed 4-bit weights; dequantize them first")
    tensor = tensor.detach()
    if type(tensor) is not torch.Tensor:
        tensor = _unwrap(tensor)
        if type(tensor).dequantize is not torch.Tensor.dequantize:  # torchao's, for one
            tensor = tensor.dequantize()
    if tensor.is_meta:
        raise Unusable("a meta tensor holds no data")
    if tensor.is_complex():
        raise Unusable("it is complex")
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()])
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor.to_dense() if tensor.is_mkldnn else tensor


def _is_packed(tensor: torch.Tensor) -> bool:
    """Whether bitsandbytes has packed weights into it, so that its numbers mean nothing."""
    return getattr(tensor, "quant_state", None) is not None


def _unwrap(tensor: torch.Tensor) -> torch.Tensor:
    # Nobody can hold a DTensor without having imported its module, which is slow to import.
    distributed = sys.modules.get("torch.distributed.tensor")
    if distributed is None or not isinstance(tensor, distributed.DTensor):
        return tensor
    if any(placement.is_partial() for placement in tensor.placements):
        raise Unusable("it is a partial DTensor; call full_tensor() on every rank first")
    local: torch.Tensor = tensor.to_local()
    return local


def dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """bfloat16 and the float8 types as float32, which holds them exactly; others unchanged."""
    if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
        return tensor.float()
    return tensor


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor on the CPU, even if its device has no memory left. Waits for the device."""
    try:
        return tensor.cpu()
    except torch.OutOfMemoryError:
        if tensor.layout != torch.strided:
            raise
    # A view with gaps is packed on the device first. The memory that it spans can be copied as is.
    shape, strides = tensor.shape, tensor.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return tensor.as_strided((span,), (1,)).cpu().as_strided(shape, strides)


def real_array(value: object) -> NDArray[Any]:
    """A host array of booleans, integers or floats. It may share memory with `value`.

    Waits for the device. The masked elements of a masked array become NaN.
    """
    if isinstance(value, torch.Tensor):
        return widened(dense(to_host(local_tensor(value)))).numpy(force=True)
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        return np.stack([real_array(item) for item in value])
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.where(np.ma.getmaskarray(value), np.nan, real_array(np.asarray(value)))
    array = np.asarray(value)
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind == "c":
        raise Unusable("it is complex")
    if array.dtype.kind == "V" and np.can_cast(array.dtype, np.float32):
        return array.astype(np.float32)  # bfloat16 and float8, as JAX gives them
    if array.dtype.kind == "O":
        return np.array([real_number(item) for item in array.flat]).reshape(array.shape)
    raise Unusable("it is not a number")


class TooLarge(float):
    """Stands for a finite number beyond float64's range: the largest float, with the same sign."""

    __slots__ = ()


def real_number(value: Any) -> float:
    """One Python, numpy or decimal number as a float, which is infinite only if the number is."""
    if isinstance(value, complex | np.complexfloating):
        raise Unusable("it is complex")
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        raise Unusable("it is not a number")
    try:
        number = float(value)
    except OverflowError:
        number = np.inf if value > 0 else -np.inf
    if abs(number) == np.inf and number != value:
        return TooLarge(sys.float_info.max if number > 0 else -sys.float_info.max)
    return number


def eager(function: _Function) -> _Function:
    """Under `torch.compile`, break the graph at this call instead of tracing into it.

    Traced, a logging call would be recompiled for each tag and step. `torch.compiler.disable` does
    the job, but imports the compiler, which takes seconds, and its wrapper is a fifth of the cost
    of a scalar. So where torch has them, we set the two marks that have the same effect for free.
    """
    marked: Any = function
    try:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        # Compile neither this frame nor those that it calls.
        frames.set_code_exec_strategy(marked.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return cast(_Function, torch.compiler.disable(function))
    marked._torchdynamo_disable = True  # nor inline it into a caller that is being traced
    return function


def is_traced() -> bool:
    """Whether a tracer or a transform is calling, whose tensors are not those of a real step."""
    return (
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or bool(torch._C._len_torch_dispatch_stack() and any(map(_dispatch_mode, _TRACING_MODES)))
    )


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, which would record our work and forbids a wait."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_plain_float(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary dense float tensor, which every operation accepts."""
    is_dense = type(tensor) in _PLAIN_TYPES and tensor.layout is torch.strided
    return is_dense and tensor.dtype in PLAIN_FLOATS and not tensor.is_nested


def elements(tensor: torch.Tensor) -> torch.Tensor:
    """The stored real numbers that this process holds. Never a collective."""
    if is_plain_float(tensor):
        return tensor.detach()
    is_packed = _is_packed(tensor)
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if is_packed or str(tensor.dtype) == "torch.float4_e2m1fn_x2":
        return torch.empty(0, device=tensor.device)
    if hasattr(tensor, "__tensor_flatten__") and not tensor.is_nested:
        # A wrapper, such as torchao's, has few operations. Its scales and data are plain tensors.
        parts = (elements(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
        floats = [part.reshape(-1) for part in parts if part.is_floating_point()]
        return torch.cat(floats) if floats else torch.empty(0, device=tensor.device)
    if tensor.layout == torch.sparse_coo:
        tensor = tensor._values()
    elif tensor.is_nested or tensor.layout != torch.strided:
        tensor = tensor.to_dense() if tensor.is_mkldnn else tensor.values()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    return tensor.float() if is_float8 else tensor


def one_number(loss: torch.Tensor) -> torch.Tensor:
    """Copy the loss as one number, its mean. The user may later change the original in place."""
    values = elements(loss)
    if values.dtype is torch.float32 and not values.ndim:
        return values.clone()
    return values.mean(dtype=wide(values.dtype))


def wide_sum(tensor: torch.Tensor) -> torch.Tensor:
    """The sum of the elements that this process holds, in float32 at least."""
    values = elements(tensor)
    return values.sum(dtype=wide(values.dtype))


@functools.cache
def wide(dtype: torch.dtype) -> torch.dtype:
    """Promote a dtype to float32 at least: a sum in 16 bits overflows or rounds."""
    return torch.promote_types(dtype, torch.float32)


def holds_nan_or_posinf(tensor: torch.Tensor) -> bool:
    """Whether it holds NaN or +Inf. In scores or weights, -Inf only rules a class out."""
    return bool(set(bad_kinds(tensor)) - {"neginf"})


def bad_kinds(tensor: torch.Tensor) -> tuple[Kind, ...]:
    """Which of NaN, +Inf and -Inf the tensor holds, in that order."""
    if tensor.is_meta or not (tensor.is_floating_point() or tensor.is_complex()):
        return ()
    values = elements(tensor)
    if values.sum().isfinite():
        return ()
    masks: dict[Kind, torch.Tensor] = {
        "nan": values.isnan(),
        "posinf": values.isposinf(),
        "neginf": values.isneginf(),
    }
    return tuple(kind for kind, mask in masks.items() if mask.any())


def all_finite(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether all elements are finite. Waits once for each device and dtype."""
    groups = defaultdict(list)
    for tensor in tensors:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        values = tensor if is_plain else elements(tensor)
        groups[values.device, values.dtype].append(values)
    with torch.no_grad():
        for (device, _), group in groups.items():
            # On a CPU a sum is the fastest pass. Elsewhere one launch for all tensors matters more.
            totals = (
                [t.sum() for t in group] if device.type == "cpu" else torch._foreach_norm(group)
            )
            # A total also overflows when the elements are merely large.
            if not torch.stack(list(totals)).isfinite().all() and any(map(bad_kinds, group)):
                return False
    return True


def largest_finite(tensor: torch.Tensor) -> float:
    values = elements(tensor)
    if not values.is_floating_point() or not values.numel():
        return 0.0
    return float(values.nan_to_num(0.0, 0.0, 0.0).abs().max())


def weights_and_gradients(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """`weights/<name>` and `gradients/<name>`, for those that have elements here."""
    named = list(model.named_parameters())
    return {
        **{f"weights/{name}": weight for name, weight in named if _has_elements(weight)},
        **{
            f"gradients/{name}": weight.grad for name, weight in named if _has_elements(weight.grad)
        },
    }


def _has_elements(tensor: torch.Tensor | None) -> TypeGuard[torch.Tensor]:
    """Whether this rank holds any elements. A lazy parameter or an empty shard has none."""
    if tensor is None or torch.nn.parameter.is_lazy(tensor):
        return False
    return bool(getattr(tensor, "_local_tensor", tensor).numel())
