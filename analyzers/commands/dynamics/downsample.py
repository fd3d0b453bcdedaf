"""Shortens a series for the report, and keeps every extreme that a chart could show."""

import math

import numpy as np

from tfdebug.analyzers.commands.dynamics.report import CurveKind, StoredCurve
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.training.logs.log import Series

_BUCKETS = 400


def downsample(series: Series, kind: CurveKind) -> StoredCurve:
    """Keeps both ends and, of each bucket, the lowest point, the highest and the first that is not finite."""
    count = len(series.values)
    kept = np.arange(count)
    if count > 2 * _BUCKETS:
        width = math.ceil(count / _BUCKETS)
        rows = np.pad(series.values, (0, -count % width), mode="edge").reshape(-1, width)
        is_finite = np.isfinite(rows)
        starts = np.arange(0, count, width)
        lowest = np.where(is_finite, rows, np.inf).argmin(axis=1)
        highest = np.where(is_finite, rows, -np.inf).argmax(axis=1)
        gaps = (starts + is_finite.argmin(axis=1))[~is_finite.all(axis=1)]
        kept = np.unique(np.concatenate([[0, count - 1], starts + lowest, starts + highest, gaps]))
    values = [value if math.isfinite(value) else None for value in series.values[kept].tolist()]
    return StoredCurve(
        name=valid_text(series.name), kind=kind, points=count, steps=series.steps[kept].tolist(), values=values
    )
