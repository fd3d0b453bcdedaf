"""Which column of a power log holds what: by its header or, for want of one, by how nvidia-smi spells each field."""

import csv
import re
from collections.abc import Callable, Sequence
from itertools import pairwise

from msgspec import Struct

QUERY = "nvidia-smi --query-gpu=timestamp,index,power.draw --format=csv -l 1"

# Each is in the order of preference, and is matched against a name's words.
_POWER = (
    "power draw( w)?",
    "power draw average( w)?",
    "power draw instant( w)?",
    "(gpu )?(power (draw |usage )?(w|watts?)|power ?draw|watts)",
)
_SECONDS = "(elapsed|time|timestamp) (s|sec|secs|seconds)|elapsed|seconds"
_TIME = ("time ?stamp", "date ?time|time|date", _SECONDS)
_GPU = ("(gpu )?uuid", "(pci|gpu) bus id", "(gpu )?(index|idx)|gpu( id)?", "(gpu )?serial")
_HOST = ("host|hostname|node",)
_MODEL = ("(gpu )?name",)

POWER_WORD = re.compile(r"power|watts", re.IGNORECASE)
_STAMP = re.compile(r"\d{4}[-/]\d\d[-/]\d\d[ T]\d\d:.*")
_WATTS = re.compile(r"\d+\.\d\d( W)?")
_IDENTITY = re.compile(r"GPU-[0-9a-f-]{36}|[0-9A-F]{4,8}:[0-9A-F]{2}:[0-9A-F]{2}\.\d")
_SEPARATORS = "\t;,"
_MIN_IN_TURN_SHARE = 0.95
"""The share of an index's cells that must follow in turn.

A temperature that wavers between two values stays far below it.
"""


class LayoutError(ValueError):
    """A power log cannot be understood. The message says what is missing, and how to give it."""


class Layout(Struct, frozen=True):
    """A power log's separator, its number of columns, and the position of each that is used."""

    separator: str
    width: int
    power: int
    time: int | None
    gpu: tuple[int, ...]
    """The columns that together tell one GPU from another."""
    model: int | None = None
    counts_seconds: bool = False
    """Whether a small number in the column of time is known to be seconds. A spreadsheet's would be days."""


def split(line: str, separator: str) -> list[str]:
    """Splits one line into cells. Lines are split one at a time, so that a stray quote spoils only its own."""
    if '"' not in line:
        return line.split(separator)
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def separator_of(line: str) -> str:
    return next((each for each in _SEPARATORS if each in line), ",")


def from_header(line: str) -> Layout | None:
    """Returns the layout that a header line gives, or None if it names no column of power."""
    if line[:1].isdigit() and "timestamp" in line:  # a logger was killed in mid-line, and the next one appended
        line = line[line.index("timestamp") :]
    separator = separator_of(line)
    return from_names(split(line, separator), separator)


def from_names(names: Sequence[str], separator: str) -> Layout | None:
    """Returns the layout for these column names, or None if none of them is the power."""
    words = [" ".join(re.findall(r"[^\W_]+", name.casefold())) for name in names]

    def find(patterns: Sequence[str]) -> int | None:
        return next((at for each in patterns for at, name in enumerate(words) if re.fullmatch(each, name)), None)

    if (power := find(_POWER)) is None:
        return None
    time, gpu, host = find(_TIME), find(_GPU), find(_HOST)
    identity = tuple(column for column in (host, gpu) if column is not None)
    return Layout(
        separator=separator,
        width=len(names),
        power=power,
        time=time,
        gpu=identity,
        model=find(_MODEL),
        counts_seconds=time == find([_SECONDS]),
    )


def from_rows(lines: Sequence[str]) -> Layout:
    """Infers the layout of a log written with `--format=csv,noheader`.

    Only power has two decimals there, and a limit, unlike a draw, is fixed.
    """
    separator = separator_of(lines[len(lines) // 2])
    rows = [[cell.strip() for cell in split(line, separator)] for line in lines]
    widths = list(map(len, rows))
    width = max(sorted(set(widths)), key=widths.count)
    table = zip(*(row for row in rows if len(row) == width), strict=True)
    columns = [[cell for cell in column if not cell.startswith("[")] for column in table]

    def matching(test: Callable[[str], object]) -> list[int]:
        return [at for at, cells in enumerate(columns) if 2 * sum(map(bool, map(test, cells))) > len(cells)]

    time = next(iter(matching(_STAMP.fullmatch)), None)
    gpu = matching(_IDENTITY.fullmatch) or [at for at, cells in enumerate(columns) if _is_cyclic_index(cells)]
    with_unit = matching(lambda cell: cell.endswith(" W"))
    powers = with_unit or matching(_WATTS.fullmatch)
    # Under a name of its own, a number with two decimals may be anything: kilowatts, or degrees.
    has_names = len(rows[0]) == width and all(cell[:1].isalpha() for cell in rows[0])
    if not powers or (not with_unit and (has_names or (time is None and width > 1))):
        raise LayoutError(f"no column is named or written like power.draw; log with `{QUERY}`, or name the --columns")
    count = len(set(columns[gpu[0]])) if gpu else 1
    varying = [at for at in powers if len(set(columns[at])) > count]
    varying = varying or [at for at in powers if not all(".00" in cell for cell in columns[at])]
    if not varying:
        raise LayoutError(f"it has no header, and column {powers[0] + 1} looks like a power limit; name the --columns")
    if len(varying) > 1:
        numbers = " or ".join(str(at + 1) for at in varying[:4])
        raise LayoutError(f"it has no header, and the power could be in column {numbers}; name the --columns")
    return Layout(separator=separator, width=width, power=varying[0], time=time, gpu=tuple(gpu[:1]))


def _is_cyclic_index(cells: Sequence[str]) -> bool:
    """Whether cells count as a GPU index does: 0, 1, 2, 0, 1, 2.

    It may start in mid-round, and have lost a few lines.
    """
    count = len(set(cells))
    if not 1 < count <= len(cells) // 2 or not all(cell.isdecimal() and len(cell) < 3 for cell in cells):
        return False
    order = sorted(set(cells), key=int)
    turns = set(pairwise([*order, order[0]]))
    return sum(pair in turns for pair in pairwise(cells)) >= _MIN_IN_TURN_SHARE * (len(cells) - 1)
