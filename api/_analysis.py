"""Runs a command. The command line and the Python functions both take this path."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

from tfdebug.analyzers.compute.pool import Pool, Progress
from tfdebug.analyzers.core.command import Command
from tfdebug.analyzers.core.options import GateOptions, Options, WorkerOptions
from tfdebug.analyzers.core.policy import build_gate
from tfdebug.analyzers.core.report import Report

if TYPE_CHECKING:
    from tfdebug.analyzers.compute.cluster.connection import Connection


class Analysis:
    """One call of a command: its checked options, its gate and, within a `with` block, its cluster."""

    def __init__(self, command: Command, values: Sequence[Mapping[str, Any]]) -> None:
        """`values` holds the options by name, once for each report. Only their inputs may differ."""
        self.command = command
        self.options = [command.options.from_values(each) for each in values]
        self.paths = [source for each in self.options for source in each.judged if isinstance(source, str)]
        self.gate = build_gate(GateOptions.from_values(values[0]), [] if command.trusts_input else self.paths)
        self._workers = WorkerOptions.from_values(values[0])
        self._connection: Connection | None = None
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        if self._workers.cluster is not None:
            from tfdebug.analyzers.compute.cluster.connection import connect

            self._connection = self._stack.enter_context(connect(self._workers.cluster, self._workers.threads))
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def new_pool(self, progress: Progress | None = None) -> Pool:
        return Pool(self._workers.threads, progress, self._connection)

    def report(self, options: Options, progress: Progress | None = None) -> Report:
        with self.new_pool(progress) as pool:
            report: Report = self.command.analyze(options, self.gate, pool)
        return report
