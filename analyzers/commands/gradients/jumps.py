"""Finds the dumps whose gradients are far larger than those before them."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from tfdebug.analyzers.commands.gradients.series import Column, GradientSeries
from tfdebug.analyzers.core.rule import Hit
from tfdebug.analyzers.core.statistics import median_high
from tfdebug.analyzers.core.wording import number
from tfdebug.analyzers.model.roles import Role

_TRAILING_DUMPS = 20


def _percentile_90(norms: ArrayLike) -> Column:
    high: Column = np.quantile(np.asarray(norms), 0.9, axis=0, method="lower")
    return high


def find_jumps(series: GradientSeries, spike: float, blow_up: float) -> Iterator[Hit]:
    """Yields the first jump of `spike` times as a warning, and the first of `blow_up` times as an error, then stops."""
    anatomy = series.anatomy
    min_ratio = min(spike, blow_up)
    has_warned = False
    # Only plain matrices are steady: a LoRA's A starts from no gradient, and an expert's depends on the routing.
    steady = anatomy.having(Role.MATRIX) & np.array([len(numbers) <= 1 for numbers in anatomy.numbers], np.bool_)
    finite = [(snapshot, norm) for snapshot in series.snapshots if (norm := snapshot.global_norm)]
    for place, (snapshot, norm) in enumerate(finite[1:], start=1):
        earlier = finite[max(place - _TRAILING_DUMPS, 0) : place]
        usual = np.sort([each.norms for each, _ in earlier], axis=0)[len(earlier) // 2]
        rises = np.nan_to_num(snapshot.norms / np.where(usual > 0, usual, np.inf))
        overall = norm / median_high(each for _, each in earlier)
        if max(overall, rises[steady].max(initial=0)) < min_ratio:
            continue
        # Once the data is fitted, a hard batch lifts gradients 500 times, but only to a few times their early size.
        early = finite[: (place + 1) // 2 : place // (2 * _TRAILING_DUMPS) + 1]
        is_high = snapshot.norms > min_ratio * _percentile_90([each.norms for each, _ in early])
        overall_jump = overall if norm > min_ratio * _percentile_90([each for _, each in early]) else 0
        matrix_jump = rises[steady & is_high].max(initial=0) if len(earlier) > 2 else 0
        is_error = max(overall_jump, matrix_jump) >= blow_up
        is_first_warning = overall_jump >= spike and not has_warned
        if not (is_error or is_first_warning):
            continue
        significant = steady | (snapshot.norms > 0.1 * norm)
        min_rise = min(spike, rises[significant].max(initial=0))
        jumped = sorted(np.flatnonzero(significant & (rises >= min_rise)).tolist(), key=lambda index: -rises[index])
        largest = f"; {series.names(jumped[:1])[0]} rose most, {number(rises[jumped[0]])} times" if jumped else ""
        yield Hit(
            message=f"The global norm is {number(norm)}{snapshot.when}, {number(overall)} times the median of the "
            f"previous dumps{largest}.",
            advice="Look at that step's batch, clip the global norm, and consider a lower learning rate.",
            tensors=series.names(jumped),
            severity="error" if is_error else "warning",
            step=snapshot.step,
            evidence={"global_norm": norm, "ratio": overall},
        )
        if is_error:
            return
        has_warned = True
