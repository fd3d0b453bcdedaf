"""Arithmetic on live tensors. Nothing here changes a tensor or draws a random number."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tfdebug.loaders.training.recording_format import TensorSummary

_CHUNK_ELEMENTS = 2**18
"""The elements that are measured at a time. This bounds the temporary copies, and the rounding of a float32 sum."""
_MAX_NESTING = 3


def tensors_in(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors in an argument or a result, each named by `name` and its keys."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping | tuple | list) and depth < _MAX_NESTING:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, f"{name}.{key}" if name else str(key), depth + 1)


def is_measurable(tensor: Tensor) -> bool:
    """Whether a tensor is dense and of floats."""
    return bool(tensor.is_floating_point() and tensor.layout is torch.strided and not tensor.is_nested)


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def dense(tensor: Tensor) -> Tensor:
    """Returns a tensor detached, dense and real; complex values become pairs."""
    tensor = tensor.detach().to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def copy_to_cpu(tensor: Tensor, scale: float = 1.0) -> Tensor:
    """Returns a copy on the CPU, divided by the loss scale.

    Unscaled values are widened, since the scale is what kept them within a narrow type's range.
    """
    copy = dense(tensor).to("cpu", memory_format=torch.contiguous_format, copy=True)
    return copy if scale == 1 else copy.to(torch.promote_types(copy.dtype, torch.float32)).div_(scale)


def floats(scalars: Sequence[Tensor]) -> list[float]:
    """Returns scalar tensors as floats. It waits for each device once, not for each value."""
    groups = defaultdict(list)
    values: dict[int, float] = {}
    for index, scalar in enumerate(scalars):
        groups[scalar.device].append(index)
    for indices in groups.values():
        values.update(zip(indices, torch.stack([scalars[index] for index in indices]).tolist(), strict=True))
    return [values[index] for index in range(len(scalars))]


def global_norm(tensors: Sequence[Tensor]) -> float:
    """Returns the L2 norm of all the tensors together. It is NaN or Inf only if a value is."""
    squares, others = list[Tensor](), list[Tensor]()
    for tensor in tensors:
        values = tensor.detach().coalesce().values() if tensor.is_sparse else dense(tensor)
        if values.is_cpu and values.dtype is torch.float32:  # here a dot product is much faster than a norm
            flat = values.reshape(-1)
            squares += [
                chunk.dot(chunk) for chunk in (flat.split(_CHUNK_ELEMENTS) if len(flat) > _CHUNK_ELEMENTS else [flat])
            ]
        else:
            others.append(torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32)))
    norm = math.hypot(math.sqrt(sum(floats(squares))), *floats(others))
    if norm == math.inf:  # finite values can have squares that are not
        summaries = [summarise("", tensor) for tensor in tensors]
        if not any(summary.inf for summary in summaries):
            return math.hypot(*(summary.l2 or 0 for summary in summaries))
    return norm


def summarise(name: str, tensor: Tensor, scale: float = 1.0) -> TensorSummary:
    """Returns a tensor's statistics, with the loss scale taken out."""
    values = dense(tensor)
    flat = values.reshape(-1)
    first = None
    nan = inf = 0
    zeros = len(flat) - int(flat.count_nonzero())
    l2 = total = largest = 0.0
    size = _CHUNK_ELEMENTS if flat.is_cpu else 64 * _CHUNK_ELEMENTS  # each chunk makes an accelerator wait
    for start in range(0, len(flat), size):
        chunk = flat[start : start + size].to(torch.float32 if flat.is_mps else torch.float64)
        low, high = floats(torch.aminmax(chunk))
        if not (math.isfinite(low) and math.isfinite(high)):
            bad = ~chunk.isfinite()
            nans = int(chunk.isnan().sum())
            nan += nans
            inf += int(bad.sum()) - nans
            if first is None:
                first = start + int(bad.byte().argmax())
            chunk = chunk.masked_fill(bad, 0)
            low, high = floats(torch.aminmax(chunk))
        square, chunk_total = floats([chunk.dot(chunk), chunk.sum()])
        l2 = math.hypot(l2, math.sqrt(square))
        total += chunk_total
        largest = max(largest, -low, high)
    finite = len(flat) - nan - inf
    summary = TensorSummary(name, dtype_name(values.dtype), tuple(values.shape), nan, inf, zeros, first)
    if finite:
        summary.l2, summary.mean, summary.max_abs = l2 / scale, total / finite / scale, largest / scale
    return summary
