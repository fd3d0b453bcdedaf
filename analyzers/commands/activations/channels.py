"""Figures for each channel of an activation, from one pass in blocks."""

from collections.abc import Iterator
from math import prod

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.commands.activations.report import ChannelStats
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.loaders.tensors.dtypes import Array
from tfdebug.loaders.tensors.tensor import Tensor

MAX_CHANNELS = 2**20

_BLOCK = 2**16
_DEAD = 1e-6
"""Of the tensor's RMS. A dead GELU or SiLU gives tiny values, where a ReLU gives zeros."""
_NEAR_BOUND, _MOSTLY = 0.01, 0.9
_MASSIVE, _OVER_MEDIAN = 100, 1000
"""As Sun et al. (2024) define massive activations."""
_MAGNITUDE_SHIFT = 16
"""Leaves a float32's exponent and 7 bits, so that the median is within 1%."""


class ChannelScan(Struct, frozen=True):
    """Of a tensor whose values are all finite."""

    tensor: Tensor
    axis: int
    rms: float
    peak: float
    bounds: tuple[float, float] | None
    """Where it saturates."""

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    def run(self, workspace: Workspace) -> ChannelStats:
        count = self.tensor.shape[self.axis]
        low, high = np.full(count, np.inf), np.full(count, -np.inf)
        at_bound, hashes, magnitudes = np.zeros(count, np.int64), np.zeros(count, np.uint64), np.zeros(2**15, np.int64)
        for own, samples, values in self._blocks(workspace):
            low[own] = np.minimum(low[own], values.min(axis=(0, 2)))
            high[own] = np.maximum(high[own], values.max(axis=(0, 2)))
            hashes[own] += _mixed((values + 0.0).view(np.uint64) ^ _mixed(samples + np.uint64(1))).sum(axis=(0, 2))
            if self.bounds:
                near = (values <= self.bounds[0] + _NEAR_BOUND) | (values >= self.bounds[1] - _NEAR_BOUND)
                at_bound[own] += near.sum(axis=(0, 2))
            if self.peak > _MASSIVE:
                bits = np.minimum(np.abs(values), np.finfo(np.float32).max).astype(np.float32).view(np.int32)
                magnitudes += np.bincount(bits.ravel() >> _MAGNITUDE_SHIFT, minlength=len(magnitudes))
        peaks, each, varied = np.maximum(-low, high), self.tensor.count // count, np.sort(hashes[low < high])
        return ChannelStats(
            count=count,
            samples=each,
            dead=int(np.count_nonzero(peaks <= _DEAD * self.rms)),
            saturated=int(np.count_nonzero(at_bound >= _MOSTLY * each)) if self.bounds else None,
            duplicate=int(np.count_nonzero(varied[1:] == varied[:-1])),
            massive=np.flatnonzero(peaks > max(_MASSIVE, _OVER_MEDIAN * _median(magnitudes))).tolist(),
        )

    def _blocks(self, workspace: Workspace) -> Iterator[tuple[slice, Array, Array]]:
        """Values as (before, channel, after), with their channels and the number of each sample."""
        shape = self.tensor.shape
        sizes = before, count, after = prod(shape[: self.axis]), shape[self.axis], prod(shape[self.axis + 1 :])
        steps = max(_BLOCK // (count * after), 1), max(_BLOCK // after, 1), _BLOCK
        for i in range(0, before, steps[0]):
            for c in range(0, count, steps[1]):
                for k in range(0, after, steps[2]):
                    block = [min(step, size - at) for step, size, at in zip(steps, sizes, (i, c, k), strict=True)]
                    start = (i * count + c) * after + k
                    values = workspace.reader.values(self.tensor, start, start + prod(block)).reshape(block)
                    samples = np.arange(i, i + block[0])[:, None, None] * after + np.arange(k, k + block[2])
                    yield slice(c, c + block[1]), samples.astype(np.uint64), values


def _mixed(bits: Array) -> Array:
    """A hash of each word, so that sums over two channels agree only if every sample does."""
    for _ in range(2):
        bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    bits ^= bits >> np.uint64(32)
    return bits


def _median(magnitudes: Array) -> float:
    """Of the non-zero ones, since half of what a ReLU gives is zero."""
    running = np.cumsum(magnitudes[1:])
    middle = 1 + int(np.searchsorted(running, running[-1] / 2))
    return float(np.int32(middle << _MAGNITUDE_SHIFT).view(np.float32))
