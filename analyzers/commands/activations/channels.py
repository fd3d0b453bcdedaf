"""Measures each channel of an activation, in one pass over its values."""

from collections.abc import Iterator
from math import prod

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.commands.activations.report import ChannelStats
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.loaders.tensors.dtypes import Array
from tfdebug.loaders.tensors.tensor import Tensor

MAX_CHANNELS = 2**20

_CHUNK_VALUES = 2**16
_DEAD_RATIO = 1e-6
"""The share of the tensor's RMS up to which a channel counts as dead.

It is not zero, since a dead GELU or SiLU gives tiny values where a ReLU gives zeros.
"""
_SATURATION_MARGIN = 0.01
"""How near to a bound a value must be to count as saturated."""
_MIN_SATURATED_SHARE = 0.9
"""The share of a channel's samples that must be saturated for the channel to count."""
_MASSIVE_MAGNITUDE = 100
_MASSIVE_RATIO = 1000
"""A massive activation exceeds that magnitude, and this many times the median, as Sun et al. (2024) define it."""
_MAGNITUDE_SHIFT = 16
"""Turns a float32 into a histogram bin. It leaves the exponent and 7 bits, so the median is within 1%."""


class MeasureChannels(Struct, frozen=True):
    """A task that finds the dead, saturated, duplicate and massive channels of a tensor of finite values."""

    tensor: Tensor
    axis: int
    rms: float
    peak: float
    bounds: tuple[float, float] | None
    """The lower and upper value at which its activation function saturates, if it does."""

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    def run(self, workspace: Workspace) -> ChannelStats:
        count = self.tensor.shape[self.axis]
        low, high = np.full(count, np.inf), np.full(count, -np.inf)
        at_bound = np.zeros(count, np.int64)
        hashes = np.zeros(count, np.uint64)
        histogram = np.zeros(2**15, np.int64)
        for channels, samples, values in self._chunks(workspace):
            low[channels] = np.minimum(low[channels], values.min(axis=(0, 2)))
            high[channels] = np.maximum(high[channels], values.max(axis=(0, 2)))
            # Adding 0.0 turns -0.0 into 0.0, so that equal values have equal bits.
            hashes[channels] += _hash((values + 0.0).view(np.uint64) ^ _hash(samples + np.uint64(1))).sum(axis=(0, 2))
            if self.bounds:
                lower, upper = self.bounds
                near = (values <= lower + _SATURATION_MARGIN) | (values >= upper - _SATURATION_MARGIN)
                at_bound[channels] += near.sum(axis=(0, 2))
            if self.peak > _MASSIVE_MAGNITUDE:
                bits = np.minimum(np.abs(values), np.finfo(np.float32).max).astype(np.float32).view(np.int32)
                histogram += np.bincount(bits.ravel() >> _MAGNITUDE_SHIFT, minlength=len(histogram))
        peaks = np.maximum(-low, high)
        sample_count = self.tensor.count // count
        varying_hashes = np.sort(hashes[low < high])
        massive_limit = max(_MASSIVE_MAGNITUDE, _MASSIVE_RATIO * _median_magnitude(histogram))
        return ChannelStats(
            count=count,
            samples=sample_count,
            dead=int(np.count_nonzero(peaks <= _DEAD_RATIO * self.rms)),
            saturated=int(np.count_nonzero(at_bound >= _MIN_SATURATED_SHARE * sample_count)) if self.bounds else None,
            duplicate=int(np.count_nonzero(varying_hashes[1:] == varying_hashes[:-1])),
            massive=np.flatnonzero(peaks > massive_limit).tolist(),
        )

    def _chunks(self, workspace: Workspace) -> Iterator[tuple[slice, Array, Array]]:
        """Yields chunks as their channels, the number of each sample, and values shaped (before, channel, after)."""
        shape = self.tensor.shape
        sizes = prod(shape[: self.axis]), shape[self.axis], prod(shape[self.axis + 1 :])
        before, count, after = sizes
        steps = max(_CHUNK_VALUES // (count * after), 1), max(_CHUNK_VALUES // after, 1), _CHUNK_VALUES
        for i in range(0, before, steps[0]):
            for c in range(0, count, steps[1]):
                for k in range(0, after, steps[2]):
                    chunk = [min(step, size - at) for step, size, at in zip(steps, sizes, (i, c, k), strict=True)]
                    start = (i * count + c) * after + k
                    values = workspace.reader.values(self.tensor, start, start + prod(chunk)).reshape(chunk)
                    samples = np.arange(i, i + chunk[0])[:, None, None] * after + np.arange(k, k + chunk[2])
                    yield slice(c, c + chunk[1]), samples.astype(np.uint64), values


def _hash(bits: Array) -> Array:
    """Hashes each 64-bit word, so that the sums over two channels agree only if every sample does."""
    for _ in range(2):
        bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    bits ^= bits >> np.uint64(32)
    return bits


def _median_magnitude(histogram: Array) -> float:
    """Returns the median of the non-zero magnitudes in a histogram. Half of what a ReLU gives is zero."""
    running = np.cumsum(histogram[1:])
    middle = 1 + int(np.searchsorted(running, running[-1] / 2))
    return float(np.int32(middle << _MAGNITUDE_SHIFT).view(np.float32))
