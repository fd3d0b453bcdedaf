"""How gradients change with depth."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.commands.gradients.series import Column, GradientSeries, Snapshot
from tfdebug.analyzers.model.anatomy import Group
from tfdebug.analyzers.model.roles import LEARNED

FEWEST_BLOCKS = 4
_MOST_BLOCKS = 2000


class Profile(Struct):
    """One role's RMS in each block, and the line through its logarithm."""

    group: Group
    blocks: list[int]
    rms: Column
    decades: float | None = None
    r_squared: float | None = None


class Depths:
    """Which block each tensor lies in."""

    def __init__(self, series: GradientSeries) -> None:
        self._series, self._anatomy = series, series.anatomy
        self._groups = [
            (group, *np.unique([self._anatomy.numbers[index][0] for index in group.members], return_inverse=True))
            for group in self._anatomy.groups
            if group.role in LEARNED and len(group.members) > 1 and self._anatomy.numbers[group.members[0]]
        ]

    @cached_property
    def blocks(self) -> dict[tuple[str, int], list[int]]:
        """The tensors of each block, by stack and number, in depth order."""
        members: dict[tuple[str, int], list[int]] = defaultdict(list)
        for group, _, _ in self._groups:
            for index in group.members:
                members[group.stack or "", self._anatomy.numbers[index][0]].append(index)
        return dict(sorted(members.items())[:_MOST_BLOCKS])

    def block_rms(self, snapshot: Snapshot) -> list[float | None]:
        return [self._pooled(snapshot, members) for members in self.blocks.values()]

    def _pooled(self, snapshot: Snapshot, members: list[int]) -> float | None:
        known = [index for index in members if not np.isnan(snapshot.norms[index])]
        if not known or any(index in snapshot.non_finite for index in members):
            return None
        return float(np.hypot.reduce(snapshot.norms[known]) / np.sqrt(max(self._series.sizes[known].sum(), 1)))

    def profiles(self, snapshot: Snapshot) -> Iterator[Profile]:
        for group, blocks, places in self._groups:
            norms, sizes = snapshot.norms[group.members], self._series.sizes[group.members]
            known, unit = ~np.isnan(norms), np.fmax.reduce(norms, initial=0) or 1.0
            squares = np.bincount(places[known], (norms[known] / unit) ** 2, len(blocks))
            with np.errstate(invalid="ignore"):
                rms = np.sqrt(squares / np.bincount(places[known], sizes[known], len(blocks))) * unit
            if known.any():
                yield _fitted(Profile(group, blocks.tolist(), rms))


def _fitted(profile: Profile) -> Profile:
    flowing = profile.rms > 0
    if np.count_nonzero(flowing) >= FEWEST_BLOCKS:
        x, y = np.flatnonzero(flowing).astype(np.float64), np.log10(profile.rms[flowing])
        x, y = x - x.mean(), y - y.mean()
        profile.decades = float(-(x @ y) / (x @ x) * (x[-1] - x[0]))
        profile.r_squared = float((x @ y) ** 2 / (x @ x) / (y @ y)) if y.any() else 0.0
    return profile
