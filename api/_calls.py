"""Runs a command for its Python function: checks the arguments, and gives the report as plain data."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from msgspec import structs

from tfdebug._analysis import Analysis
from tfdebug._arguments import checked_arguments
from tfdebug._error_wording import errors_name_keywords
from tfdebug.analyzers.core.columns import LazyRows
from tfdebug.analyzers.core.command import command_named
from tfdebug.analyzers.core.options import GateOptions, declared_options
from tfdebug.analyzers.core.report import Report
from tfdebug.analyzers.core.tables import let_pandas_read
from tfdebug.loaders.io.urls import redact_secrets

P = ParamSpec("P")
R = TypeVar("R")
SomeReport = TypeVar("SomeReport", bound=Report)


def call_command(report_type: type[SomeReport], arguments: Mapping[str, Any]) -> SomeReport:
    """Runs the command that gives this report, on the arguments of its Python function."""
    values = dict(arguments)
    gate_keywords = values.pop("gate")
    if unknown := gate_keywords.keys() - {option.name for option in declared_options(GateOptions)}:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    values |= gate_keywords
    command = command_named(str(report_type.__struct_config__.tag))
    values = checked_arguments(command, values)
    with (
        errors_name_keywords(*command.option_classes),
        redact_secrets(list(values.values())) as shown,
        Analysis(command, [dict(zip(values, shown, strict=True))]) as analysis,
    ):
        return with_plain_rows(cast(SomeReport, analysis.report(analysis.options[0])))


def with_plain_rows(report: SomeReport) -> SomeReport:
    """Returns the report with lists in place of lazy rows, so that it compares, pickles and encodes as plain data."""
    for each in (report, *getattr(report, "reports", ())):  # a session's report holds others
        let_pandas_read(type(each))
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
