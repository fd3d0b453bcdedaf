"""Reads trainer_state.json, JSON lists of rows, JSON lines, and a JSON object of columns."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TextIO

import msgspec

from tfdebug.loaders.errors import DamagedFileError
from tfdebug.loaders.io.json_array import JsonArrayStream
from tfdebug.loaders.limits import MAX_JSON_BYTES
from tfdebug.loaders.training.logs.lines import BLOCK, MAX_ROW_LENGTH, PastLimitError, line_blocks, split_lines
from tfdebug.loaders.training.logs.table import Table

HISTORY = re.compile(r'"log_history"\s*:\s*\[', re.IGNORECASE)

_DECODER = json.JSONDecoder()
_C_NON_FINITE = re.compile(r"(?<=[:,\[]) *([-+]?(?:nan(?:\(\w*\))?|inf|1\.#\w+))(?= *[,}\]])", re.IGNORECASE)
"""NaN and Inf as `printf` and Python's f-strings write them, which are no JSON."""
_PART_OF_A_ROW = re.compile(r'loss[^"]{0,99}" *: *[-\dNIn]|^(?=[^{]*+$)(?=.*" *:).*\}$', re.IGNORECASE)
"""Matches a line that is no row but holds a loss, or is a row's end. Other text among the rows is passed over."""


def decode(text: str) -> Any:
    """Parses JSON, or returns None. msgspec is the faster, but only the standard library reads a bare NaN."""
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        return msgspec.json.decode(text)
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def read_trainer_state(text: TextIO, table: Table) -> None:
    head = text.read(BLOCK)
    history = HISTORY.search(head)
    if history is None:
        raise DamagedFileError("it has no log_history")
    tail = _read_rows(head[history.end() :], text, table)
    if decode(head[head.find("{") : history.end()] + (tail + text.read(MAX_ROW_LENGTH)).rstrip("` \n")) is None:
        raise DamagedFileError("the JSON around its log_history is cut off or malformed")


def read_list(text: TextIO, table: Table) -> None:
    tail = _read_rows(text.read(BLOCK).partition("[")[2], text, table)
    if (tail[1:] + text.read(BLOCK)).strip():
        raise DamagedFileError("more text follows its list of rows")


def _read_rows(start: str, text: TextIO, table: Table) -> str:
    """Adds the rest of a list of rows to the table. Returns what it has read from the closing bracket on."""
    blocks = iter(lambda: text.read(BLOCK), "")
    array = JsonArrayStream(
        start, blocks, decode_batch=decode, decode_item=_DECODER.raw_decode, max_item_length=MAX_ROW_LENGTH
    )
    try:
        for rows in array:
            table.add_rows(row for row in rows if type(row) is dict)
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"its JSON is cut off or malformed at row {table.length + 1:,}") from error
    return array.pending


def read_columns(text: TextIO, table: Table) -> None:
    """Reads an object of lists, such as Keras's `history.history`."""
    if len(whole_text := text.read(MAX_JSON_BYTES + 1)) > MAX_JSON_BYTES:
        raise PastLimitError(f"a JSON object of columns is limited to {MAX_JSON_BYTES:,} bytes; use JSON lines")
    document = decode(whole_text)
    if not isinstance(document, dict):
        raise DamagedFileError("its JSON is cut off or malformed")
    columns = {name: cells for name, cells in document.items() if isinstance(cells, list) and cells}
    length = max(map(len, columns.values()), default=0)
    if uneven := [name for name, cells in columns.items() if len(cells) < length]:
        table.remarks.append(
            f"These lists are shorter than the others, so their steps are unknown: {', '.join(uneven)}."
        )
    for name in uneven:
        if any(type(cell) is float and not math.isfinite(cell) for cell in columns[name]):
            table.unread.append(f"{name!r} holds NaN or Inf, and is shorter than the other lists, so it has no steps")
    whole = {name: cells for name, cells in columns.items() if len(cells) == length}
    if len(whole) == 1 and all(type(row) is dict for cells in whole.values() for row in cells):
        table.add_rows(*whole.values())
    else:
        table.add_columns(whole)


def read_lines(text: TextIO, table: Table) -> None:
    first = last = 1
    broken: list[int] = []
    for lines in map(split_lines, line_blocks(text, table.unread)):
        rows = decode(f"[{','.join(filter(str.strip, lines))}]")
        table.add_rows(row for row in rows or _salvage(lines, first, broken, table.remarks) if type(row) is dict)
        last = next((first + at for at in reversed(range(len(lines))) if lines[at].strip()), last)
        first += len(lines)
    if broken == [last]:
        table.note_cut_last_line()
    elif broken:
        table.note_dropped_lines(len(broken), broken[0])


def _salvage(lines: list[str], first: int, broken: list[int], remarks: list[str]) -> Iterator[Any]:
    """Yields the rows of lines that are not all valid, and adds the numbers of the lost ones to `broken`.

    A job that dies leaves half a line, and its successor may write on from there. Other damage is an error.
    """
    for number, line in enumerate(map(str.strip, lines), first):
        if not line.startswith("{"):
            if _PART_OF_A_ROW.search(line[:BLOCK]):
                broken.append(number)
            continue
        line = line.removesuffix(",")
        row = decode(line) or decode(_C_NON_FINITE.sub(r'"\1"', line))
        if row is None:
            if line.endswith("}") and line.count("{") == 1:
                raise DamagedFileError(f"line {number:,} is not valid JSON")
            restart = line.rfind(line[: line.find(":") + 1] or "{", 1)
            if restart > 0 and (row := decode(line[restart:])):
                remarks.append(f"Line {number:,} starts with the unfinished last line of an earlier job.")
            else:
                broken.append(number)
        yield row
