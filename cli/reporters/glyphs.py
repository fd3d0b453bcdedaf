"""Small pictures made of characters."""

import math
import sys
from collections.abc import Sequence

from msgspec import Struct

from tfdebug.cli.views.sections import HeatMap


class Glyphs(Struct, frozen=True):
    """The characters that pictures are drawn with."""

    bars: str
    """Bars, from nothing to full height."""
    shades: str
    """Shades, from zero to the largest value."""
    separator: str
    is_ascii: bool

    def fit(self, text: str) -> str:
        """Spells our own symbols in ASCII where the terminal needs it."""
        return text.translate(_ASCII_SPELLINGS) if self.is_ascii else text


UNICODE = Glyphs(" ▁▂▃▄▅▆▇█", "·░▒▓█", " · ", is_ascii=False)
ASCII = Glyphs(" _.-=+*#@", ".-+*#", " | ", is_ascii=True)
_ASCII_SPELLINGS = str.maketrans({"×": "x", "−": "-", "–": "-", "·": "*", "σ": "sd", "→": "->", "√": "sqrt "})


def downsample(values: Sequence[float | None], width: int) -> list[float | None]:
    """Returns at most `width` values. Each is the most unusual of its range, so that no spike or gap is lost."""
    if len(values) <= width:
        return list(values)
    known = sorted(value for value in values if value is not None)
    middle = known[len(known) // 2] if known else 0
    parts = (values[i * len(values) // width : (i + 1) * len(values) // width] for i in range(width))
    return [max((v for v in part if v is not None), key=lambda v: _distance(v, middle), default=None) for part in parts]


def _distance(value: float, middle: float) -> float:
    if value > 0 and middle > 0:
        return abs(math.log(value) - math.log(middle))
    return 0 if value == middle else math.inf


def sparkline(values: Sequence[float | None], width: int, glyphs: Glyphs) -> str:
    """Draws a bar for each value. Heights count from zero, so that a flat series looks flat."""
    shown = downsample(values, width)
    top = max((value for value in shown if value is not None), default=0) or 1
    return "".join(" " if value is None else glyphs.bars[min(max(round(8 * value / top), 1), 8)] for value in shown)


def small_histogram(counts: Sequence[float], width: int, glyphs: Glyphs) -> str:
    """Draws a histogram on one line, with its bins merged into `width` bars."""
    bins = [sum(counts[i * len(counts) // width : (i + 1) * len(counts) // width]) for i in range(width)]
    top = max(bins) or 1
    return "".join(glyphs.bars[min(max(math.ceil(8 * count / top), 0), 8)] for count in bins)


def log_counts(counts: Sequence[float]) -> list[float]:
    """Returns the heights for a histogram: logarithmic, since the rare values are the telling ones."""
    return [math.log1p(max(count, 0)) for count in counts]


class HeatScale:
    """Places a heat map's values between 0 and 1, logarithmically."""

    _MIN_SPAN = 2.0
    """The ratio of high to low under which a map uses only part of the scale, and so looks even."""

    def __init__(self, heat_map: HeatMap) -> None:
        values = (value for row in heat_map.values for value in row)
        positive = [max(value, heat_map.floor) for value in values if value is not None and value > 0]
        self.low, self.high = min(positive, default=1.0), max(positive, default=1.0)
        if centre := heat_map.centre:
            reach = min(max(self.high / centre, centre / self.low), 1e100)
            self.low, self.high = centre / reach, centre * reach
        padding = max(self._MIN_SPAN * (self.low / self.high), 1)
        # Off centre, so that an even map lies within one of the four shades and not on the edge between two.
        self.low = self.low / padding**0.375 or self.low
        self.high = min(self.high * padding**0.625, sys.float_info.max)

    def level(self, value: float) -> float:
        """Returns where a value lies on the scale, from 0 to 1."""
        span = math.log(self.high) - math.log(self.low)
        return min(max((math.log(value) - math.log(self.low)) / span, 0), 1) if value > 0 and span else 0

    def shade(self, value: float | None, glyphs: Glyphs) -> str:
        """Returns the character for a value: a space for None, the first shade for zero, and else one of four."""
        if value is None:
            return " "
        index = 1 + min(int(4 * self.level(value)), 3) if value > 0 else 0
        return glyphs.shades[index]


_RAMP = ((49, 54, 149), (69, 144, 185), (153, 213, 179), (254, 224, 110), (235, 96, 52))


def heat_colour(level: float) -> str:
    """Returns the colour of a level from 0 to 1, as `#rrggbb`: deep blue, through green and yellow, to red."""
    position = level * (len(_RAMP) - 1)
    index = min(int(position), len(_RAMP) - 2)
    pairs = zip(_RAMP[index], _RAMP[index + 1], strict=True)
    return "#" + "".join(f"{round(low + (high - low) * (position - index)):02x}" for low, high in pairs)
