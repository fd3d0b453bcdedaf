"""Dumps whose gradients are far larger than those before them."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from tfdebug.analyzers.commands.gradients.series import Column, GradientSeries
from tfdebug.analyzers.core.rule import Hit
from tfdebug.analyzers.core.statistics import median
from tfdebug.analyzers.core.wording import number
from tfdebug.analyzers.model.roles import Role

_TRAILING_DUMPS = 20


def _high(norms: ArrayLike) -> Column:
    high: Column = np.quantile(np.asarray(norms), 0.9, axis=0, method="lower")
    return high


def find_jumps(series: GradientSeries, spike: float, blow_up: float) -> Iterator[Hit]:
    """The first jump at each severity. A LoRA's A starts from no gradient, and an expert's depends on the routing."""
    anatomy, reported, least = series.anatomy, "", min(spike, blow_up)
    steady = anatomy.having(Role.MATRIX) & np.array([len(numbers) <= 1 for numbers in anatomy.numbers], np.bool_)
    finite = [(snapshot, norm) for snapshot in series.snapshots if (norm := snapshot.global_norm)]
    for place, (snapshot, norm) in enumerate(finite[1:], start=1):
        earlier = finite[max(place - _TRAILING_DUMPS, 0) : place]
        usual = np.sort([each.norms for each, _ in earlier], axis=0)[len(earlier) // 2]
        rises = np.nan_to_num(snapshot.norms / np.where(usual > 0, usual, np.inf))
        overall = norm / -median(-np.array([each for _, each in earlier]))
        if max(overall, rises[steady].max(initial=0)) < least:
            continue
        # Once the data is fitted, a hard batch lifts gradients 500 times, but only to a few times their early size.
        early = finite[: (place + 1) // 2 : place // (2 * _TRAILING_DUMPS) + 1]
        is_high = snapshot.norms > least * _high([each.norms for each, _ in early])
        overall_jump = overall if norm > least * _high([each for _, each in early]) else 0
        worst = max(overall_jump, rises[steady & is_high].max(initial=0) if len(earlier) > 2 else 0)
        severity = "error" if worst >= blow_up else "warning" if overall_jump >= spike else ""
        if severity not in ("", reported):
            weighty = steady | (snapshot.norms > 0.1 * norm)
            jumped = sorted(
                np.flatnonzero(weighty & (rises >= min(spike, rises[weighty].max(initial=0)))).tolist(),
                key=lambda i: -rises[i],
            )
            lead = f"; {series.names(jumped[:1])[0]} rose most, {number(rises[jumped[0]])} times" if jumped else ""
            yield Hit(
                message=f"The global norm is {number(norm)}{snapshot.when}, "
                f"{number(overall)} times its trailing median{lead}.",
                advice="Look at that step's batch, clip the global norm, and consider a lower learning rate.",
                tensors=series.names(jumped),
                severity="error" if severity == "error" else "warning",
                step=snapshot.step,
                evidence={"global_norm": norm, "ratio": overall},
            )
            if (reported := severity) == "error":
                return
