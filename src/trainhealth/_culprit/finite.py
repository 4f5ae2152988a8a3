"""Looking for NaN and Inf in tensors of any layout. These functions wait for the device."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from .._counts import Kind


def elements(tensor: torch.Tensor) -> torch.Tensor:
    """The stored real numbers that this process holds. Never a collective."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.layout == torch.sparse_coo:
        tensor = tensor._values()
    elif tensor.is_nested or tensor.layout != torch.strided:
        tensor = tensor.to_dense() if tensor.is_mkldnn else tensor.values()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    return tensor.float() if is_float8 else tensor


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
    """Read each tensor once, and wait once for each device and dtype."""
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
