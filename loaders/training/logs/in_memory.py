"""Reads a log that is in memory: rows, a data frame, a mapping of lists, or a list of losses.

Neither pandas nor torch is imported.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import chain
from numbers import Real
from typing import Any

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs import column_names
from tfdebug.loaders.training.logs.assemble import log_of_table
from tfdebug.loaders.training.logs.blank_losses import MIN_BLANKS
from tfdebug.loaders.training.logs.load import log_from_rows
from tfdebug.loaders.training.logs.log import Log, LogChoice
from tfdebug.loaders.training.logs.table import Table
from tfdebug.loaders.types import type_phrase

Columns = dict[str, list[Any]]

_TAKEN = "a path, a pandas data frame, a mapping of lists, a list of losses, or a list of dicts such as log_history"
_NAN = float("nan")


def log_in_memory(source: Any, choice: LogChoice) -> Log:
    """Reads whatever holds a log. A source without rows is an error."""
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(source, pandas.DataFrame | pandas.Series):
        log = _log_of_columns(_frame_columns(source, choice), choice, "the data frame")
    elif isinstance(source, Mapping):
        log = _log_of_columns(_mapping_columns(source, choice), choice, "the mapping")
    else:
        log = _log_of_items(source, choice)
    if not log.metrics:
        raise TfdebugError("the log is empty: its rows hold no metric")
    return log


def _refusal(given: str) -> TfdebugError:
    return TfdebugError(f"a log must be {_TAKEN}; got {given}")


def _log_of_columns(columns: Columns, choice: LogChoice, origin: str) -> Log:
    table = Table(choice.run)
    table.add_columns(columns)
    return log_of_table(table, choice.loss, origin) if table.length else Log()


def _log_of_items(source: Any, choice: LogChoice) -> Log:
    """Reads rows or bare losses, by what the first item is. Rows are streamed, since there may be millions."""
    if not _is_list_like(source):
        raise _refusal(type_phrase(source))
    items = iter(source.tolist() if hasattr(source, "tolist") else source)
    first: Any = next(items, {})
    if isinstance(first, Mapping):
        return log_from_rows(_checked_rows(chain([first] if first else [], items), source), choice)
    losses = [first, *items]
    for loss in losses:
        if not (loss is None or _is_number(loss)):
            raise _refusal(f"{type_phrase(source)} that holds {type_phrase(loss)}")
    return _log_of_columns({choice.loss or "loss": losses}, choice, "the losses")


def _checked_rows(rows: Iterable[Any], source: object) -> Iterator[Mapping[str, object]]:
    for row in rows:
        if not isinstance(row, Mapping):
            raise _refusal(f"{type_phrase(source)} that holds both dicts and {type_phrase(row)}")
        yield row


def _is_list_like(value: Any) -> bool:
    """Whether a value holds items in order. An array must have one axis."""
    is_ordered = isinstance(value, Iterable) and not isinstance(value, str | bytes | bytearray | Set | Mapping)
    return is_ordered and getattr(value, "ndim", 1) == 1


def _is_number(value: Any) -> bool:
    """Whether a value is a number, or an array or a tensor that holds just one."""
    if isinstance(value, float | Real):
        return not isinstance(value, bool)
    return hasattr(value, "item") and hasattr(value, "shape") and all(size == 1 for size in value.shape)


def _frame_columns(frame: Any, choice: LogChoice) -> Columns:
    """Returns the columns of a data frame or a series, and its index if that has a name such as `step`."""
    if frame.ndim == 1:
        frame = frame.to_frame(frame.name if isinstance(frame.name, str) else choice.loss or "loss")
    levels = [(name, frame.index.get_level_values(at)) for at, name in enumerate(frame.index.names) if name is not None]
    columns: Columns = {}
    for label, cells in [*levels, *frame.items()]:
        name = "/".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)
        columns[name] = [None if blank else cell for cell, blank in zip(cells.tolist(), cells.isna(), strict=True)]
    return _with_early_nan(columns, choice)


def _mapping_columns(mapping: Mapping[Any, Any], choice: LogChoice) -> Columns:
    """Returns a mapping's lists. A NaN is a logged value, unless some list is padded with NaN as a data frame's are."""
    columns: Columns = {}
    for name, cells in mapping.items():
        if not _is_list_like(cells):
            raise _refusal(f"a mapping whose {name!r} is {type_phrase(cells)}")
        columns[str(name)] = cells.tolist() if hasattr(cells, "tolist") else list(cells)
    columns = {name: cells for name, cells in columns.items() if cells}
    if len(lengths := {len(cells): name for name, cells in columns.items()}) > 1:
        sizes = " and ".join(f"{lengths[size]!r} has {size:,}" for size in (max(lengths), min(lengths)))
        raise TfdebugError(
            f"the lists of a log must be equally long, but {sizes}; put None where a metric was not logged"
        )
    others = (cells for name, cells in columns.items() if not _is_training_loss(name, choice))
    if not any(_is_nan(cells[0]) and not all(map(_is_nan, cells)) for cells in others):
        return columns
    blanked = {name: [None if _is_nan(cell) else cell for cell in cells] for name, cells in columns.items()}
    return _with_early_nan(blanked, choice)


def _is_nan(cell: Any) -> bool:
    return isinstance(cell, float) and cell != cell


def _is_training_loss(name: str, choice: LogChoice) -> bool:
    return name == choice.loss if choice.loss else column_names.is_loss(name) and not column_names.is_held_out(name)


def _with_early_nan(columns: Columns, choice: LogChoice) -> Columns:
    """Puts NaN back into a loss that was NaN from its first or second step on.

    `blank_losses` tells any later NaN from a loss that was not logged, by the pace of the losses before it.
    """
    losses = [name for name in columns if _is_training_loss(name, choice)]
    logged = {name: [row for row, cell in enumerate(columns[name]) if cell is not None] for name in losses}
    if any(len(rows) > 1 for rows in logged.values()):
        return columns
    evaluations = [cells for name, cells in columns.items() if column_names.is_held_out(name)]
    for name, rows in logged.items():
        later = range(rows[0] + 1 if rows else 0, len(columns[name]))
        if len(due := [row for row in later if all(cells[row] is None for cells in evaluations)]) >= MIN_BLANKS:
            for row in due:
                columns[name][row] = _NAN
    return columns
