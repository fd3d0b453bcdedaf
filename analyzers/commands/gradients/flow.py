"""How gradients change with depth."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.commands.gradients.series import Column, GradientSeries, Snapshot
from tfdebug.analyzers.model.anatomy import Group
from tfdebug.analyzers.model.roles import LEARNED

MIN_BLOCKS = 4
"""The blocks with a non-zero gradient that are needed to fit a slope."""
_MAX_BLOCKS = 2000


class Profile(Struct):
    """One group's gradient RMS in each block, and the line fitted to its logarithm."""

    group: Group
    blocks: list[int]
    rms: Column
    decades: float | None = None
    """How much larger the line makes the first block's gradient than the last's, in powers of ten."""
    r_squared: float | None = None


class Depths:
    """Arranges a series' gradients by the block that each lies in."""

    def __init__(self, series: GradientSeries) -> None:
        self._series = series
        self._anatomy = series.anatomy
        self._groups = [
            (group, *np.unique([self._anatomy.numbers[index][0] for index in group.members], return_inverse=True))
            for group in self._anatomy.groups
            if group.role in LEARNED and len(group.members) > 1 and self._anatomy.numbers[group.members[0]]
        ]
        """Each learned group, with its block numbers and the place of each member's block among them."""

    @cached_property
    def blocks(self) -> dict[tuple[str, int], list[int]]:
        """The tensors of each block, by stack and number, in depth order."""
        members: dict[tuple[str, int], list[int]] = defaultdict(list)
        for group, _, _ in self._groups:
            for index in group.members:
                members[group.stack or "", self._anatomy.numbers[index][0]].append(index)
        return dict(sorted(members.items())[:_MAX_BLOCKS])

    def block_rms(self, snapshot: Snapshot) -> list[float | None]:
        """Returns the RMS in each of `blocks`; None where no gradient was measured, or one is not finite."""
        return [self._pooled_rms(snapshot, members) for members in self.blocks.values()]

    def _pooled_rms(self, snapshot: Snapshot, members: list[int]) -> float | None:
        known = [index for index in members if not np.isnan(snapshot.norms[index])]
        if not known or any(index in snapshot.non_finite for index in members):
            return None
        return float(np.hypot.reduce(snapshot.norms[known]) / np.sqrt(max(self._series.sizes[known].sum(), 1)))

    def profiles(self, snapshot: Snapshot) -> Iterator[Profile]:
        """Yields the profile over depth of each group that has a measured gradient."""
        for group, blocks, places in self._groups:
            norms, sizes = snapshot.norms[group.members], self._series.sizes[group.members]
            known = ~np.isnan(norms)
            unit = np.fmax.reduce(norms, initial=0) or 1.0  # keeps the squares in range
            squares = np.bincount(places[known], (norms[known] / unit) ** 2, len(blocks))
            with np.errstate(invalid="ignore"):
                rms = np.sqrt(squares / np.bincount(places[known], sizes[known], len(blocks))) * unit
            if known.any():
                yield _with_fitted_line(Profile(group, blocks.tolist(), rms))


def _with_fitted_line(profile: Profile) -> Profile:
    """Fits a line to the log RMS by least squares, if enough blocks have a gradient."""
    flowing = profile.rms > 0
    if np.count_nonzero(flowing) >= MIN_BLOCKS:
        x, y = np.flatnonzero(flowing).astype(np.float64), np.log10(profile.rms[flowing])
        x, y = x - x.mean(), y - y.mean()
        profile.decades = float(-(x @ y) / (x @ x) * (x[-1] - x[0]))
        profile.r_squared = float((x @ y) ** 2 / (x @ x) / (y @ y)) if y.any() else 0.0
    return profile
