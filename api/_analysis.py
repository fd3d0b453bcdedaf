"""Runs a command. The command line and the Python functions both take this path."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, cast

from msgspec import structs

from tfdebug.analyzers.compute.pool import Pool, Progress
from tfdebug.analyzers.core.columns import LazyRows
from tfdebug.analyzers.core.command import Command, command_named
from tfdebug.analyzers.core.options import GateOptions, Options, WorkerOptions, declared_options
from tfdebug.analyzers.core.policy import build_gate
from tfdebug.analyzers.core.report import Report
from tfdebug.loaders.io.urls import redact_secrets

if TYPE_CHECKING:
    from tfdebug.analyzers.compute.cluster.connection import Connection

P = ParamSpec("P")
R = TypeVar("R")
SomeReport = TypeVar("SomeReport", bound=Report)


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


def call_command(report_type: type[SomeReport], arguments: Mapping[str, Any]) -> SomeReport:
    """Runs the command that gives this report, on the arguments of its Python function."""
    values = dict(arguments)
    gate_keywords = values.pop("gate")
    if unknown := gate_keywords.keys() - {option.name for option in declared_options(GateOptions)}:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    values |= gate_keywords
    command = command_named(str(report_type.__struct_config__.tag))
    with (
        redact_secrets([list(value) if type(value) is tuple else value for value in values.values()]) as shown,
        Analysis(command, [dict(zip(values, shown, strict=True))]) as analysis,
    ):
        return with_plain_rows(cast(SomeReport, analysis.report(analysis.options[0])))


def with_plain_rows(report: SomeReport) -> SomeReport:
    """Returns the report with lists in place of lazy rows, so that it compares, pickles and encodes as plain data."""
    lazy = {name: rows for name, rows in structs.asdict(report).items() if isinstance(rows, LazyRows)}
    return structs.replace(report, **{name: list(rows) for name, rows in lazy.items()})


def takes_urls(function: Callable[P, R]) -> Callable[P, R]:
    """Keeps the secrets in URLs from a public function that reads a path and is no command."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with redact_secrets([*args, *kwargs.values()]) as shown:
            kwargs.update(zip(list(kwargs), shown[len(args) :], strict=True))
            return function(*shown[: len(args)], **kwargs)

    return call
