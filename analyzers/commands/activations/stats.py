"""Measures each activation of a dump."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from tfdebug.analyzers.commands.activations.channels import MAX_CHANNELS, MeasureChannels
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


def measure_activations(
    tensors: Sequence[Tensor], measurements: Measurements, channel_axis: int | None, pool: Pool
) -> list[ActivationStats]:
    """Returns a row for each scanned tensor, and measures the channels of those whose values are finite floats."""
    rows: list[ActivationStats] = []
    tasks: dict[int, MeasureChannels] = {}
    has_images = 2 * sum(len(tensor.shape) > 3 for tensor in tensors) > len(tensors)
    for tensor, stats, peak in zip(tensors, measurements.stats, measurements.peak.tolist(), strict=True):
        row = ActivationStats(tensor.name, tensor.dtype.name, tensor.shape, int(stats["nan"]), int(stats["inf"]))
        if tensor.dtype.kind == "float":
            if row.inf and not row.nan:
                row.is_mask = row.inf < tensor.count and peak <= _NEAR_OVERFLOW and _has_only_minus_inf(tensor, pool)
            elif not row.nan:
                row.is_mask = _is_mask_value(-float(stats["min"]), row.dtype)
            _set_scale(row, float(stats["rms"]), peak)
            axis = _channel_axis(tensor, channel_axis, has_images)
            if axis is not None and row.rms is not None and not row.nan + row.inf:
                tasks[len(rows)] = MeasureChannels(tensor, axis, row.rms, peak, _saturation_bounds(tensor, stats))
        rows.append(row)
    pool.expect(sum(task.nbytes for task in tasks.values()))
    for index, channels in zip(tasks, pool.map(tasks.values()), strict=True):
        rows[index].channels = channels
    return rows


def stats_from_summary(summary: TensorSummary) -> ActivationStats:
    """Returns the row for an activation of which the recorder kept only statistics.

    Those have no signs, so Inf counts as a mask only where all other values are zero.
    """
    row = ActivationStats(summary.name, summary.dtype, summary.shape, summary.nan, summary.inf)
    finite = math.prod(summary.shape) - summary.nan - summary.inf
    peak = summary.max_abs
    if finite > 0 and summary.l2 is not None and peak is not None:
        row.is_mask = not row.nan and (peak == 0 if row.inf else _is_mask_value(peak, row.dtype))
        _set_scale(row, summary.l2 / math.sqrt(finite), peak)
    return row


def _set_scale(row: ActivationStats, rms: float, peak: float) -> None:
    if not row.is_mask and math.isfinite(rms):
        row.rms = rms
        row.max_abs = peak
        row.float16_headroom = FLOAT16_MAX / peak if peak > 1e-300 else None


def _is_mask_value(magnitude: float, dtype: str) -> bool:
    """Returns whether a negative value of this magnitude masks a logit: the dtype's lowest value, or -1e9."""
    near_limit = FLOAT16_MAX - 32 if dtype == "float16" else 3.38e38
    return magnitude >= near_limit or abs(magnitude - 1e9) < 1e7


def _has_only_minus_inf(tensor: Tensor, pool: Pool) -> bool:
    return not any(np.isposinf(values).any() for _, values in pool.workspace.reader.value_blocks(tensor))


def _channel_axis(tensor: Tensor, given: int | None, has_images: bool) -> int | None:
    """Returns the axis of a tensor's channels, or None. By default it is where torch puts them.

    Outside a model of images, a tensor of four axes belongs to attention, and has no channels.
    """
    ndim = len(tensor.shape)
    if given is not None:
        axis = given
    elif ndim > 2 and (has_images or "conv" in tensor.name.lower()):
        axis = 1
    elif ndim < 4:
        axis = -1
    else:
        return None
    if ndim > 1 and -ndim <= axis < ndim and 0 < tensor.shape[axis] <= MAX_CHANNELS:
        return axis % ndim
    return None


def _saturation_bounds(tensor: Tensor, stats: Record) -> tuple[float, float] | None:
    """Returns the bounds of a ReLU6, a tanh or a sigmoid, if the range of the values suggests one."""
    low, high = float(stats["min"]), float(stats["max"])
    if low >= 0 and high == 6:
        return -math.inf, 6
    if low < -1 or high > 1 or max(-low, high) < 0.99:
        return None
    if low < 0:
        return -1, 1
    is_softmax = math.isclose(stats["mean"] * tensor.shape[-1], 1, rel_tol=0.01)
    return None if is_softmax or stats["zeros"] else (0, 1)


def residual_streams(rows: Sequence[ActivationStats]) -> Iterator[Stream]:
    """Yields the scale of each stack's block outputs, which are named for their blocks, as `layers.3` is."""
    by_name = {row.name: row for row in rows if row.rms is not None or row.nan}
    anatomy = Anatomy([Tensor(name, DTYPES["float32"], (), (), "") for name in by_name])
    seen_stacks: set[str] = set()
    for group in sorted(anatomy.groups, key=lambda group: min(group.members)):
        match = _BLOCK_OUTPUT.fullmatch(group.pattern)
        if not match or match[1] in seen_stacks or len(group.members) < 2:
            continue
        outputs = [by_name[anatomy.tensors[index].name] for index in group.members]
        if len({row.shape for row in outputs}) == 1 or len(outputs[0].shape) > 3:
            seen_stacks.add(match[1])
            yield Stream(
                stack=match[1],
                blocks=[anatomy.numbers[index][0] for index in group.members],
                rms=[row.rms for row in outputs],
                max_abs=[row.max_abs for row in outputs],
            )
