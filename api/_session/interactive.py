"""The component that walks through a checkpoint or a run, as `browse` does."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from numpy.typing import NDArray

from tfdebug._calls import with_plain_rows
from tfdebug._error_wording import errors_name_keywords
from tfdebug._session_reports import SessionReports
from tfdebug.analyzers.commands.browse.browser import Browser
from tfdebug.analyzers.commands.browse.condition import parse_condition
from tfdebug.analyzers.commands.browse.report import BrowseReport
from tfdebug.analyzers.commands.browse.values import corner_at
from tfdebug.analyzers.commands.compare.report import CompareReport
from tfdebug.analyzers.commands.inspect.report import InspectReport
from tfdebug.analyzers.common.tensor_stats import TensorStats
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core import globs
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.options import Selection
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io.natural_order import natural_key
from tfdebug.loaders.io.urls import redact_secrets
from tfdebug.loaders.types import PathLike, checked_path


class InteractiveDebugger:
    """Walks through a checkpoint or a run.

    Each report that it returns also reaches the session's, once however often it is asked for.
    """

    def __init__(self, gate: Gate, reports: SessionReports) -> None:
        self._gate = gate
        self._reports = reports
        self._opened: Browser | None = None
        self._given_path = ""

    def open(
        self,
        path: PathLike,
        *,
        include: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        variant: str | None = None,
        key: str | None = None,
    ) -> Self:
        """Opens a checkpoint, or a run at its newest checkpoint, without reading any values."""
        with errors_name_keywords(Selection), redact_secrets([checked_path(path)]) as (shown,):
            selection = Selection(include=include, exclude=exclude, variant=variant, key=key)
            self._opened = Browser(shown, selection, self._gate)
        self._given_path = os.fspath(path)
        return self

    @property
    def checkpoints(self) -> list[str]:
        """The names of the run's checkpoints, in order."""
        return [saved.name for saved in self._browser.checkpoints]

    @property
    def checkpoint(self) -> str:
        """The name of the current checkpoint."""
        return self.checkpoints[self._browser.position]

    def tensors(self, glob: str = "*") -> list[str]:
        """Returns the names of the tensors that match a glob, in natural order."""
        with self._reading():
            return sorted(filter(globs.matcher([glob]), self._browser.current.tensors), key=natural_key)

    def figures(self, name: str) -> TensorStats:
        """Returns one tensor's statistics."""
        with self._reading() as pool:
            current = self._browser.current
            return current.measure_tensor(current.find(name).name, pool, with_detail=False).stats

    def values(self, name: str, start: Sequence[int] = (), rows: int = 8, columns: int = 8) -> NDArray[Any]:
        """Returns a window on a tensor's values, from the index `start`.

        The last axis gives the columns, and a vector is one column.
        """
        with self._reading() as pool:
            tensor = self._browser.current.find(name)
            return self._browser.current.read_values(tensor.name, corner_at(tensor, start), rows, columns, pool)

    def inspect(self) -> InspectReport:
        """Returns the report of `inspect` on the current checkpoint."""
        with self._reading() as pool:
            report = self._browser.current.inspect(pool).report
        return self._reports.add(with_plain_rows(report), self._key("inspect"))

    def change(self) -> CompareReport | None:
        """Returns the report of `compare` against the previous checkpoint; None at the first."""
        with self._reading() as pool:
            change = self._browser.current.measure_change(pool)
        if change is None:
            return None
        return self._reports.add(with_plain_rows(change.report), self._key("change"))

    def next(self) -> CompareReport | None:
        """Goes to the next checkpoint, and returns `change()`."""
        self._browser.move(1)
        return self.change()

    def previous(self) -> CompareReport | None:
        """Goes to the previous checkpoint, and returns `change()`."""
        self._browser.move(-1)
        return self.change()

    def first(self, condition: str) -> BrowseReport:
        """Finds the first checkpoint in which the condition holds, and goes to it."""
        with self._reading() as pool:
            report = self._browser.find_first(parse_condition(condition), pool)
        if report.first_checkpoint is not None:
            self._browser.position = len(report.checkpoints) - 1
        return self._reports.add(with_plain_rows(report), (self._browser.path, "first", condition))

    @property
    def _browser(self) -> Browser:
        if self._opened is None:
            raise TfdebugError("nothing is open; call `open` with a checkpoint or a run's folder")
        return self._opened

    @contextmanager
    def _reading(self) -> Iterator[Pool]:
        """Gives a pool, with the path's credentials in force. A URL's secrets are known only while a call lasts."""
        with redact_secrets([self._given_path]), Pool() as pool:
            yield pool

    def _key(self, kind: str) -> tuple[str, str, str]:
        """Returns the key under which a report replaces an earlier one of its kind on this checkpoint."""
        return self._browser.path, kind, self.checkpoint
