"""Attributes the loss to each token of a batch, by gradient times input."""

from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.commands.saliency.report import TokenAttribution
from tfdebug.analyzers.common.dump_steps import StepDump, how_to_record
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.columns import to_optional_list
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.tensor import Tensor

MAX_TOKENS = 2**17
"""The most tokens that are measured, since each is a record of the report."""
_CHUNK_VALUES = 2**18


class MeasureAttribution(Struct, frozen=True):
    """A task that measures the attribution to each token that is not masked.

    The gradient and the embeddings are [sequences ×] positions × width. The ids and the mask lack the width.
    """

    gradient: Tensor
    embeddings: Tensor
    ids: Tensor | None
    mask: Tensor | None

    @classmethod
    def from_dump(cls, dump: StepDump) -> "MeasureAttribution":
        """Returns the task for a dump of input gradients, and raises if its tensors do not fit together."""
        named = {tensor.name: tensor for tensor in dump.tensors}
        gradient, embeddings = named.get("gradient"), named.get("embeddings")
        if not gradient or not embeddings or gradient.shape != embeddings.shape or not gradient.count:
            raise TfdebugError(
                f"{dump.label}: input gradients are two tensors of one shape, `embeddings` and `gradient`, perhaps "
                f"with `input_ids` and `attention_mask`; save those, or use {how_to_record('input-gradients')}"
            )
        if len(gradient.shape) not in (2, 3):
            raise TfdebugError(f"{dump.label}: `gradient` is {list(gradient.shape)}, not sequences × positions × width")
        if gradient.shape[-2] > MAX_TOKENS:
            raise TfdebugError(f"{dump.label}: {gradient.shape[-2]:,} positions, past the limit of {MAX_TOKENS:,}")
        ids, mask = named.get("input_ids"), named.get("attention_mask")
        if ids and (ids.shape != gradient.shape[:-1] or ids.dtype.kind != "int"):
            raise TfdebugError(f"{dump.label}: `input_ids` must be integers of shape {list(gradient.shape[:-1])}")
        if mask and mask.shape != gradient.shape[:-1]:
            mask = None
        return cls(gradient, embeddings, ids, mask)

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
        """How many whole sequences fit within `MAX_TOKENS`."""
        return min(self.sequences, MAX_TOKENS // self.gradient.shape[-2])

    def run(self, workspace: Workspace) -> list[TokenAttribution]:
        reader = workspace.reader
        length, width = self.gradient.shape[-2:]
        count = self.sequences_read * length
        step = max(_CHUNK_VALUES // width, 1)
        kept = reader.values(self.mask, 0, count) > 0 if self.mask else np.ones(count, np.bool_)
        ids = reader.read(self.ids, 0, count).tolist() if self.ids else [None] * count
        scores, norms = np.zeros(count), np.zeros(count)
        with np.errstate(all="ignore"):
            for at in range(0, count, step):
                span = (at * width, min(at + step, count) * width)
                gradient = reader.values(self.gradient, *span).reshape(-1, width)
                embeddings = reader.values(self.embeddings, *span).reshape(-1, width)
                scores[at : at + step] = (gradient * embeddings).sum(axis=1)
                norms[at : at + step] = np.linalg.norm(gradient, axis=1)
            magnitudes = np.where(kept, abs(scores), 0).reshape(-1, length)
            totals = magnitudes.sum(axis=1, keepdims=True)
            shares = (magnitudes / np.where(np.isfinite(totals), totals, np.nan)).ravel()
        stats = to_optional_list(np.array([scores, shares, norms]).T)
        return [
            TokenAttribution(*divmod(at, length), ids[at], None, *stats[at]) for at in np.flatnonzero(kept).tolist()
        ]


def add_token_strings(tokens: list[TokenAttribution], token_strings: Mapping[int, str]) -> None:
    for each in tokens:
        each.token = None if each.id is None else token_strings.get(each.id)
