"""Pivots a table that has one row for each value, such as `step,key,value`, into a column for each metric."""

import sys
from array import array
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from numpy.typing import NDArray

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs import column_names
from tfdebug.loaders.training.logs.cells import numbers
from tfdebug.loaders.training.logs.run_choice import NamedRun, choice_remarks, matching_runs

PHASE_COLUMNS = ("split", "phase", "mode", "stage")

MAX_SERIES = 100_000
"""Pairs of a run and a metric. A sweep of 1,000 runs has fewer, and a table with more is a data set."""

# Each list is in the order of preference.
_NAMES = ("metric", "metricname", "metrickey", "key", "tag", "variable", "name")
_VALUES = ("value", "metricvalue", "val")
_RUN_NAMES = ("runname", "run", "dirname", "name")
_RUN_IDS = ("runid", "runuuid")
_TIMES = ("timestamp", "walltime", "time")

_MILLISECONDS_FROM = 1e11
"""A date above this is in milliseconds, as MLflow's are. In seconds it would lie in the sixth millennium."""
_MIN_STEPLESS_LOSSES = 3
"""How many losses without a step are a lost curve. One or two are final scores."""
_NUMBER, _BLANK, _TEXT = 0, 1, 2

Floats = NDArray[np.float64]
Rows = NDArray[np.int64]


class LongLayout(Struct, frozen=True):
    """The names of a long table's columns, by what they hold."""

    name: str
    value: str
    step: str
    """The column that orders the rows: a step, or else an epoch."""
    epoch: str | None
    time: str | None
    phase: str | None
    run: str | None
    run_id: str | None
    is_nan: str | None
    """The flag in a dump of MLflow's table, beside which the value is 0."""

    def fits(self, columns: Mapping[str, Sequence[Any]], decimal_comma: bool) -> bool:
        """Whether the cells bear the names out. A wide table may also have a `name`, and a critic's `value`."""
        if not numbers(columns[self.name], decimal_comma)[2]:
            return False
        if column_names.words(self.name) not in (("name",), ("tag",)):
            return True
        known = astuple(self)
        others = (cells for name, cells in columns.items() if not (name in known or column_names.is_bookkeeping(name)))
        measured = (numbers(cells, decimal_comma)[1] for cells in others)
        return all(np.array_equal(values, np.round(values)) for values in measured)  # such as a seed or a rank


class PivotedColumn(Struct):
    """A column of the wide table."""

    name: str
    rows: Rows
    values: Floats
    blank_rows: Rows | None = None
    text_rows: Rows | None = None


@lru_cache(maxsize=256)
def long_layout(header: tuple[str, ...]) -> LongLayout | None:
    """Returns the layout if these are the columns of a long table. One with a column of losses is none."""
    free = {"".join(column_names.words(name)): name for name in reversed(header)}

    def take(choices: Sequence[str]) -> str | None:
        return next((free.pop(word) for word in choices if word in free), None)

    name, value = take(_NAMES), take(_VALUES)
    if name is None or value is None or any(map(column_names.is_loss, header)):
        return None
    epochs = list(filter(column_names.is_epoch, header))
    steps = [*column_names.step_columns(header), *filter(column_names.is_batch_index, header), *epochs]
    if not steps:
        return None
    epoch = next((each for each in epochs if each != steps[0]), None)
    others = map(take, (_TIMES, PHASE_COLUMNS, _RUN_NAMES, _RUN_IDS, ("isnan",)))
    return LongLayout(name, value, steps[0], epoch, *others)


class _Run(NamedRun, kw_only=True):
    """A run of the table."""

    series: dict[str, int]
    """The number of each of its metrics."""


class LongRows:
    """Collects the rows of a long table, and then gives one run's as the columns of a wide one."""

    def __init__(self, layout: LongLayout) -> None:
        self.layout = layout
        self.run: str | None = None
        self.length = 0
        """The number of rows of the wide table, once `pivot` has started."""
        self._runs: dict[tuple[str, str], _Run] = {}
        self._labels: dict[tuple[str, ...], int] = {}
        self._series, self._kinds = array("i"), array("b")
        self._values, self._steps, self._epochs, self._times = array("d"), array("d"), array("d"), array("d")

    def add(self, layout: LongLayout, columns: Mapping[str, Sequence[Any]], decimal_comma: bool) -> None:
        """Adds rows. JSON rows may differ in their keys, and so in their layout."""
        count = len(columns[layout.name])

        def parsed(name: str | None) -> tuple[Floats, NDArray[np.int8]]:
            values, kinds = np.full(count, np.nan), np.full(count, _BLANK, np.int8)
            if name is not None:
                present, found, texts = numbers(columns[name], decimal_comma)
                values[present], kinds[present], kinds[texts] = found, _NUMBER, _TEXT
            return values, kinds

        labels = (
            repeat("", count) if name is None else ("" if cell is None else str(cell) for cell in columns[name])
            for name in (layout.name, layout.phase, layout.run, layout.run_id)
        )
        self._series.extend(map(self._number_of, zip(*labels, strict=True)))
        values, kinds = parsed(layout.value)
        if layout.is_nan:
            values[np.abs(values) == sys.float_info.max] *= np.inf
            values[[str(flag).casefold() in ("1", "1.0", "true", "t") for flag in columns[layout.is_nan]]] = np.nan
        self._values.frombytes(values.tobytes())
        self._kinds.frombytes(kinds.tobytes())
        self._steps.frombytes(parsed(layout.step)[0].tobytes())
        if self.layout.epoch:
            self._epochs.frombytes(parsed(layout.epoch)[0].tobytes())
        if self.layout.time:
            times = parsed(layout.time)[0]
            self._times.frombytes(np.where(times > _MILLISECONDS_FROM, times / 1000, times).tobytes())

    def _number_of(self, labels: tuple[str, ...]) -> int:
        """Returns the number of the series to which a row's metric, phase, run and run id belong."""
        if (number := self._labels.get(labels)) is not None:
            return number
        if len(self._labels) == MAX_SERIES:
            return -1
        metric, phase, name, run_id = map(str.strip, labels)
        parent, _, leaf = name.rpartition("/")
        if column_names.is_phase(leaf):  # TensorBoard's exports call Keras's two subfolders runs.
            name, phase = parent, leaf
        if column_names.is_phase(phase) and column_names.is_held_out(phase) and not column_names.is_held_out(metric):
            metric = f"{phase}/{metric}"
        run = self._runs.setdefault(
            (name, run_id), _Run(name=name or run_id, aliases=(run_id,) if run_id else (), series={})
        )
        self._labels[labels] = run.series.setdefault(metric, len(self._labels))
        return self._labels[labels]

    def pivot(self, wanted: str | None, origin: str, remarks: list[str], unread: list[str]) -> Iterator[PivotedColumn]:
        """Yields the columns of the run that `wanted` names, or of the newest."""
        series = np.frombuffer(self._series, np.int32)
        if (series < 0).any():
            raise TfdebugError(f"{origin}: past the limit of {MAX_SERIES:,} metrics, counted over all its runs")
        order = np.argsort(series, kind="stable")
        places = np.split(order, np.cumsum(np.bincount(series, minlength=len(self._labels)))[:-1])
        if (run := self._choose_run(places, wanted, origin, remarks)) is None:
            return
        self.run = run.name or None
        metrics = self._with_steps({name: places[number] for name, number in run.series.items()}, remarks, unread)
        if metrics:
            yield from self._columns(metrics)

    def _choose_run(self, places: list[Rows], wanted: str | None, origin: str, remarks: list[str]) -> _Run | None:
        """Returns the run, of those that hold a number. Without dates, the last to appear is taken for the newest."""
        kinds, times = np.frombuffer(self._kinds, np.int8), np.frombuffer(self._times)
        runs = []
        for run in self._runs.values():
            run.series = {name: at for name, at in run.series.items() if (kinds[places[at]] == _NUMBER).any()}
            if run.series:
                runs.append(run)
                if len(times):
                    first = min(np.nan_to_num(times[places[at]], nan=np.inf).min() for at in run.series.values())
                    run.started = float(first) if first < sys.float_info.max else 0.0
        if not runs:
            return None
        run = matching_runs(runs, wanted, origin)[0]
        remarks += choice_remarks(run, runs, wanted, "the newest" if run.started else "the last in the table")
        return run

    def _with_steps(self, metrics: dict[str, Rows], remarks: list[str], unread: list[str]) -> dict[str, Rows]:
        """Returns the places of each metric's rows that have a step, and accounts for the others."""
        steps, values = np.frombuffer(self._steps), np.frombuffer(self._values)
        kinds = np.frombuffer(self._kinds, np.int8)
        kept, passed_over = {}, 0
        for name, places in metrics.items():
            has_step = np.isfinite(steps[places])
            lost = values[places[~has_step & (kinds[places] == _NUMBER)]]
            if not np.isfinite(lost).all() or (column_names.is_loss(name) and len(lost) >= _MIN_STEPLESS_LOSSES):
                unread.append(f"{name!r} has no step in {len(lost):,} {'row' if len(lost) == 1 else 'rows'}")
            else:
                passed_over += len(lost)
            if not name:
                unread.append(f"{len(places):,} {'row has' if len(places) == 1 else 'rows have'} a value and no name")
            elif has_step.any():
                kept[name] = places if has_step.all() else places[has_step]
        if passed_over:
            remarks.append(f"Rows with a value and no step were skipped: {passed_over:,}.")
        if any(len(places) > 1 for places in kept.values()) and not any(steps[at].any() for at in kept.values()):
            remarks.append("Every step is 0, so each metric's values are numbered from 1.")
            for places in kept.values():
                steps[places] = np.arange(1, len(places) + 1)
        return kept

    def _columns(self, metrics: dict[str, Rows]) -> Iterator[PivotedColumn]:
        """Yields the wide table, in which the values of one step share a row."""
        values, kinds = np.frombuffer(self._values), np.frombuffer(self._kinds, np.int8)
        leader = max(metrics, key=lambda name: (len(metrics[name]), column_names.is_loss(name)))
        epoch_values = np.unique(np.nan_to_num(np.frombuffer(self._epochs)))
        keys = self._keys(metrics[leader], epoch_values)
        others = (self._keys(places, epoch_values) for places in metrics.values())
        keys = np.unique(np.concatenate([keys, *(each for each in others if not np.array_equal(each, keys))]))
        self.length = len(keys)
        every_row = np.arange(len(keys))
        epochs = np.full(len(keys) if self.layout.epoch else 0, np.nan)
        for name, places in metrics.items():
            rows, kind = np.searchsorted(keys, self._keys(places, epoch_values)), kinds[places]
            if self.layout.epoch:
                epochs[rows] = np.frombuffer(self._epochs)[places]
            if name == leader and self.layout.time:
                yield _known(self.layout.time, rows, np.frombuffer(self._times)[places])
            if name not in (self.layout.step, self.layout.epoch, self.layout.time):
                filled = rows[kind == _NUMBER]
                blank = np.setdiff1d(rows[kind == _BLANK], filled) if (kind == _BLANK).any() else None
                yield PivotedColumn(name, filled, values[places[kind == _NUMBER]], blank, rows[kind == _TEXT])
        yield PivotedColumn(self.layout.step, every_row, keys.imag.copy())
        if self.layout.epoch:
            yield _known(self.layout.epoch, every_row, epochs)

    def _keys(self, places: Rows, epoch_values: Floats) -> NDArray[np.complex128]:
        """Returns what orders a metric's rows in the wide table: the resume and the epoch, and then the step.

        The two are the parts of a complex number, which NumPy sorts in that order. The table may be sorted by metric,
        so each metric counts its own resumes. It counts them from the end, since a rare one may have missed some.
        """
        keys = np.zeros(len(places), np.complex128)
        keys.imag = np.frombuffer(self._steps)[places]
        if self.layout.epoch:
            keys.real = np.searchsorted(epoch_values, np.nan_to_num(np.frombuffer(self._epochs)[places]))
        resumes = np.cumsum(np.append(False, keys[1:] < keys[:-1]))
        keys.real += (resumes - resumes[-1]) * max(len(epoch_values), 1)
        return keys


def _known(name: str, rows: Rows, values: Floats) -> PivotedColumn:
    is_known = ~np.isnan(values)
    return PivotedColumn(name, rows[is_known], values[is_known])
