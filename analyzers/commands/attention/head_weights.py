"""Each head's figures from its weights. All follow from small Gram matrices, so no width × width product is formed."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.analyzers.commands.attention.report import HeadStats
from tfdebug.analyzers.compute.read_ahead import Reads, whole
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.columns import to_optional_list
from tfdebug.analyzers.model.heads.layout import Layer, Projection
from tfdebug.loaders.tensors.reader import Reader

Floats = NDArray[np.float64]


class _Grams:
    def __init__(self, projection: Projection, reader: Reader, gain: Floats | None = None) -> None:
        count = len(projection.starts)
        self.within = np.zeros((count, projection.size, projection.size))
        """Of each head's rows, after the gain."""
        self.between = np.zeros((count, count))
        """Of the heads, each as one vector."""
        for at, chunk in projection.chunks(reader):
            flat = chunk.reshape(count, -1)
            self.between += flat @ flat.T
            if gain is not None:
                chunk *= gain[at : at + chunk.shape[2]]
            self.within += chunk @ chunk.transpose(0, 2, 1)
        self.norms = np.sqrt(self.between.diagonal())

    def cosines(self, heads: NDArray[np.intp]) -> Floats:
        cosines: Floats = (self.between / np.outer(self.norms, self.norms))[np.ix_(heads, heads)]
        return cosines


class MeasureHeads(Struct, frozen=True):
    layer: Layer

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.layer.tensors)

    @property
    def reads(self) -> Reads:
        return whole(self.layer.tensors)

    def run(self, workspace: Workspace) -> list[HeadStats]:
        layer, reader = self.layer, workspace.reader
        own, shared = np.arange(layer.heads), layer.kv_of
        gain = reader.values(layer.gain, 0, layer.gain.count) if layer.gain else None
        with np.errstate(all="ignore"):
            q, k = _Grams(layer.q, reader, gain), _Grams(layer.k, reader, gain)
            v, o = _Grams(layer.v, reader), _Grams(layer.o, reader)
            written = np.sqrt(np.maximum(np.einsum("hij,hij->h", o.within, v.within[shared]), 0))
            scales = _largest_singular_values(q.within, k.within[shared]) / np.sqrt(layer.q.size)
            alike = np.minimum.reduce([q.cosines(own), k.cosines(shared), v.cosines(shared)]).clip(-1, 1)
        alike[np.isnan(alike) | np.eye(layer.heads, dtype=np.bool_)] = -np.inf
        scales[:] = np.nan if layer.normalises_qk else scales
        stats = to_optional_list(np.array([q.norms, k.norms[shared], v.norms[shared], o.norms, written, scales]).T)
        nearest = zip(alike.argmax(axis=1).tolist(), to_optional_list(alike.max(axis=1)), strict=True)
        return [
            HeadStats(layer.name, head, int(shared[head]), *stats[head], None if cosine is None else other, cosine)  # type: ignore[call-arg]
            for head, (other, cosine) in enumerate(nearest)
        ]


def _largest_singular_values(left: Floats, right: Floats) -> Floats:
    """Of each AᵀB, from AAᵀ and BBᵀ: its square is the largest eigenvalue of RᵀBBᵀR, where RRᵀ is AAᵀ."""
    result = np.full(len(left), np.nan)
    finite = np.isfinite(left).all(axis=(1, 2)) & np.isfinite(right).all(axis=(1, 2))
    left, right = left[finite], right[finite]
    units = [np.maximum(each.max(axis=(1, 2), keepdims=True), np.finfo(np.float64).tiny) for each in (left, right)]
    values, vectors = np.linalg.eigh(left / units[0])
    root = vectors * np.sqrt(np.maximum(values, 0))[:, None, :]
    largest = np.linalg.eigvalsh(root.transpose(0, 2, 1) @ (right / units[1]) @ root)[:, -1]
    result[finite] = np.sqrt(np.maximum(largest, 0)) * np.sqrt(units[0]).ravel() * np.sqrt(units[1]).ravel()
    return result
