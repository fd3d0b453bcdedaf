"""Sums |weight × gradient| by tensor, block and head."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.analyzers.commands.saliency.report import BlockImportance, HeadImportance, TensorImportance
from tfdebug.analyzers.compute.read_ahead import Reads, whole
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.columns import to_optional_list
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.heads.layout import Layer
from tfdebug.loaders.tensors.dtypes import to_float64
from tfdebug.loaders.tensors.tensor import Tensor

_BLOCK = 2**16


class Products(Struct):
    absolute: float
    signed: float
    lines: NDArray[np.float64] | None
    """The absolute sum at each index of the axis that was asked for."""


class Multiply(Struct, frozen=True):
    weight: Tensor
    gradient: Tensor
    axis: int | None = None
    """Of a weight that is a matrix."""

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes + self.gradient.nbytes

    @property
    def reads(self) -> Reads:
        return whole([self.weight, self.gradient])

    def run(self, workspace: Workspace) -> Products:
        lines = None if self.axis is None else np.zeros(self.weight.shape[self.axis])
        absolute = signed = 0.0
        for at, products in self._products(workspace):
            with np.errstate(all="ignore"):
                signed += float(products.sum())
                absolute += float(np.abs(products, out=products).sum())
                if lines is not None:
                    grid = products.reshape(-1, self.weight.shape[1])
                    if self.axis:
                        lines += grid.sum(axis=0)
                    else:
                        lines[at // grid.shape[1] :][: len(grid)] = grid.sum(axis=1)
        return Products(absolute, signed, lines)

    def _products(self, workspace: Workspace) -> Iterator[tuple[int, NDArray[np.float64]]]:
        """In whole rows, cut alike whatever the threads, so that the sums do not depend on them."""
        width = 1 if self.axis is None else self.weight.shape[1]
        step = max(_BLOCK // width, 1) * width
        fetched = step * (1 if self.weight.plain_box and self.gradient.plain_box else 16)
        for start in range(0, self.weight.count, fetched):
            stop = min(start + fetched, self.weight.count)
            weights = workspace.reader.read(self.weight, start, stop)
            gradients = workspace.second_reader.read(self.gradient, start, stop)
            for at in range(0, stop - start, step):
                products = to_float64(weights[at : at + step], self.weight.dtype)
                with np.errstate(all="ignore"):
                    products *= to_float64(gradients[at : at + step], self.gradient.dtype)
                yield start + at, products


def _with_shares(values: Sequence[float]) -> list[tuple[float | None, float | None]]:
    """One value that is not finite leaves every share undefined."""
    column = np.array(values, np.float64)
    with np.errstate(all="ignore"):
        shares = column / (total if np.isfinite(total := column.sum()) else np.nan)
    return list(zip(to_optional_list(column), to_optional_list(shares), strict=True))


def by_tensor(anatomy: Anatomy, products: Mapping[int, Products]) -> list[TensorImportance]:
    stats = _with_shares([each.absolute for each in products.values()])
    signed = to_optional_list(np.array([each.signed for each in products.values()]))
    return [
        TensorImportance(anatomy.tensors[index].name, anatomy.tensors[index].count, *stats[place], signed[place])
        for place, index in enumerate(products)
    ]


def by_block(anatomy: Anatomy, products: Mapping[int, Products]) -> list[BlockImportance]:
    sums: dict[tuple[str, int], float] = defaultdict(float)
    outside = 0.0
    for index, each in products.items():
        if (stack := anatomy.group_of(index).stack) and (block := anatomy.block_of(index)) is not None:
            sums[stack, block] += each.absolute
        else:
            outside += each.absolute
    stats = _with_shares([*sums.values(), outside])
    return [BlockImportance(*key, *stats[place]) for place, key in enumerate(sums)]


def by_head(layers: Sequence[Layer], lines: Mapping[str, NDArray[np.float64]]) -> list[HeadImportance]:
    """Of the layers whose four projections all have gradients."""
    keys, sums = [], []
    for layer in layers:
        if all(tensor.name in lines for tensor in layer.tensors):
            q, k, v, o = (lines[p.tensor.name][p.lines].sum(axis=1) for p in (layer.q, layer.k, layer.v, layer.o))
            sums += (q + o + (k + v)[layer.kv_of] * len(k) / layer.heads).tolist()
            keys += [(layer.name, layer.stack, head) for head in range(layer.heads)]
    return [HeadImportance(*key, *stats) for key, stats in zip(keys, _with_shares(sums), strict=True)]
