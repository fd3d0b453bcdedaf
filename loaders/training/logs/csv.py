"""Reads CSV, TSV and similar tables, as programs write them and as spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import TextIO

from msgspec import Struct

from tfdebug.loaders.errors import DamagedFileError
from tfdebug.loaders.training.logs import column_names
from tfdebug.loaders.training.logs.cells import number
from tfdebug.loaders.training.logs.lines import line_blocks
from tfdebug.loaders.training.logs.table import BATCH_ROWS, Table

MAX_TITLE_ROWS = 100
"""How far down the header is looked for."""

_SEPARATORS = ";\t,| "
# One to three digits before the mark and exactly three after it could also be thousands.
_FRACTION = re.compile(r"[-+−]?(?![1-9]\d{0,2}[.,]\d{3}$)(?:\d*|\d{1,3}(?:\D\d{3})+(?=\D(?!\d{3}$)))([.,])\d+([eE].*)?")


class Layout(Struct, frozen=True):
    """How a table is written: its separator, the rows above its header, and its header."""

    separator: str
    title_rows: int
    header: list[str]
    is_named_like_a_log: bool
    fit: float
    """The share of the first rows below the header that are rows of numbers."""

    def read(self, text: TextIO, table: Table) -> None:
        lines = _Lines(text, table)
        rows = _rows(lines, self.separator)
        try:
            for _ in islice(rows, self.title_rows + 1):
                pass
            batch = list(islice(rows, BATCH_ROWS))
            row_number = self.title_rows + 2
            table.decimal_comma = self._has_decimal_commas(batch)
            header = self.header
            quoted = 0
            while batch:
                following = list(islice(rows, BATCH_ROWS))
                if lines.quotes:
                    is_open = not following and lines.quotes % 2  # so the last cell holds the rest of the file
                    quoted += self._count_quoted_rows(batch[:-1], len(header))
                    quoted += self._count_quoted_rows(batch[-1:], None if is_open else len(header))
                previous_row = batch[-2] if len(batch) > 1 else header
                if not following and not lines.is_terminated and _is_cut(batch[-1], previous_row):
                    table.note_cut_last_line()
                    batch.pop()
                header = _add_rows(table, header, batch, row_number)
                row_number += len(batch)
                batch = following
        except csv.Error as error:
            raise DamagedFileError(f"its table cannot be parsed ({error})") from error
        if quoted:
            table.unread.append(f"a stray quote turns {quoted:,} {'row' if quoted == 1 else 'rows'} into one cell")

    def _count_quoted_rows(self, rows: list[list[str]], width: int | None) -> int:
        """Counts the lines within cells that look like rows of this width, or of any. A cell may also hold text."""
        cells = (cell for cell in chain.from_iterable(rows) if "\n" in cell)
        lines = (line.split(self.separator) for cell in cells for line in cell.split("\n")[1:])
        return sum(width in (None, len(line)) and any(map(_is_number, line)) for line in lines)

    def _has_decimal_commas(self, rows: list[list[str]]) -> bool:
        cells = [cell.strip() for row in rows[:MAX_TITLE_ROWS] for cell in row]
        marks = Counter(found[1] for cell in cells if (found := _FRACTION.fullmatch(cell)))
        if marks:
            return marks[","] > marks["."]
        # Every number reads both ways, like 2,345. A loss is not in the thousands.
        losses = [
            cell for row in rows for name, cell in zip(self.header, row, strict=False) if column_names.is_loss(name)
        ]
        return any("," in cell and _is_number(cell) for cell in losses)


def _add_rows(table: Table, header: list[str], rows: list[list[str]], first: int) -> list[str]:
    """Adds rows, and returns the header in force afterwards: a resumed run may write one with other columns."""
    start = 0
    if not set(filter(None, header)).isdisjoint(chain.from_iterable(rows)):
        for stop in [index for index, row in enumerate(rows) if _is_another_header(row, header)]:
            _add_padded(table, header, rows[start:stop], first + start)
            header = _header(rows[stop])
            start = stop + 1
    _add_padded(table, header, rows[start:], first + start)
    return header


def _is_another_header(row: list[str], header: list[str]) -> bool:
    shared = {cell.strip() for cell in row}.intersection(filter(None, header))
    return len(shared) > 1 and not any(map(_is_number, row))


def _add_padded(table: Table, header: list[str], rows: list[list[str]], first: int) -> None:
    """Adds rows, each padded to the width of the header. `first` is the first one's number, for messages."""
    width = len(header)
    if set(map(len, rows)) != {width}:
        for row_number, row in enumerate(rows, first):
            if any(map(str.strip, row[width:])) and any(map(_is_number, row)) and not row[0].startswith("#"):
                raise DamagedFileError(f"row {row_number:,} has {len(row):,} cells, but the header has {width:,}")
        rows = [(row + [""] * width)[:width] for row in rows if row and not row[0].startswith("#")]
    table.add_columns(dict(zip(header, zip(*rows, strict=True), strict=False)))


class _Lines:
    """Iterates over lines, and notes what a CSV reader hides: its quotes, and whether the last has its line break."""

    def __init__(self, text: TextIO, table: Table) -> None:
        self._blocks = line_blocks(text, table.unread)
        self.is_terminated = True
        self.quotes = 0

    def __iter__(self) -> Iterator[str]:
        for block in filter(None, self._blocks):
            self.is_terminated = block.endswith("\n")
            self.quotes += block.count('"')
            yield from io.StringIO(block)


def find_layout(head: str) -> Layout | None:
    """Tries each separator on each of the first rows, and takes the likeliest header that numbers follow."""
    best: tuple[tuple[int, ...], Layout] | None = None
    for separator in _SEPARATORS:
        rows: list[list[str]] = []
        with suppress(csv.Error):
            rows.extend(islice(_rows(head.split("\n"), separator), MAX_TITLE_ROWS))
        filled = [(index, row, any(map(_is_number, row))) for index, row in enumerate(rows) if "".join(row).strip()]
        for position, (index, row, has_numbers) in enumerate(filled):
            # A row of units or of dashes may lie between the two.
            data = next((row for _, row, has_numbers in filled[position + 1 : position + 4] if has_numbers), None)
            if has_numbers or data is None:
                continue
            follows_rows = best and any(numbers for at, _, numbers in filled[:position] if at > best[1].title_rows)
            if best and follows_rows and best[1].separator == separator and _is_another_header(row, best[1].header):
                continue  # a resumed run's, and the rows above it count too
            header = _header(row)
            names = [name for name in header if ": " not in name]  # that would be a printed line
            known = len(column_names.step_columns(names)) + sum(
                column_names.is_loss(n) or column_names.is_epoch(n) for n in names
            )
            score = (known > 0, len(row) == len(data), sum(map(_is_number, data)), known, index)
            if best is None or score > best[0]:
                below = [_fits(cells, header, separator) for _, cells, _ in filled[position + 1 :]]
                best = score, Layout(separator, index, header, known > 1, fit=sum(below) / len(below))
    return best[1] if best else None


def _fits(row: list[str], header: list[str], separator: str) -> bool:
    """Whether a row has numbers below the header. Spaces also part a sentence, so then most cells must be numbers."""
    if separator == " ":
        return len(row) == len(header) and 2 * sum(map(_is_number, row)) > len(row)
    return any(map(_is_number, row))


def _rows(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    if separator == " ":
        return map(str.split, lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _header(row: list[str]) -> list[str]:
    """Returns a row as distinct column names. A name that repeats gets a prime."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in (cell.strip().lstrip("# ") for cell in row):
        seen[name] += 1
        distinct.append(name + "'" * (seen[name] - 1) if name else "")
    return distinct


def _is_number(cell: str) -> bool:
    try:
        return number(cell) is not None
    except ValueError:
        return False


def _is_cut(row: list[str], previous: list[str]) -> bool:
    """Whether a last row looks cut off. Many whole files lack a final line break, so that alone does not tell."""
    if len(row) < len(previous):
        return True
    if not previous:
        return False
    last, above = row[-1].strip().lower(), previous[-1].lower()
    lost_exponent = "e-" in above and re.fullmatch(r"[1-9][\d.,]*", last)
    return bool(
        lost_exponent
        or (above and not last and not any(row[1:]))
        or re.fullmatch(r"-|-?[\d.,]*([.,]|\de[-+]?|\de-0)", last)
    )
