"""Measures each attention head from its weights.

Every statistic follows from small Gram matrices, so no width × width product is formed.

Gated queries (Qwen3-Next) are measured without their gate. In latent attention (DeepSeek V2), a head is its own rows
of the projections up from the latent vectors, which are taken as normalised, and its logit scale includes the shared
rotary key. Gates and the projections down are only checked for NaN and Inf. A layer that reuses K or V (Gemma 3n) is
measured with the ones that it uses.
"""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.analyzers.commands.attention.report import HeadStats
from tfdebug.analyzers.compute.read_ahead import Reads, whole_reads
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.columns import to_optional_list
from tfdebug.analyzers.model.heads.layout import Layer, Projection
from tfdebug.loaders.tensors.dtypes import Floats
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor


class _GramMatrices:
    """The Gram matrices of the heads of one projection: Q, K, V or O."""

    def __init__(self, projection: Projection, reader: Reader, norm: Tensor | None = None) -> None:
        gain = reader.values(norm, 0, norm.count) if norm else None
        count = len(projection.starts)
        self.within = np.zeros((count, projection.size, projection.size))
        """For each head, the Gram matrix of its rows, after the gain is applied."""
        self.between = np.zeros((count, count))
        """The Gram matrix of the heads, each flattened to one vector."""
        for start, chunk in projection.chunks(reader):
            flat = chunk.reshape(count, -1)
            self.between += flat @ flat.T
            if gain is not None:
                chunk *= gain[start : start + chunk.shape[2]]
            self.within += chunk @ chunk.transpose(0, 2, 1)
        self.norms = np.sqrt(self.between.diagonal())

    def extend(self, shared: Floats) -> None:
        """Adds to each head's `within` the Gram matrix of further rows, which take other inputs than its own."""
        self.within = np.pad(self.within, ((0, 0), (0, len(shared)), (0, len(shared))))
        self.within[:, -len(shared) :, -len(shared) :] = shared

    def cosines(self, heads: NDArray[np.intp]) -> Floats:
        """Returns the cosine similarity of every pair of these heads."""
        cosines: Floats = (self.between / np.outer(self.norms, self.norms))[np.ix_(heads, heads)]
        return cosines


class MeasureHeads(Struct, frozen=True):
    """A task that measures every head of one attention layer."""

    layer: Layer

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.layer.tensors)

    @property
    def reads(self) -> Reads:
        return whole_reads(self.layer.tensors)

    def run(self, workspace: Workspace) -> list[HeadStats]:
        layer = self.layer
        reader = workspace.reader
        q_heads = np.arange(layer.heads)
        kv_heads = layer.kv_of
        latent = layer.latent
        with np.errstate(all="ignore"):
            q = _GramMatrices(layer.q, reader, layer.gain)
            k = _GramMatrices(layer.k, reader, latent.key_gain if latent else layer.gain)
            if latent:
                k.extend(_GramMatrices(latent.rotary_key, reader, latent.rotary_gain).within[0])
            v = _GramMatrices(layer.v, reader)
            o = _GramMatrices(layer.o, reader)
            ov_norms = np.sqrt(np.maximum(np.einsum("hij,hij->h", o.within, v.within[kv_heads]), 0))
            logit_scales = _largest_singular_values(q.within, k.within[kv_heads]) / np.sqrt(layer.q.size)
            similarity = np.minimum.reduce([q.cosines(q_heads), k.cosines(kv_heads), v.cosines(kv_heads)]).clip(-1, 1)
        similarity[np.isnan(similarity) | np.eye(layer.heads, dtype=np.bool_)] = -np.inf
        if layer.normalises_qk:
            logit_scales[:] = np.nan
        columns = np.array([q.norms, k.norms[kv_heads], v.norms[kv_heads], o.norms, ov_norms, logit_scales])
        nearest_heads = similarity.argmax(axis=1).tolist()
        cosines = to_optional_list(similarity.max(axis=1))
        return [
            HeadStats(
                layer=layer.name,
                head=head,
                kv_head=int(kv_heads[head]),
                q_norm=q_norm,
                k_norm=k_norm,
                v_norm=v_norm,
                o_norm=o_norm,
                ov_norm=ov_norm,
                logit_scale=logit_scale,
                nearest_head=None if cosines[head] is None else nearest_heads[head],
                similarity=cosines[head],
            )
            for head, (q_norm, k_norm, v_norm, o_norm, ov_norm, logit_scale) in enumerate(to_optional_list(columns.T))
        ]


class IsFinite(Struct, frozen=True):
    """A task that tells whether a matrix is free of NaN and Inf. It is for those with rows of no head."""

    tensor: Tensor

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    @property
    def reads(self) -> Reads:
        return whole_reads([self.tensor])

    def run(self, workspace: Workspace) -> bool:
        return all(np.isfinite(values).all() for _, values in workspace.reader.value_blocks(self.tensor))


def _largest_singular_values(left: Floats, right: Floats) -> Floats:
    """Returns the largest singular value of each AᵀB, given AAᵀ and BBᵀ.

    Its square is the largest eigenvalue of RᵀBBᵀR, where RRᵀ is AAᵀ.
    """
    result = np.full(len(left), np.nan)
    finite = np.isfinite(left).all(axis=(1, 2)) & np.isfinite(right).all(axis=(1, 2))
    left, right = left[finite], right[finite]
    units = [np.maximum(each.max(axis=(1, 2), keepdims=True), np.finfo(np.float64).tiny) for each in (left, right)]
    values, vectors = np.linalg.eigh(left / units[0])
    root = vectors * np.sqrt(np.maximum(values, 0))[:, None, :]
    largest = np.linalg.eigvalsh(root.transpose(0, 2, 1) @ (right / units[1]) @ root)[:, -1]
    result[finite] = np.sqrt(np.maximum(largest, 0)) * np.sqrt(units[0]).ravel() * np.sqrt(units[1]).ravel()
    return result
