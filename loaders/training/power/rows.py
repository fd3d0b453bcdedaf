"""Turns a power log's lines into columns of times, watts and GPUs."""

import math
from array import array
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Literal

from tfdebug.loaders.training.logs.cells import number
from tfdebug.loaders.training.logs.clock import UNIX_SECONDS
from tfdebug.loaders.training.power import layout as layouts
from tfdebug.loaders.training.power.layout import Layout, LayoutError

MAX_READINGS = 30_000_000
"""Readings in one file: six weeks of eight GPUs, each second."""
MAX_GPUS = 4096
"""GPUs in one file. A column with more values than this names no GPU."""
MAX_WATTS = 100_000
"""The highest reading that is believed, far above any board's. A failing sensor gives 4,294,967 W."""

Zone = Literal["utc", "unstated", "elapsed"]
"""What a log's times are relative to. nvidia-smi writes local time, and does not say of where."""

_EPOCH = datetime(1970, 1, 1)


class Rows:
    """Collects the readings of a power log, and counts the lines that hold none."""

    def __init__(self, layout: Layout, is_fixed: bool) -> None:
        """`is_fixed` says that the user gave the layout. Any other is replaced by the next header."""
        self.layout, self._is_fixed = layout, is_fixed
        self.times, self.watts, self.gpus = array("d"), array("d"), array("H")
        self.labels: dict[str, int] = {}
        self.models: list[str | None] = []
        self.zone: Zone = "elapsed"
        self.bad_lines = 0
        self.example_error = ""
        self.was_cut = False
        self._last_power = ""

    def read(self, lines: Iterable[str]) -> None:
        for line_number, line in enumerate(lines, 1):
            try:
                self._add(line)
            except (ValueError, OverflowError) as error:
                if isinstance(error, LayoutError):
                    raise
                self._skip_line(line_number, line, error)

    def _add(self, line: str) -> None:
        layout = self.layout
        cells = layouts.split(line, layout.separator)
        if len(cells) != layout.width and (len(cells) < layout.width or "".join(cells[layout.width :]).strip()):
            raise ValueError(f"it has {len(cells):,} cells, and not {layout.width:,}")
        power = cells[layout.power].strip()
        if layout.power == len(cells) - 1 and not line.endswith("\n") and _looks_cut(power, self._last_power):
            raise ValueError("it is cut off")
        watts = _watts(power, decimal_comma=layout.separator != ",")
        time = 0.0 if layout.time is None else self._time(cells[layout.time].strip())
        label = " ".join([cells[column].strip() for column in layout.gpu])
        if (gpu := self.labels.get(label)) is None:
            gpu = self.labels[label] = len(self.labels)
            self.models.append(None if layout.model is None else cells[layout.model].strip())
        if gpu >= MAX_GPUS or len(self.times) >= MAX_READINGS:
            raise LayoutError(f"past the limit of {MAX_GPUS:,} GPUs and {MAX_READINGS:,} readings in a file")
        self.times.append(time)
        self.watts.append(watts)
        self.gpus.append(gpu)
        if watts == watts:  # not NaN
            self._last_power = power

    def _skip_line(self, line_number: int, line: str, error: Exception) -> None:
        """Handles a line that is no reading: another header, a cut last line, or a bad one."""
        if layouts.POWER_WORD.search(line) and (header := layouts.from_header(line)):
            if not self._is_fixed:
                if (header.time is None, len(header.gpu)) != (self.layout.time is None, len(self.layout.gpu)):
                    raise LayoutError(f"line {line_number:,} starts a log with other columns; split the file there")
                self.layout = header
        elif not line.endswith("\n") and self.times:
            self.was_cut = True
        elif line.strip(" \t\n,;\0"):
            self.bad_lines += 1
            if self.bad_lines <= 2:
                self.example_error = f"line {line_number:,}: {error}"

    def _time(self, text: str) -> float:
        try:
            if ":" not in text:
                return self._seconds(float(text.replace(",", ".")))
            date_time = datetime.fromisoformat(text.replace("/", "-"))
        except ValueError:
            raise ValueError(f"{text[:40]!r} is not a time like 2025/01/31 23:59:59.000, or Unix time") from None
        self.zone = "utc" if date_time.tzinfo else "unstated"
        if date_time.tzinfo:
            date_time = date_time.astimezone(UTC).replace(tzinfo=None)
        return (date_time - _EPOCH).total_seconds()

    def _seconds(self, value: float) -> float:
        first, last = UNIX_SECONDS
        for seconds in (value, value / 1000):
            if first <= seconds <= last:
                self.zone = "utc"
                return seconds
        if not (self.layout.counts_seconds and 0 <= value < first):
            raise ValueError
        return value


def _watts(text: str, decimal_comma: bool) -> float:
    """Parses a reading.

    It is NaN for `[N/A]`, `[Not Supported]`, `[GPU is lost]` and the like, and for what no GPU draws.
    """
    try:
        value: float | None = float(text.removesuffix("W"))
    except ValueError:
        try:
            is_absent = text.startswith("[") or text == "ERR!"
            value = None if is_absent else number(text.removesuffix("W"), decimal_comma)
        except ValueError:
            raise ValueError(f"{text[:40]!r} is not a number of watts") from None
    return value if value is not None and 0 <= value <= MAX_WATTS else math.nan


def _looks_cut(power: str, previous: str) -> bool:
    """Whether a last reading is cut off, since it has fewer decimals than the one before.

    A whole number cannot show a cut, and so counts as one.
    """
    decimals, before = (text.removesuffix(" W").replace(",", ".").partition(".")[2] for text in (power, previous))
    return bool(previous) and not power.endswith(("W", "]")) and len(decimals) < max(len(before), 1)
