"""Sums |weight × gradient| by tensor, block and head."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.analyzers.commands.saliency.report import BlockImportance, HeadImportance, TensorImportance
from tfdebug.analyzers.compute.read_ahead import Reads, whole_reads
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.columns import to_optional_list
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.heads.layout import Layer
from tfdebug.loaders.tensors.dtypes import to_float64
from tfdebug.loaders.tensors.tensor import Tensor

_CHUNK_VALUES = 2**16


class ImportanceSums(Struct):
    """The sums of weight × gradient over one tensor."""

    absolute: float
    signed: float
    along_axis: NDArray[np.float64] | None
    """The absolute sum at each index of the axis that was asked for."""


class MeasureImportance(Struct, frozen=True):
    """A task that sums the products of one weight with its gradient."""

    weight: Tensor
    gradient: Tensor
    axis: int | None = None
    """For a matrix, the axis along which to keep separate sums, so that they can be divided among heads."""

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes + self.gradient.nbytes

    @property
    def reads(self) -> Reads:
        return whole_reads([self.weight, self.gradient])

    def run(self, workspace: Workspace) -> ImportanceSums:
        along_axis = None if self.axis is None else np.zeros(self.weight.shape[self.axis])
        absolute = signed = 0.0
        for start, products in self._products(workspace):
            with np.errstate(all="ignore"):
                signed += float(products.sum())
                magnitudes = np.abs(products, out=products)
                absolute += float(magnitudes.sum())
                if along_axis is not None:
                    rows = magnitudes.reshape(-1, self.weight.shape[1])
                    if self.axis == 1:
                        along_axis += rows.sum(axis=0)
                    else:
                        first_row = start // rows.shape[1]
                        along_axis[first_row : first_row + len(rows)] = rows.sum(axis=1)
        return ImportanceSums(absolute, signed, along_axis)

    def _products(self, workspace: Workspace) -> Iterator[tuple[int, NDArray[np.float64]]]:
        """Yields weight × gradient in chunks of whole rows, each with the index of its first value.

        The chunks do not depend on the number of threads, and so neither do the sums.
        """
        width = 1 if self.axis is None else self.weight.shape[1]
        step = max(_CHUNK_VALUES // width, 1) * width
        read_size = step * (1 if self.weight.plain_box and self.gradient.plain_box else 16)
        for start in range(0, self.weight.count, read_size):
            stop = min(start + read_size, self.weight.count)
            weights = workspace.reader.read(self.weight, start, stop)
            gradients = workspace.second_reader.read(self.gradient, start, stop)
            for at in range(0, stop - start, step):
                products = to_float64(weights[at : at + step], self.weight.dtype)
                with np.errstate(all="ignore"):
                    products *= to_float64(gradients[at : at + step], self.gradient.dtype)
                yield start + at, products


def _with_shares(values: Sequence[float]) -> list[tuple[float | None, float | None]]:
    """Pairs each value with its share of the total. One value that is not finite makes every share None."""
    column = np.array(values, np.float64)
    with np.errstate(all="ignore"):
        total = column.sum()
        shares = column / (total if np.isfinite(total) else np.nan)
    return list(zip(to_optional_list(column), to_optional_list(shares), strict=True))


def by_tensor(anatomy: Anatomy, sums: Mapping[int, ImportanceSums]) -> list[TensorImportance]:
    """Returns the importance of each tensor. `sums` is keyed by the tensor's index in the anatomy."""
    stats = _with_shares([each.absolute for each in sums.values()])
    signed = to_optional_list(np.array([each.signed for each in sums.values()]))
    return [
        TensorImportance(anatomy.tensors[index].name, anatomy.tensors[index].count, *stats[position], signed[position])
        for position, index in enumerate(sums)
    ]


def by_block(anatomy: Anatomy, sums: Mapping[int, ImportanceSums]) -> list[BlockImportance]:
    """Returns the importance of each block. Shares are of all tensors, including those outside the blocks."""
    totals: dict[tuple[str, int], float] = defaultdict(float)
    outside = 0.0
    for index, each in sums.items():
        stack = anatomy.group_of(index).stack
        block = anatomy.block_of(index) if stack else None
        if stack and block is not None:
            totals[stack, block] += each.absolute
        else:
            outside += each.absolute
    stats = _with_shares([*totals.values(), outside])
    return [BlockImportance(stack, block, *stats[position]) for position, (stack, block) in enumerate(totals)]


def by_head(layers: Sequence[Layer], axis_sums: Mapping[str, NDArray[np.float64]]) -> list[HeadImportance]:
    """Returns the importance of each head, in the layers whose four projections all have gradients."""
    keys, sums = [], []
    for layer in layers:
        if all(tensor.name in axis_sums for tensor in layer.tensors):
            projections = layer.q, layer.k, layer.v, layer.o
            q, k, v, o = (axis_sums[each.tensor.name][each.lines].sum(axis=1) for each in projections)
            sums += (q + o + (k + v)[layer.kv_of] * len(k) / layer.heads).tolist()
            keys += [(layer.name, layer.stack, head) for head in range(layer.heads)]
    return [HeadImportance(*key, *stats) for key, stats in zip(keys, _with_shares(sums), strict=True)]
