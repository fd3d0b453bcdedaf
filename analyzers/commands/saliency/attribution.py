"""Gradient times input, for each token of a batch."""

from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.commands.saliency.report import TokenAttribution
from tfdebug.analyzers.common.dump_steps import StepDump, how_to_record
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.columns import to_optional_list
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.tensor import Tensor

MOST_PLACES = 2**17
"""Each token is a record of the report."""
_BLOCK = 2**18


class Attribute(Struct, frozen=True):
    """The gradient and the embeddings are [sequences ×] places × width, and the ids and the mask lack the width."""

    gradient: Tensor
    embeddings: Tensor
    ids: Tensor | None
    mask: Tensor | None

    @classmethod
    def of(cls, dump: StepDump) -> "Attribute":
        named = {tensor.name: tensor for tensor in dump.tensors}
        gradient, embeddings = named.get("gradient"), named.get("embeddings")
        if not gradient or not embeddings or gradient.shape != embeddings.shape or not gradient.count:
            raise TfdebugError(
                f"{dump.label}: input gradients are two tensors of one shape, `embeddings` and `gradient`, perhaps "
                f"with `input_ids` and `attention_mask`; save those, or use {how_to_record('input-gradients')}"
            )
        if len(gradient.shape) not in (2, 3):
            raise TfdebugError(f"{dump.label}: `gradient` is {list(gradient.shape)}, not sequences × places × width")
        if gradient.shape[-2] > MOST_PLACES:
            raise TfdebugError(f"{dump.label}: {gradient.shape[-2]:,} places, past the limit of {MOST_PLACES:,}")
        ids, mask = named.get("input_ids"), named.get("attention_mask")
        if ids and (ids.shape != gradient.shape[:-1] or ids.dtype.kind != "int"):
            raise TfdebugError(f"{dump.label}: `input_ids` must be integers of shape {list(gradient.shape[:-1])}")
        return cls(gradient, embeddings, ids, mask if mask and mask.shape == gradient.shape[:-1] else None)

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.gradient, self.embeddings, self.ids, self.mask) if each]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def sequences(self) -> int:
        return self.gradient.shape[0] if len(self.gradient.shape) == 3 else 1

    @property
    def sequences_read(self) -> int:
        return min(self.sequences, MOST_PLACES // self.gradient.shape[-2])

    def run(self, workspace: Workspace) -> list[TokenAttribution]:
        reader, (length, width) = workspace.reader, self.gradient.shape[-2:]
        count, step = self.sequences_read * length, max(_BLOCK // width, 1)
        kept = reader.values(self.mask, 0, count) > 0 if self.mask else np.ones(count, np.bool_)
        ids = reader.read(self.ids, 0, count).tolist() if self.ids else [None] * count
        scores, norms = np.zeros(count), np.zeros(count)
        with np.errstate(all="ignore"):
            for at in range(0, count, step):
                span = (at * width, min(at + step, count) * width)
                gradient, inputs = (reader.values(each, *span).reshape(-1, width) for each in self.tensors[:2])
                scores[at : at + step] = (gradient * inputs).sum(axis=1)
                norms[at : at + step] = np.linalg.norm(gradient, axis=1)
            sizes = np.where(kept, abs(scores), 0).reshape(-1, length)
            totals = sizes.sum(axis=1, keepdims=True)
            shares = (sizes / np.where(np.isfinite(totals), totals, np.nan)).ravel()
        stats = to_optional_list(np.array([scores, shares, norms]).T)
        return [
            TokenAttribution(*divmod(at, length), ids[at], None, *stats[at]) for at in np.flatnonzero(kept).tolist()
        ]


def spell(tokens: list[TokenAttribution], spellings: Mapping[int, str]) -> None:
    for each in tokens:
        each.token = None if each.id is None else spellings.get(each.id)
