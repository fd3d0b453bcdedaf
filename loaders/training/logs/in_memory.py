"""Reads a log that is in memory: rows, a data frame, a mapping of lists, or a list of losses.

Neither pandas nor torch is imported.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import chain
from numbers import Real
from typing import Any

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs.assemble import log_of_table
from tfdebug.loaders.training.logs.cells import is_pandas_na
from tfdebug.loaders.training.logs.log import Log, LogChoice
from tfdebug.loaders.training.logs.table import Table
from tfdebug.loaders.types import type_phrase

Columns = dict[str, list[Any]]

_TAKEN = "a path, a pandas data frame, a mapping of lists, a list of losses, or a list of dicts such as log_history"


def log_in_memory(source: Any, choice: LogChoice) -> Log:
    """Reads whatever holds a log. A source without rows is an error, and so is one with several runs."""
    table = Table(choice.run)
    origin = _fill(table, source, choice.loss or "loss")
    if choice.run is None and (several := table.run_column.several_runs(table.length)):
        raise TfdebugError(f"{origin}: {several}, or drop the column if they are one resumed run")
    log = log_of_table(table, choice.loss, origin) if table.length else Log()
    if not log.metrics:
        raise TfdebugError("the log is empty: its rows hold no metric")
    return log


def _refusal(given: str) -> TfdebugError:
    return TfdebugError(f"a log must be {_TAKEN}; got {given}")


def _fill(table: Table, source: Any, loss: str) -> str:
    """Puts the source into the table, and returns what messages call it. `loss` is the name for bare losses."""
    pandas = sys.modules.get("pandas")
    is_frame = pandas is not None and isinstance(source, pandas.DataFrame | pandas.Series)
    if is_frame and not (source.ndim == 1 and isinstance(next(iter(source), None), Mapping)):
        table.may_be_padded = table.came_as_columns = True
        table.add_columns(_frame_columns(source, loss))
        return "the data frame"
    if isinstance(source, Mapping):
        table.may_be_padded = table.came_as_columns = True
        table.add_columns(_mapping_columns(source))
        return "the mapping"
    if not _is_list_like(source):
        raise _refusal(type_phrase(source))
    items = iter(source.tolist() if hasattr(source, "tolist") else source)
    first: Any = next(items, {})
    if isinstance(first, Mapping):  # rows are streamed, since there may be millions
        table.add_rows(_checked_rows(chain([first] if first else [], items), source, table))
        return "the rows"
    losses = [first, *items]
    for each in losses:
        if not (each is None or is_pandas_na(each) or _is_number(each)):
            raise _refusal(f"{type_phrase(source)} that holds {type_phrase(each)}")
    table.add_columns({loss: losses})
    return "the losses"


def _checked_rows(rows: Iterable[Any], source: object, table: Table) -> Iterator[Mapping[str, object]]:
    """Yields the rows. They may be a data frame's, and so be padded, only if all have the same keys."""
    keys = None
    for row in rows:
        if not isinstance(row, Mapping):
            raise _refusal(f"{type_phrase(source)} that holds both dicts and {type_phrase(row)}")
        if keys is None:
            keys, table.may_be_padded = set(row), True
        elif table.may_be_padded and row.keys() != keys:
            table.may_be_padded = False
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


def _frame_columns(frame: Any, loss: str) -> Columns:
    """Returns the columns of a data frame or a series, and its index if that has a name such as `step`."""
    if frame.ndim == 1:
        frame = frame.to_frame(frame.name if isinstance(frame.name, str) else loss)
    levels = [(name, frame.index.get_level_values(at)) for at, name in enumerate(frame.index.names) if name is not None]
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise TfdebugError(f"the data frame has several columns named {repeated!r}; keep one, or rename them")
    return {_column_name(label): cells.tolist() for label, cells in [*levels, *frame.items()]}


def _column_name(label: object) -> str:
    return "/".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)


def _mapping_columns(mapping: Mapping[Any, Any]) -> Columns:
    """Returns those of a mapping's lists that are not empty."""
    columns: Columns = {}
    for name, cells in mapping.items():
        if not _is_list_like(cells):
            raise _refusal(f"a mapping whose {name!r} is {type_phrase(cells)}")
        columns[_column_name(name)] = cells.tolist() if hasattr(cells, "tolist") else list(cells)
    columns = {name: cells for name, cells in columns.items() if cells}
    if len(lengths := {len(cells): name for name, cells in columns.items()}) > 1:
        sizes = " and ".join(f"{lengths[size]!r} has {size:,}" for size in (max(lengths), min(lengths)))
        raise TfdebugError(
            f"the lists of a log must be equally long, but {sizes}; put None where a metric was not logged"
        )
    return columns
