"""Where each head's rows lie in an attention layer's matrices."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from tfdebug.analyzers.core.options import FusedOrder
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

_CHUNK = 2**21


class Projection(Struct, frozen=True):
    """The heads of Q, K, V or O within a matrix."""

    tensor: Tensor
    """The matrix, seen as two-dimensional."""
    axis: int
    """The axis along which the heads lie."""
    starts: tuple[int, ...]
    """Each head's first index along that axis."""
    size: int

    @property
    def width(self) -> int:
        return self.tensor.shape[1 - self.axis]

    @property
    def lines(self) -> NDArray[np.intp]:
        """For each head, its indices along the axis."""
        return np.add.outer(np.array(self.starts, np.intp), np.arange(self.size))

    def chunks(self, reader: Reader) -> Iterator[tuple[int, NDArray[np.float64]]]:
        """Reads the heads in arrays of heads × size × a slice of the width, each with where its slice starts."""
        low = min(self.starts)
        span = max(self.starts) + self.size - low
        step = max(_CHUNK // span, 1)
        for at in range(0, self.width, step):
            shape = (span, min(step, self.width - at))
            origin = (low, at)
            if self.axis:
                shape, origin = shape[::-1], origin[::-1]
            part = views.window(self.tensor, shape, origin)
            values = reader.values(part, 0, part.count).reshape(part.shape)
            yield at, (values.T if self.axis else values)[self.lines - low]


class Latent(Struct, frozen=True):
    """What latent attention adds to a layer. Its K and V take a short, normalised vector in place of the input."""

    rotary_key: Projection
    """The rest of the key, which takes the layer's input, and is the same for all heads."""
    key_gain: Tensor | None
    """The gain of the short vector's norm."""
    rotary_gain: Tensor | None
    """The gain of the norm before the layer."""


class Layer(Struct, frozen=True):
    """An attention layer, with its four projections split into heads."""

    name: str
    stack: str
    """Its name with a star for its block."""
    q: Projection
    k: Projection
    v: Projection
    o: Projection
    layout: Literal["separate", "contiguous", "interleaved"] | None
    """How Q, K and V are stored; None while the order within a fused matrix is unknown."""
    gain: Tensor | None
    """The gain of the norm that feeds Q, where that is plain from its name."""
    normalises_qk: bool
    stated_order: FusedOrder | None = None
    """The order of a fused matrix in the architecture that the config names."""
    latent: Latent | None = None
    unsplit: tuple[Tensor, ...] = ()
    """The matrices that also have rows of no head: a query's gates, and the projections down to a latent vector."""
    shares_rows: bool = False
    """Whether its K and V are an earlier layer's, or its V is its K."""

    @property
    def heads(self) -> int:
        return len(self.q.starts)

    @property
    def kv_of(self) -> NDArray[np.intp]:
        """For each head, the key and value head that it uses."""
        return np.arange(self.heads) // (self.heads // len(self.k.starts))

    @property
    def tensors(self) -> list[Tensor]:
        return list({each.tensor.name: each.tensor for each in (self.q, self.k, self.v, self.o)}.values())

    @property
    def all_tensors(self) -> list[Tensor]:
        return list({each.name: each for each in (*self.tensors, *self.unsplit)}.values())

    def in_order(self, order: FusedOrder) -> "Layer":
        """Returns the same fused layer, split in the given order."""
        q, k, v = split_fused(self.q.tensor, self.q.axis, self.heads, len(self.k.starts), self.q.size, order)
        return structs.replace(self, q=q, k=k, v=v, layout=order)


class UnknownLayer(Struct, frozen=True):
    """An attention layer that could not be split into heads, and why."""

    name: str
    tensors: list[Tensor]
    reason: str


def split_fused(
    tensor: Tensor, axis: int, heads: int, kv_heads: int, size: int, order: FusedOrder
) -> tuple[Projection, Projection, Projection]:
    """Returns the Q, K and V within a fused matrix."""
    places = np.arange(heads + 2 * kv_heads) * size
    if order == "contiguous":
        starts = np.split(places, [heads, heads + kv_heads])
    else:
        groups = places.reshape(kv_heads, -1)
        starts = [groups[:, :-2].ravel(), groups[:, -2], groups[:, -1]]
    q, k, v = (Projection(tensor, axis, tuple(each.tolist()), size) for each in starts)
    return q, k, v
