"""Measures each activation of a dump."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from tfdebug.analyzers.commands.activations.channels import MAX_CHANNELS, ChannelScan
from tfdebug.analyzers.commands.activations.report import ActivationStats, Stream
from tfdebug.analyzers.compute.measure.scan import Measurements
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.loaders.tensors.dtypes import DTYPES, Record
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.training.recording_format import TensorSummary

FLOAT16_MAX = 65504.0

_NEAR_OVERFLOW = FLOAT16_MAX / 16
"""Beside a finite value this large, -Inf is more likely an overflow than a mask."""
_BLOCK_OUTPUT = re.compile(r"([^*]*\*)([./](out(put)?|(hook_)?resid(ual|_post)?))?")


def measured_rows(
    tensors: Sequence[Tensor], found: Measurements, channel_axis: int | None, pool: Pool
) -> list[ActivationStats]:
    rows, scans = list[ActivationStats](), dict[int, ChannelScan]()
    has_images = 2 * sum(len(tensor.shape) > 3 for tensor in tensors) > len(tensors)
    for tensor, stats, peak in zip(tensors, found.stats, found.peak.tolist(), strict=True):
        row = ActivationStats(tensor.name, tensor.dtype.name, tensor.shape, int(stats["nan"]), int(stats["inf"]))
        if tensor.dtype.kind == "float":
            if row.inf and not row.nan:
                row.is_mask = row.inf < tensor.count and peak <= _NEAR_OVERFLOW and _has_only_minus_inf(tensor, pool)
            elif not row.nan:
                row.is_mask = _masks(-float(stats["min"]), row.dtype)
            _set_scale(row, float(stats["rms"]), peak)
            axis = _channel_axis(tensor, channel_axis, has_images)
            if axis is not None and row.rms is not None and not row.nan + row.inf:
                scans[len(rows)] = ChannelScan(tensor, axis, row.rms, peak, _bounds(tensor, stats))
        rows.append(row)
    pool.expect(sum(scan.nbytes for scan in scans.values()))
    for place, channels in zip(scans, pool.map(scans.values()), strict=True):
        rows[place].channels = channels
    return rows


def summarised_row(summary: TensorSummary) -> ActivationStats:
    """A summary has no signs, so Inf counts as a mask only where the rest is zero."""
    row = ActivationStats(summary.name, summary.dtype, summary.shape, summary.nan, summary.inf)
    finite, peak = math.prod(summary.shape) - summary.nan - summary.inf, summary.max_abs
    if finite > 0 and summary.l2 is not None and peak is not None:
        row.is_mask = not row.nan and (peak == 0 if row.inf else _masks(peak, row.dtype))
        _set_scale(row, summary.l2 / math.sqrt(finite), peak)
    return row


def _set_scale(row: ActivationStats, rms: float, peak: float) -> None:
    if not row.is_mask and math.isfinite(rms):
        row.rms, row.max_abs, row.float16_headroom = rms, peak, FLOAT16_MAX / peak if peak > 1e-300 else None


def _masks(depth: float, dtype: str) -> bool:
    """Models mask with their dtype's lowest value, or with -1e9."""
    return depth >= (FLOAT16_MAX - 32 if dtype == "float16" else 3.38e38) or abs(depth - 1e9) < 1e7


def _has_only_minus_inf(tensor: Tensor, pool: Pool) -> bool:
    return not any(np.isposinf(values).any() for _, values in pool.workspace.reader.value_blocks(tensor))


def _channel_axis(tensor: Tensor, given: int | None, has_images: bool) -> int | None:
    """As torch lays them out. Outside a model of images, four axes are attention's, which has no channels."""
    axes, is_convolved = len(tensor.shape), has_images or "conv" in tensor.name.lower()
    axis = given if given is not None else 1 if is_convolved and axes > 2 else -1 if axes < 4 else axes
    return axis % axes if axes > 1 and -axes <= axis < axes and 0 < tensor.shape[axis] <= MAX_CHANNELS else None


def _bounds(tensor: Tensor, stats: Record) -> tuple[float, float] | None:
    low, high = float(stats["min"]), float(stats["max"])
    if low >= 0 and high == 6:
        return -math.inf, 6
    if low < -1 or high > 1 or max(-low, high) < 0.99:
        return None
    is_softmax = math.isclose(stats["mean"] * tensor.shape[-1], 1, rel_tol=0.01)
    return (-1, 1) if low < 0 else None if is_softmax or stats["zeros"] else (0, 1)


def streams(rows: Sequence[ActivationStats]) -> Iterator[Stream]:
    """A block's output is named for the block, as `layers.3` is."""
    by_name, seen = {row.name: row for row in rows if row.rms is not None or row.nan}, set[str]()
    anatomy = Anatomy([Tensor(name, DTYPES["float32"], (), (), "") for name in by_name])
    for group in sorted(anatomy.groups, key=lambda group: min(group.members)):
        if (found := _BLOCK_OUTPUT.fullmatch(group.pattern)) and found[1] not in seen and len(group.members) > 1:
            own = [by_name[anatomy.tensors[index].name] for index in group.members]
            if len({row.shape for row in own}) == 1 or len(own[0].shape) > 3:
                seen.add(found[1])
                blocks = [anatomy.numbers[index][0] for index in group.members]
                yield Stream(found[1], blocks, [row.rms for row in own], [row.max_abs for row in own])
