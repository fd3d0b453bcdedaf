"""Picks one run from a table that has a column for each metric, and one more that names each row's run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs import column_names
from tfdebug.loaders.training.logs.run_choice import NamedRun, choice_remarks, listed_runs, matching_runs

_HEADERS = (("run", "name"), ("run",), ("run", "id"), ("run", "uuid"))
"""The words of such a column's name, in the order of preference."""
_NO_NAME = ("", "None", "nan", "<NA>")


class RunColumn:
    """Collects the runs that a table's rows name."""

    def __init__(self) -> None:
        self._header: str | None = None
        self._names: dict[str, None] = {}

    def rows_of(self, wanted: str | None, columns: Mapping[str, Sequence[Any]]) -> NDArray[np.bool_] | None:
        """Notes the runs of some rows. Returns a mask of the wanted run's rows, or None to keep them all."""
        headers = [name for name in columns if column_names.words(name) in _HEADERS]
        if not headers:
            return None
        self._header = min(headers, key=lambda name: _HEADERS.index(column_names.words(name)))
        labels = [str(cell).strip() for cell in columns[self._header]]
        self._names |= dict.fromkeys(label for label in labels if label not in (*_NO_NAME, self._header))
        return None if wanted is None else np.array([label == wanted for label in labels], np.bool_)

    def chosen(self, wanted: str | None, origin: str, remarks: list[str]) -> str | None:
        """Returns the run whose rows were kept. None if no run was asked for, or the table names none."""
        if wanted is None or not self._names:
            return None
        runs = self._runs()
        run = matching_runs(runs, wanted, origin)[0]
        if run.name != wanted:
            raise TfdebugError(f"{origin}: no run is named {wanted!r}; choose {run.name!r} with --run")
        remarks += choice_remarks(run, runs, wanted, "")
        return wanted

    def several_runs(self, length: int) -> str | None:
        """Returns a phrase that says how to choose, if there are several runs. A name for each row is no run's."""
        if not 1 < len(self._names) <= length // 2:
            return None
        runs = self._runs()
        return f"column {self._header!r} names {len(runs):,} runs; choose {listed_runs(runs)} with --run"

    def _runs(self) -> list[NamedRun]:
        return [NamedRun(name=name) for name in self._names]
