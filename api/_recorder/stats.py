"""Arithmetic on live tensors. Nothing here changes a tensor or draws a random number."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tfdebug.loaders.training.recording_format import TensorSummary

_PIECE = 2**18
"""Elements at a time. It bounds the temporary copies, and the rounding of a float32 sum."""
_DEEPEST = 3


def tensors_in(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """The tensors of an argument or a result, each named by `name` and its keys."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping | tuple | list) and depth < _DEEPEST:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, f"{name}.{key}" if name else str(key), depth + 1)


def is_measurable(tensor: Tensor) -> bool:
    return bool(tensor.is_floating_point() and tensor.layout is torch.strided and not tensor.is_nested)


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def dense(tensor: Tensor) -> Tensor:
    """Detached and real."""
    tensor = tensor.detach().to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def copy_to_cpu(tensor: Tensor, scale: float = 1.0) -> Tensor:
    """Unscaled values are widened, since the scale is what kept them within a narrow type's range."""
    copy = dense(tensor).to("cpu", memory_format=torch.contiguous_format, copy=True)
    return copy if scale == 1 else copy.to(torch.promote_types(copy.dtype, torch.float32)).div_(scale)


def floats(scalars: Sequence[Tensor]) -> list[float]:
    """Waits for each device once, not for each value."""
    groups, values = defaultdict(list), dict[int, float]()
    for place, scalar in enumerate(scalars):
        groups[scalar.device].append(place)
    for places in groups.values():
        values.update(zip(places, torch.stack([scalars[place] for place in places]).tolist(), strict=True))
    return [values[place] for place in range(len(scalars))]


def global_norm(tensors: Sequence[Tensor]) -> float:
    """NaN or Inf only if a value is."""
    squares, others = list[Tensor](), list[Tensor]()
    for tensor in tensors:
        values = tensor.detach().coalesce().values() if tensor.is_sparse else dense(tensor)
        if values.is_cpu and values.dtype is torch.float32:  # here a dot product is much faster than a norm
            flat = values.reshape(-1)
            squares += [piece.dot(piece) for piece in (flat.split(_PIECE) if len(flat) > _PIECE else [flat])]
        else:
            others.append(torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32)))
    norm = math.hypot(math.sqrt(sum(floats(squares))), *floats(others))
    if norm == math.inf:  # finite values can have squares that are not
        summaries = [summarise("", tensor) for tensor in tensors]
        if not any(summary.inf for summary in summaries):
            return math.hypot(*(summary.l2 or 0 for summary in summaries))
    return norm


def summarise(name: str, tensor: Tensor, scale: float = 1.0) -> TensorSummary:
    values = dense(tensor)
    flat, first = values.reshape(-1), None
    nan, inf, zeros = 0, 0, len(flat) - int(flat.count_nonzero())
    l2 = total = largest = 0.0
    size = _PIECE if flat.is_cpu else 64 * _PIECE  # each piece makes an accelerator wait
    for start in range(0, len(flat), size):
        piece = flat[start : start + size].to(torch.float32 if flat.is_mps else torch.float64)
        low, high = floats(torch.aminmax(piece))
        if not (math.isfinite(low) and math.isfinite(high)):
            bad, nans = ~piece.isfinite(), int(piece.isnan().sum())
            nan, inf = nan + nans, inf + int(bad.sum()) - nans
            first = start + int(bad.byte().argmax()) if first is None else first
            piece = piece.masked_fill(bad, 0)
            low, high = floats(torch.aminmax(piece))
        square, own_total = floats([piece.dot(piece), piece.sum()])
        l2, total, largest = math.hypot(l2, math.sqrt(square)), total + own_total, max(largest, -low, high)
    finite = len(flat) - nan - inf
    summary = TensorSummary(name, dtype_name(values.dtype), tuple(values.shape), nan, inf, zeros, first)
    if finite:
        summary.l2, summary.mean, summary.max_abs = l2 / scale, total / finite / scale, largest / scale
    return summary
