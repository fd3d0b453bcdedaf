"""Small pictures made of characters."""

import math
import sys
from collections.abc import Sequence

from msgspec import Struct

from tfdebug.cli.views.sections import HeatMap


class Glyphs(Struct, frozen=True):
    bars: str
    """From nothing to full height."""
    shades: str
    """From zero to the largest."""
    separator: str
    plain: bool

    def fit(self, text: str) -> str:
        """Spells our own symbols in ASCII where the terminal needs it."""
        return text.translate(_ASCII_SPELLINGS) if self.plain else text


UNICODE = Glyphs(" ▁▂▃▄▅▆▇█", "·░▒▓█", " · ", plain=False)
ASCII = Glyphs(" _.-=+*#@", ".-+*#", " | ", plain=True)
_ASCII_SPELLINGS = str.maketrans({"×": "x", "−": "-", "–": "-", "·": "*", "σ": "sd", "→": "->", "√": "sqrt "})


def thin(values: Sequence[float | None], width: int) -> list[float | None]:
    """At most `width` values. Each stands for a stretch by its most unusual one, so that no spike or gap is lost."""
    if len(values) <= width:
        return list(values)
    known = sorted(value for value in values if value is not None)
    middle = known[len(known) // 2] if known else 0
    stretches = (values[i * len(values) // width : (i + 1) * len(values) // width] for i in range(width))
    return [
        max((v for v in part if v is not None), key=lambda v: _distance(v, middle), default=None) for part in stretches
    ]


def _distance(value: float, middle: float) -> float:
    return abs(math.log(value) - math.log(middle)) if value > 0 and middle > 0 else math.inf if value != middle else 0


def sparkline(values: Sequence[float | None], width: int, glyphs: Glyphs) -> str:
    """Heights count from zero, so that a flat series looks flat."""
    shown = thin(values, width)
    top = max((value for value in shown if value is not None), default=0) or 1
    return "".join(" " if value is None else glyphs.bars[min(max(round(8 * value / top), 1), 8)] for value in shown)


def profile(counts: Sequence[float], width: int, glyphs: Glyphs) -> str:
    bins = [sum(counts[i * len(counts) // width : (i + 1) * len(counts) // width]) for i in range(width)]
    top = max(bins) or 1
    return "".join(glyphs.bars[min(max(math.ceil(8 * count / top), 0), 8)] for count in bins)


def log_counts(counts: Sequence[float]) -> list[float]:
    """Heights for a histogram: logarithmic, since the rare values are the telling ones."""
    return [math.log1p(max(count, 0)) for count in counts]


class HeatScale:
    """Places a heat map's values between 0 and 1, logarithmically."""

    _LEAST_SPAN = 2.0
    """A map whose values differ by less than this factor uses only part of the scale, and so looks even."""

    def __init__(self, heat_map: HeatMap) -> None:
        values = (value for row in heat_map.values for value in row)
        positive = [max(value, heat_map.least) for value in values if value is not None and value > 0]
        self.low, self.high = min(positive, default=1.0), max(positive, default=1.0)
        if centre := heat_map.centre:
            reach = min(max(self.high / centre, centre / self.low), 1e100)
            self.low, self.high = centre / reach, centre * reach
        padding = max(self._LEAST_SPAN * (self.low / self.high), 1)
        # Off centre, so that an even map lies within one of the four shades and not on the edge between two.
        self.low, self.high = self.low / padding**0.375 or self.low, min(self.high * padding**0.625, sys.float_info.max)

    def level(self, value: float) -> float:
        span = math.log(self.high) - math.log(self.low)
        return min(max((math.log(value) - math.log(self.low)) / span, 0), 1) if value > 0 and span else 0

    def shade(self, value: float | None, glyphs: Glyphs) -> str:
        if value is None:
            return " "
        return glyphs.shades[1 + min(int(4 * self.level(value)), 3) if value > 0 else 0]


_RAMP = ((49, 54, 149), (69, 144, 185), (153, 213, 179), (254, 224, 110), (235, 96, 52))


def heat_colour(level: float) -> str:
    """From deep blue through green and yellow to red, as `#rrggbb`."""
    place = level * (len(_RAMP) - 1)
    index = min(int(place), len(_RAMP) - 2)
    pairs = zip(_RAMP[index], _RAMP[index + 1], strict=True)
    return "#" + "".join(f"{round(low + (high - low) * (place - index)):02x}" for low, high in pairs)
