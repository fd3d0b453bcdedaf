"""The component that walks through a checkpoint or a run, as `browse` does."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from numpy.typing import NDArray

from tfdebug._analysis import with_plain_rows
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
from tfdebug.analyzers.model.anatomy import natural_key
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io.urls import redact_secrets
from tfdebug.loaders.types import PathLike


class InteractiveDebugger:
    """Each report that it returns also reaches the session's, once however often it is asked for."""

    def __init__(self, gate: Gate, reports: SessionReports) -> None:
        self._gate, self._reports = gate, reports
        self._opened: Browser | None = None
        self._given = ""

    def open(
        self,
        path: PathLike,
        *,
        include: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        variant: str | None = None,
        key: str | None = None,
    ) -> Self:
        """Reads no values. In a run, it starts at the newest checkpoint."""
        with redact_secrets([os.fspath(path)]) as (shown,):
            self._opened = Browser(
                shown, Selection(include=include, exclude=exclude, variant=variant, key=key), self._gate
            )
        self._given = os.fspath(path)
        return self

    @property
    def checkpoints(self) -> list[str]:
        return [save.name for save in self._browser.saves]

    @property
    def checkpoint(self) -> str:
        return self.checkpoints[self._browser.place]

    def tensors(self, glob: str = "*") -> list[str]:
        with self._reading():
            return sorted(filter(globs.matcher([glob]), self._browser.here.tensors), key=natural_key)

    def figures(self, name: str) -> TensorStats:
        with self._reading() as pool:
            visit = self._browser.here
            return visit.look(visit.find(name).name, pool, closely=False).stats

    def values(self, name: str, start: Sequence[int] = (), rows: int = 8, columns: int = 8) -> NDArray[Any]:
        """From the index `start`. The last axis gives the columns, and a vector is one column."""
        with self._reading() as pool:
            tensor = self._browser.here.find(name)
            return self._browser.here.values(tensor.name, corner_at(tensor, start), rows, columns, pool)

    def inspect(self) -> InspectReport:
        with self._reading() as pool:
            report = self._browser.here.inspect(pool).report
        return self._reports.add(with_plain_rows(report), self._key("inspect"))

    def change(self) -> CompareReport | None:
        """Since the checkpoint before; None at the first."""
        with self._reading() as pool:
            change = self._browser.here.measure_change(pool)
        if change is None:
            return None
        return self._reports.add(with_plain_rows(change.report), self._key("change"))

    def next(self) -> CompareReport | None:
        """Steps on, and returns `change()`."""
        self._browser.step(1)
        return self.change()

    def previous(self) -> CompareReport | None:
        """Steps back, and returns `change()`."""
        self._browser.step(-1)
        return self.change()

    def first(self, condition: str) -> BrowseReport:
        """Searches from the start, and goes to the checkpoint that it finds."""
        with self._reading() as pool:
            report = self._browser.first(parse_condition(condition), pool)
        if report.first_checkpoint is not None:
            self._browser.place = len(report.checkpoints) - 1
        return self._reports.add(report, (self._browser.path, "first", condition))

    @property
    def _browser(self) -> Browser:
        if self._opened is None:
            raise TfdebugError("nothing is open; call `open` with a checkpoint or a run's folder")
        return self._opened

    @contextmanager
    def _reading(self) -> Iterator[Pool]:
        """A URL's secrets are known only while a call lasts."""
        with redact_secrets([self._given]), Pool() as pool:
            yield pool

    def _key(self, kind: str) -> tuple[str, str, str]:
        return self._browser.path, kind, self.checkpoint
