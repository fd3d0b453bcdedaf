"""Formats numbers, names and text from files for use in a sentence. `--help` imports this, so NumPy stays out."""

import math
from collections.abc import Sequence


def number(value: float) -> str:
    """Formats a number to three significant digits, or in full where that reads better than an exponent."""
    return f"{value:,.0f}" if math.isfinite(value) and 100 <= abs(value) < 1e6 else f"{value:.3g}"


def percent(share: float) -> str:
    """Formats a share as a percentage, and never rounds a part to nothing or to the whole."""
    if 0.995 <= share < 1:
        return "over 99%"
    if 0 < share < 1e-6:
        return "under 0.0001%"
    if share >= 100:
        return f"{number(100 * share)}%"
    return f"{share:.0%}" if share >= 0.1 or share == 0 else f"{100 * share:.2g}%"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Formats a count with its noun, as in `1 tensor` or `1,200 tensors`."""
    if count != 1:
        noun = plural or f"{noun}s"
    return f"{count:,} {noun}"


def listed(items: Sequence[object], most: int = 3) -> str:
    """Joins items as `a`, `a and b`, or `a, b, c and 4 more`."""
    shown = [str(item) for item in items[:most]]
    if len(items) > most:
        shown.append(f"{len(items) - most:,} more")
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def ranges(numbers: Sequence[int]) -> str:
    """Formats ascending numbers, as in `0 to 3, 7 and 9`."""
    runs: list[list[int]] = []
    for value in numbers:
        if runs and value == runs[-1][-1] + 1:
            runs[-1].append(value)
        else:
            runs.append([value])
    items: list[object] = []
    for run in runs:
        items += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
    return listed(items, most=8)


def numbered(noun: str, numbers: Sequence[int]) -> str:
    """Formats ascending numbers after their noun, as in `block 3` or `blocks 0 to 3`."""
    return f"{noun}{'s' if len(numbers) > 1 else ''} {ranges(numbers)}"


def position(flat_index: int, shape: Sequence[int]) -> list[int]:
    """Returns the index along each axis for a flat index."""
    return [int(flat_index) // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def byte_size(count: float) -> str:
    """Formats a size in decimal units, as in `1.5 GB`."""
    return "1 byte" if count == 1 else _scaled(count, ("bytes", "kB", "MB", "GB", "TB"))


def duration(seconds: float) -> str:
    """Formats a time in s, ms or us."""
    for scale, unit in ((1, "s"), (1e3, "ms")):
        if seconds * scale >= 0.9995:  # which rounds to 1
            return f"{number(seconds * scale)} {unit}"
    return f"{number(seconds * 1e6)} us"


def quantity(count: float) -> str:
    """Formats a count, as in `12,000` or `7.24 billion`."""
    return _scaled(count, ("", "thousand", "million", "billion", "trillion")) if count >= 1e6 else f"{count:,.0f}"


def _scaled(count: float, units: Sequence[str]) -> str:
    power = min(int(math.log10(max(count, 1) / 0.9995) // 3), len(units) - 1)
    return f"{count / 1000**power:.3g} {units[power]}"


def valid_text(text: str) -> str:
    """Escapes what is not valid Unicode. A path may hold such characters, and JSON may not."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def printable(text: str) -> str:
    """Spells out control and invisible characters, and the mark that starts a CI runner's command."""
    if not text.isprintable():
        text = "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
    return text.replace("##[", "#\\x23[").replace("##vso[", "#\\x23vso[")
