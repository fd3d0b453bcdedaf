"""Rows gathered into sparse numeric columns, a batch at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress, islice
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.loaders.limits import MAX_DEPTH
from tfdebug.loaders.training.logs import column_names
from tfdebug.loaders.training.logs.cells import numbers
from tfdebug.loaders.training.logs.chart_export import exported_run
from tfdebug.loaders.training.logs.long_table import PHASE_COLUMNS, LongLayout, LongRows, long_layout
from tfdebug.loaders.training.logs.run_column import RunColumn

BATCH_ROWS = 4096
"""The number of rows that are Python objects at a time."""

_MAX_TEXT_CELLS = 1000
"""A column that starts with this many cells of text and no number is not parsed any further."""

Rows = NDArray[np.int64]


class Column(Struct):
    """The rows of a column that hold a number, and those numbers."""

    rows: Rows
    values: NDArray[np.float64]


class Table:
    """Collects a log's rows as numeric columns, with remarks on what was left out.

    Rows that each hold one metric's name and value are pivoted.
    """

    def __init__(self, run: str | None = None) -> None:
        self.run = run
        """The run to keep, of a table that names its runs. After `take_columns`, the one that was kept."""
        self.length = 0
        self.remarks: list[str] = []
        self.unread: list[str] = []
        """The rows that were lost, which cost the pass where a remark does not."""
        self.resumed_rows: list[int] = []
        """The rows before which the log says that the job was resumed."""
        self.decimal_comma = False
        self.may_be_padded = False
        """Whether NaN may also stand where nothing was logged, as it does in a data frame."""
        self.came_as_columns = False
        """Whether it is a data frame or a mapping of lists, in which every column has a cell in every row."""
        self.run_column = RunColumn()
        self._parts: dict[str, list[Column]] = defaultdict(list)
        self._text_rows: dict[str, list[int]] = defaultdict(list)
        self._blanks: dict[str, list[tuple[Rows, NDArray[np.uint8]]]] = defaultdict(list)
        self._layouts: dict[tuple[str, ...], LongLayout | None] = {}
        self._long: LongRows | None = None

    def add_rows(self, rows: Iterable[Mapping[Any, Any]]) -> None:
        rows = iter(rows)
        while batch := list(islice(rows, BATCH_ROWS)):
            rows_by_keys: dict[tuple[Any, ...], list[int]] = defaultdict(list)
            for index, keys in enumerate(map(tuple, batch)):
                rows_by_keys[keys].append(index)
            for keys, indices in rows_by_keys.items():
                columns = zip(*[batch[index].values() for index in indices], strict=True)
                flat = (leaf for key, cells in zip(keys, columns, strict=True) for leaf in _flatten(str(key), cells))
                self._add(dict(flat), self.length + np.array(indices))
            self.length += len(batch)

    def add_columns(self, columns: Mapping[str, Sequence[Any]]) -> None:
        """Adds rows that are given as columns of one length."""
        count = max(map(len, columns.values()), default=0)
        self._add(columns, self.length + np.arange(count))
        self.length += count

    def has(self, name: str) -> bool:
        return name in self._parts

    def set_column(self, name: str, rows: NDArray[np.int64], values: NDArray[np.float64]) -> None:
        self._parts[name] = [Column(rows, values)]

    def _add(self, columns: Mapping[str, Sequence[Any]], rows: NDArray[np.int64]) -> None:
        if layout := self._long_layout(columns):
            self._long = self._long or LongRows(layout)
            self._long.add(layout, columns, self.decimal_comma)
            return
        if (is_wanted := self.run_column.rows_of(self.run, columns)) is not None:
            columns = {name: list(compress(cells, is_wanted)) for name, cells in columns.items()}
            rows = rows[is_wanted]
        phases = next((cells for name, cells in columns.items() if name.casefold() in PHASE_COLUMNS), None)
        if phases is None:
            for name, cells in columns.items():
                self._add_cells(name, cells, rows)
            return
        # Where a column tells training rows from validation rows, their losses are two metrics.
        labels = [str(phase) for phase in phases]
        prefixes = {
            label: f"{label}/"
            for label in set(labels)
            if column_names.is_phase(label) and column_names.is_held_out(label)
        }
        row_prefixes = np.array([prefixes.get(label, "") for label in labels])
        for prefix in np.unique(row_prefixes).tolist():
            chosen = row_prefixes == prefix
            for name, cells in columns.items():
                is_shared = (
                    column_names.is_bookkeeping(name) or column_names.is_epoch(name) or column_names.is_held_out(name)
                )
                self._add_cells(name if is_shared else prefix + name, list(compress(cells, chosen)), rows[chosen])

    def _long_layout(self, columns: Mapping[str, Sequence[Any]]) -> LongLayout | None:
        """Returns the layout of rows that each hold one metric. The first rows with these columns decide for all."""
        header = tuple(columns)
        if header not in self._layouts:
            if (layout := long_layout(header)) is None:
                return None
            self._layouts[header] = layout if layout.fits(columns, self.decimal_comma) else None
        return self._layouts[header]

    def _add_cells(self, name: str, cells: Sequence[Any], rows: NDArray[np.int64]) -> None:
        name = name.strip()
        if len(self._text_rows[name]) >= _MAX_TEXT_CELLS and name not in self._parts:
            return
        present, values, others = numbers(cells, self.decimal_comma)
        if others:  # a resumed run may write its header again
            texts = [index for index in others if not (isinstance(cells[index], str) and cells[index] == name)]
            self._text_rows[name] += rows[texts].tolist()
        if len(values) + len(others) < len(rows):
            is_blank = ~present
            is_blank[others] = False
            self._blanks[name].append((rows, np.packbits(is_blank)))
        if len(values):
            self._parts[name].append(Column(rows if len(values) == len(rows) else rows[present], values))

    def text_columns(self) -> set[str]:
        return {name for name, rows in self._text_rows.items() if rows}

    def text_rows(self, name: str) -> Rows:
        """Returns the rows in which a column holds something that is no number."""
        return np.array(self._text_rows[name], np.int64)

    def blank_rows(self, name: str) -> Rows:
        """Returns the rows that have this column, and leave it empty or `null`."""
        parts = [rows[np.unpackbits(bits, count=len(rows)).view(np.bool_)] for rows, bits in self._blanks[name]]
        return np.concatenate([np.empty(0, np.int64), *parts])

    def note_dropped_lines(self, count: int, first: int | None = None) -> None:
        """Notes lines that hold a part of a row. `first` is the number of the first, if that is known."""
        lines = "1 line is" if count == 1 else f"{count:,} lines are"
        self.unread.append(f"{lines} cut off or malformed" + (f", from line {first:,} on" if first else ""))

    def note_cut_last_line(self) -> None:
        self.remarks.append("The last line is cut off, and was skipped.")

    def take_columns(self, origin: str = "the table", loss: str | None = None) -> dict[str, Column]:
        """Empties the table, and returns one run's columns that hold more numbers than text.

        `origin` names the table in messages. `loss` is the column that was asked for, whose name may include its run.
        """
        if self._long:
            self._pivot(self._long, origin)
            self._long = None
        elif self.run_column.chosen(self.run, origin, self.remarks) is None:
            if several := self.run_column.several_runs(self.length):
                self.remarks.append(f"All rows were read as one run, but {several}.")
            self._keep_exported_run(origin, loss)
        columns = {}
        for name in list(self._parts):
            parts = self._parts.pop(name)
            rows = np.concatenate([part.rows for part in parts])
            values = np.concatenate([part.values for part in parts])
            count = np.count_nonzero(~np.isnan(values)) if self.may_be_padded else len(rows)
            if (texts := len(self._text_rows[name])) > count:
                continue
            if texts:
                self.remarks.append(f"Cells of {name!r} that hold no number were skipped: {texts:,}.")
            order = np.argsort(rows, kind="stable")
            columns[name] = Column(rows[order], values[order])
        return columns

    def _pivot(self, long: LongRows, origin: str) -> None:
        """Turns the long rows into wide ones, which follow any that the table already has."""
        first = self.length if self._parts or self.text_columns() else 0
        for column in long.pivot(self.run, origin, self.remarks, self.unread):
            if len(column.rows):
                self._parts[column.name].append(Column(first + column.rows, column.values))
            if column.text_rows is not None:
                self._text_rows[column.name] += (first + column.text_rows).tolist()
            if column.blank_rows is not None:
                self._set_blanks(column.name, np.append(self.blank_rows(column.name), first + column.blank_rows))
        self.run, self.length = long.run, first + long.length

    def _keep_exported_run(self, origin: str, loss: str | None) -> None:
        self.run = exported_run(self._parts, self.run, loss, origin, self.remarks)
        others = [name for name in self._parts if self.run and column_names.run_of(name) not in ("", self.run)]
        if not others:
            return
        is_anothers = np.zeros(self.length, np.bool_)
        for name in others:
            for part in self._parts.pop(name):
                is_anothers[part.rows[~self._is_padding(part)]] = True
        for name in self._parts:  # A run is blank where only another logged, and that is no NaN.
            rows = self.blank_rows(name)
            self._set_blanks(name, rows[~is_anothers[rows]])
            for part in self._parts[name]:
                is_kept = ~(self._is_padding(part) & is_anothers[part.rows])
                part.rows, part.values = part.rows[is_kept], part.values[is_kept]

    def _is_padding(self, part: Column) -> NDArray[np.bool_]:
        """Returns a mask of the cells that may be padding."""
        return np.isnan(part.values) & self.may_be_padded

    def _set_blanks(self, name: str, rows: Rows) -> None:
        self._blanks[name] = [(rows, np.packbits(np.ones(len(rows), np.bool_)))]


def _flatten(name: str, cells: Sequence[Any], depth: int = 0) -> Iterator[tuple[str, Sequence[Any]]]:
    """Turns `{"train": {"loss": 1}}` into the column `train/loss`."""
    if depth == MAX_DEPTH or dict not in map(type, cells):
        yield name, cells
        return
    nested = [cell if type(cell) is dict else {} for cell in cells]
    yield name, [None if type(cell) is dict else cell for cell in cells]
    for key in dict.fromkeys(key for cell in nested for key in cell):
        yield from _flatten(f"{name}/{key}", [cell.get(key) for cell in nested], depth + 1)
