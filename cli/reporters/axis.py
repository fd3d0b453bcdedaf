"""Chooses round numbers for the ends and the labels of a chart's vertical axis."""

import math
from collections.abc import Iterator
from decimal import Decimal
from itertools import count

_ROUND_GAPS = ("1", "2", "2.5", "5")
_ROUND_ENDS = (1, 2, 5, 10)
_FINEST_GAP = Decimal("0.001")
"""Of the largest value. A finer gap would need labels too long for the margin, and would magnify mere noise."""


def linear_levels(low: float, high: float, most_gaps: int) -> list[float]:
    """Returns evenly spaced round values, from at most `low` to at least `high`. Equal ends give that one value."""
    if low >= high:
        return [high]
    bottom, top = Decimal(repr(low)), Decimal(repr(high))
    finest = max((top - bottom) / most_gaps, max(abs(bottom), abs(top)) * _FINEST_GAP)
    spans = ((gap, math.floor(bottom / gap), math.ceil(top / gap)) for gap in _round_gaps(finest))
    gap, first, last = next(span for span in spans if span[2] - span[1] <= most_gaps)
    return [float(gap * index) for index in range(first, last + 1)]


def _round_gaps(least: Decimal) -> Iterator[Decimal]:
    gaps = (Decimal(digits).scaleb(power) for power in count(least.adjusted()) for digits in _ROUND_GAPS)
    return (gap for gap in gaps if gap >= least)


def log_levels(low: float, high: float, most_gaps: int) -> list[float]:
    """Returns round ends around two positive values, with powers of ten between them."""
    bottom = max(end for end in _round_ends(low) if end <= low) or low
    top = min(end for end in _round_ends(high) if end >= high)
    first, last = math.log10(bottom), math.log10(top)
    stride = math.ceil((last - first) / most_gaps)
    clearance = 0.55 * (last - first) / most_gaps  # so that no label touches that of an end
    powers = range(math.ceil(first + clearance), math.floor(last - clearance) + 1)
    return [bottom, *(float(f"1e{power}") for power in powers if power % stride == 0), top]


def _round_ends(value: float) -> list[float]:
    power = Decimal(repr(value)).adjusted()
    return [float(f"{digit}e{power}") for digit in _ROUND_ENDS]


def level_label(value: float) -> str:
    return f"{value:,.6g}"
