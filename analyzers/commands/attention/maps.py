"""Measures each attention head from its attention maps."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from tfdebug.analyzers.commands.attention.report import MapStats, Pattern
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.model.heads.head_config import is_cross_attention
from tfdebug.loaders.tensors.dtypes import Floats
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

Flags = NDArray[np.bool_]

_CHUNK_VALUES = 2**18
_LOCAL_WINDOW = 3
"""How many positions from its query a key may lie, and still count as local."""
_MIN_PATTERN_MASS: dict[Pattern, float] = {"first-token": 0.5, "previous-token": 0.5, "local": 0.7}
"""The attention mass from which a head is said to show each pattern.

The mass must also be twice what uniform attention would give. The first pattern that applies wins.
"""
_MEAN_ROW_SUM = (0.5, 1.5)
"""The range of the mean row sum of attention maps. Dropout scatters the sums, but leaves their mean at 1."""
_ROW_SUM_TOLERANCE = 0.02
"""How far from 1 a row's sum can be in bfloat16."""


class MeasuredMaps(Struct):
    """The statistics of one layer's attention maps."""

    tensor: Tensor
    heads: list[MapStats]
    non_finite: int
    """How many rows hold NaN or Inf."""
    has_dropout: bool


def may_be_maps(tensor: Tensor) -> bool:
    """Returns whether a tensor's shape, dtype and name allow it to hold attention maps."""
    is_shaped = len(tensor.shape) in (3, 4) and tensor.count > 0 and tensor.shape[-1] > 1
    return is_shaped and tensor.dtype.kind == "float" and not tensor.name.endswith("mask")


def without_copies(maps: list[MeasuredMaps]) -> list[MeasuredMaps]:
    """Drops the maps that a module only passes on from a submodule.

    BERT's `attention`, for one, returns the maps of `attention.self`.
    """

    def stats(each: MeasuredMaps) -> object:
        return each.non_finite, tuple(structs.astuple(head)[1:] for head in each.heads)

    returned_by_parent = {(_module_of(each).rpartition(".")[0], stats(each)) for each in maps}
    return [each for each in maps if (_module_of(each), stats(each)) not in returned_by_parent]


def _module_of(maps: MeasuredMaps) -> str:
    """Returns the name of the module that gave these maps, without the number of the call."""
    return maps.tensor.name.partition("#")[0]


class _SequenceMask(Struct):
    """Which queries and keys of one sequence are not padding, and whether its attention is causal."""

    queries: Flags
    keys: Flags
    is_causal: bool


class MeasureMaps(Struct, frozen=True):
    """A task that measures one tensor of attention maps, and gives None if its values are not such maps.

    The shape is sequences × heads × queries × keys, or the same without heads.
    """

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
        reader = workspace.reader
        sums = np.zeros((self._heads, 8))  # a column for each statistic of `_row_stats`
        rows = np.zeros(self._heads, np.int64)
        non_finite_rows = kept_rows = unnormalised_rows = 0
        mass = 0.0
        for sequence in range(self.tensor.shape[0]):
            mask = self._find_mask(reader, sequence)
            if mask is None:
                return None
            for head, positions, values in self._chunks(reader, sequence):
                with np.errstate(all="ignore"):
                    totals = values.sum(axis=1)
                non_finite_rows += int(np.count_nonzero(mask.queries[positions] & ~np.isfinite(totals)))
                kept = mask.queries[positions] & np.isfinite(totals) & (totals > 0)
                kept_rows += int(kept.sum())
                mass += totals[kept].sum()
                unnormalised_rows += int(np.count_nonzero(abs(totals[kept] - 1) > _ROW_SUM_TOLERANCE))
                stats = _row_stats(values[kept] / totals[kept, None], positions[kept], mask)
                sums[head] += stats.sum(axis=1)
                rows[head] += stats.shape[1]
        low, high = _MEAN_ROW_SUM
        are_maps = low < mass / kept_rows < high if kept_rows else non_finite_rows > 0
        if not are_maps:
            return None
        heads = [self._head_stats(head, int(rows[head]), sums[head]) for head in range(self._heads)]
        return MeasuredMaps(self.tensor, heads, non_finite=non_finite_rows, has_dropout=unnormalised_rows > 0)

    def _chunks(self, reader: Reader, sequence: int) -> Iterator[tuple[int, NDArray[np.intp], Floats]]:
        """Yields a sequence's maps in chunks: a head, the positions of some of its queries, and their rows."""
        queries, keys = self.tensor.shape[-2:]
        step = max(_CHUNK_VALUES // keys, 1)
        for head in range(self._heads):
            first = (sequence * self._heads + head) * queries
            for start in range(0, queries, step):
                end = min(start + step, queries)
                values = reader.values(self.tensor, (first + start) * keys, (first + end) * keys)
                yield head, np.arange(start, end), values.reshape(-1, keys)

    def _find_mask(self, reader: Reader, sequence: int) -> _SequenceMask | None:
        """Finds a sequence's padding and causality. Returns None if a value is negative, which no map's is.

        The given mask is used only if the maps obey it, since an encoder's mask says nothing of its decoder.
        """
        queries, keys = self.tensor.shape[-2:]
        mask = np.ones(keys, np.bool_)
        has_mask = self.mask is not None and self.mask.shape == (self.tensor.shape[0], keys)
        if has_mask:
            assert self.mask
            mask = reader.values(self.mask, sequence * keys, (sequence + 1) * keys) > 0
        first = int(mask.argmax()) if self._is_self_attention else 0  # the rows of left padding hold anything
        reached = np.zeros(keys, np.bool_)
        looks_ahead = False
        for _, positions, values in self._chunks(reader, sequence):
            if (values < 0).any():
                return None
            weighted = (values > 0) & (positions >= first)[:, None]
            reached |= weighted.any(axis=0)
            looks_ahead = looks_ahead or bool(np.triu(weighted, positions[0] + 1).any())
        is_causal = self._is_self_attention and not looks_ahead
        if not has_mask or (mask.any() and (reached & ~mask).any()):
            # Padding lies at the ends. A lone key that is reached is a collapse, and no sign of padding.
            mask = np.maximum.accumulate(reached) & np.maximum.accumulate(reached[::-1])[::-1]
            if np.count_nonzero(mask) < 2:
                mask[:] = True
        query_mask = mask if self._is_self_attention else np.ones(queries, np.bool_)
        return _SequenceMask(queries=query_mask, keys=mask, is_causal=is_causal)

    def _head_stats(self, head: int, rows: int, sums: Floats) -> MapStats:
        """Turns a head's sums over its rows into means, and names its pattern."""
        means: list[float | None] = (sums / rows).tolist() if rows else [None] * len(sums)
        entropy, relative_entropy, first_token, previous_token, local, *uniform_masses = means
        if not self._is_self_attention:
            previous_token = local = None
        return MapStats(
            layer=self.tensor.name,
            head=head if len(self.tensor.shape) == 4 else None,
            rows=rows,
            entropy=entropy,
            relative_entropy=relative_entropy,
            first_token=first_token,
            previous_token=previous_token,
            local=local,
            pattern=_find_pattern([first_token, previous_token, local], uniform_masses),
        )


def _find_pattern(masses: list[float | None], uniform_masses: list[float | None]) -> Pattern | None:
    """Returns the first pattern that a head shows. Both lists are in the order of `_MIN_PATTERN_MASS`."""
    for (pattern, min_mass), mass, uniform in zip(_MIN_PATTERN_MASS.items(), masses, uniform_masses, strict=True):
        if (mass or 0) >= max(min_mass, 2 * (uniform or 0)):
            return pattern
    return None


def _row_stats(shares: Floats, positions: NDArray[np.intp], mask: _SequenceMask) -> Floats:
    """Returns eight statistics, with one column for each row that can see two keys or more.

    They are the entropy, the relative entropy, the mass on each of the three patterns, and the three masses that
    uniform attention would give.
    """
    behind = positions[:, None] - np.arange(len(mask.keys))
    visible = mask.keys & ((behind >= 0) | (not mask.is_causal))
    chosen = visible.sum(axis=1) > 1
    shares, behind, visible = shares[chosen], behind[chosen], visible[chosen]
    choices = visible.sum(axis=1)
    entropy = -(shares * np.log(np.where(shares > 0, shares, 1))).sum(axis=1) + 0.0
    targets = [np.arange(len(mask.keys)) == mask.keys.argmax(), behind == 1, abs(behind) <= _LOCAL_WINDOW]
    masses = [(shares * target).sum(axis=1) for target in targets]
    uniform_masses = [(visible & target).sum(axis=1) / choices for target in targets]
    return np.array([entropy, entropy / np.log(choices), *masses, *uniform_masses])
