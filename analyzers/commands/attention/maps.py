"""Each head's figures from its attention maps."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from tfdebug.analyzers.commands.attention.report import MapStats, Pattern
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.model.heads.declared import is_cross_attention
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

Flags = NDArray[np.bool_]
Floats = NDArray[np.float64]

_BLOCK = 2**18
_NEAR = 3
_PATTERNS: dict[Pattern, float] = {"first-token": 0.5, "previous-token": 0.5, "local": 0.7}
"""The mass that names a head, if it is also twice what even attention would give. The first that applies wins."""
_MEAN_ROW_SUM = (0.5, 1.5)
"""Dropout scatters the sums of a map's rows, but leaves their mean at 1."""
_ROUNDING = 0.02
"""How far from 1 a row's sum can be in bfloat16."""


class MeasuredMaps(Struct):
    tensor: Tensor
    heads: list[MapStats]
    non_finite: int
    """How many rows hold NaN or Inf."""
    has_dropout: bool


def may_be_maps(tensor: Tensor) -> bool:
    is_shaped = len(tensor.shape) in (3, 4) and tensor.count > 0 and tensor.shape[-1] > 1
    return is_shaped and tensor.dtype.kind == "float" and not tensor.name.endswith("mask")


def without_copies(maps: list[MeasuredMaps]) -> list[MeasuredMaps]:
    """A module may hand on the maps of one within it, as BERT's `attention` does those of `attention.self`."""

    def stats(each: MeasuredMaps) -> object:
        return each.non_finite, tuple(structs.astuple(head)[1:] for head in each.heads)

    handed_on = {(_module_of(each).rpartition(".")[0], stats(each)) for each in maps}
    return [each for each in maps if (_module_of(each), stats(each)) not in handed_on]


def _module_of(maps: MeasuredMaps) -> str:
    """Without the number of the call."""
    return maps.tensor.name.partition("#")[0]


class _View(Struct):
    """Which places of one sequence count."""

    queries: Flags
    keys: Flags
    is_causal: bool


class MeasureMaps(Struct, frozen=True):
    """Of sequences × heads × queries × keys, or the same without heads. The result is None if they are no maps."""

    tensor: Tensor
    mask: Tensor | None

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    @property
    def _heads(self) -> int:
        return self.tensor.shape[1] if len(self.tensor.shape) == 4 else 1

    @property
    def _is_self_attention(self) -> bool:
        return self.tensor.shape[-2] == self.tensor.shape[-1] and not is_cross_attention(self.tensor.name)

    def run(self, workspace: Workspace) -> MeasuredMaps | None:
        reader, sums, rows = workspace.reader, np.zeros((self._heads, 8)), np.zeros(self._heads, np.int64)
        non_finite = live = uneven = 0
        mass = 0.0
        for sequence in range(self.tensor.shape[0]):
            if (view := self._view(reader, sequence)) is None:
                return None
            for head, places, values in self._blocks(reader, sequence):
                with np.errstate(all="ignore"):
                    totals = values.sum(axis=1)
                non_finite += int(np.count_nonzero(view.queries[places] & ~np.isfinite(totals)))
                kept = view.queries[places] & np.isfinite(totals) & (totals > 0)
                live, mass = live + int(kept.sum()), mass + totals[kept].sum()
                uneven += int(np.count_nonzero(abs(totals[kept] - 1) > _ROUNDING))
                stats = _row_stats(values[kept] / totals[kept, None], places[kept], view)
                sums[head] += stats.sum(axis=1)
                rows[head] += stats.shape[1]
        if not (_MEAN_ROW_SUM[0] < mass / live < _MEAN_ROW_SUM[1] if live else non_finite):
            return None
        heads = [self._record(head, int(rows[head]), sums[head]) for head in range(self._heads)]
        return MeasuredMaps(self.tensor, heads, non_finite, uneven > 0)

    def _blocks(self, reader: Reader, sequence: int) -> Iterator[tuple[int, NDArray[np.intp], Floats]]:
        """A head, some of its queries, and their rows."""
        queries, keys = self.tensor.shape[-2:]
        step = max(_BLOCK // keys, 1)
        for head in range(self._heads):
            first = (sequence * self._heads + head) * queries
            for at in range(0, queries, step):
                end = min(at + step, queries)
                values = reader.values(self.tensor, (first + at) * keys, (first + end) * keys)
                yield head, np.arange(at, end), values.reshape(-1, keys)

    def _view(self, reader: Reader, sequence: int) -> _View | None:
        """A mask is believed only if the maps obey it, since an encoder's mask says nothing of its decoder."""
        queries, keys = self.tensor.shape[-2:]
        mask = np.ones(keys, np.bool_)
        if has_mask := (self.mask is not None and self.mask.shape == (self.tensor.shape[0], keys)):
            assert self.mask
            mask = reader.values(self.mask, sequence * keys, (sequence + 1) * keys) > 0
        first = int(mask.argmax()) if self._is_self_attention else 0  # the rows of left padding hold anything
        reached, looks_ahead = np.zeros(keys, np.bool_), False
        for _, places, values in self._blocks(reader, sequence):
            if (values < 0).any():
                return None
            weighted = (values > 0) & (places >= first)[:, None]
            reached |= weighted.any(axis=0)
            looks_ahead = looks_ahead or bool(np.triu(weighted, places[0] + 1).any())
        is_causal = self._is_self_attention and not looks_ahead
        if not has_mask or (mask.any() and (reached & ~mask).any()):
            # Padding lies at the ends. A lone key that is reached is a collapse, and no sign of padding.
            mask = np.maximum.accumulate(reached) & np.maximum.accumulate(reached[::-1])[::-1]
            mask |= np.count_nonzero(mask) < 2
        return _View(mask if self._is_self_attention else np.ones(queries, np.bool_), mask, is_causal)

    def _record(self, head: int, rows: int, sums: Floats) -> MapStats:
        name, number = self.tensor.name, head if len(self.tensor.shape) == 4 else None
        if not rows:
            return MapStats(name, number, 0, None, None, None, None, None, None)
        entropy, relative, first, previous, local, *even = (sums / rows).tolist()
        if not self._is_self_attention:
            previous = local = None
        masses = zip(_PATTERNS.items(), (first, previous, local), even, strict=True)
        pattern = next((kind for (kind, least), mass, usual in masses if (mass or 0) >= max(least, 2 * usual)), None)
        return MapStats(name, number, rows, entropy, relative, first, previous, local, pattern)


def _row_stats(shares: Floats, places: NDArray[np.intp], view: _View) -> Floats:
    """A column a row: its entropy, relative entropy, three masses, and what even attention would give for those."""
    behind = places[:, None] - np.arange(len(view.keys))
    visible = view.keys & ((behind >= 0) | (not view.is_causal))
    chosen = visible.sum(axis=1) > 1
    shares, behind, visible = shares[chosen], behind[chosen], visible[chosen]
    choices = visible.sum(axis=1)
    entropy = -(shares * np.log(np.where(shares > 0, shares, 1))).sum(axis=1) + 0.0
    targets = [np.arange(len(view.keys)) == view.keys.argmax(), behind == 1, abs(behind) <= _NEAR]
    masses = [(shares * target).sum(axis=1) for target in targets]
    even = [(visible & target).sum(axis=1) / choices for target in targets]
    return np.array([entropy, entropy / np.log(choices), *masses, *even])
