"""Builds the Typer app from the registry of commands. Analyzers are imported only when one runs."""

from importlib import import_module
from typing import Annotated, NamedTuple

import typer

from tfdebug import __version__
from tfdebug.analyzers.core.command import Command, all_commands, command_named
from tfdebug.analyzers.core.command_names import COMMAND_NAMES
from tfdebug.analyzers.core.options import Option, Options, declared_options
from tfdebug.cli.commands import report, rules, schema
from tfdebug.cli.help_page import PlainHelpCommand
from tfdebug.cli.options import Drawing, Output, RunModes, listing_options
from tfdebug.cli.sort_keys import SORT_KEY_NAMES
from tfdebug.cli.typer_parameters import Values, typer_function

_ABOUT_REPORTS = "Reports and rules"
_EPILOG = (
    "The exit code is 0 if the check passes, 1 if a finding reaches --fail-on (by default, an error), and 2 if the "
    "input could not be checked. `tfdebug COMMAND --help` lists a command's options."
)
_RUNS_NO_ANALYSIS = ("-h", "--help", "--version", "report", "rules", "schema")


class _Handler(NamedTuple):
    """The module of `cli/commands/` that executes an analysis, and the options that it adds."""

    module: str
    options: type[Options] = Options


_HANDLERS = {
    "run": _Handler("run", RunModes),
    "browse": _Handler("browse"),
    "gradients": _Handler("draw", Drawing),
    "graph": _Handler("draw", Drawing),
}
"""For the commands that do more than print a report."""


def create_app(first_word: str | None = None) -> typer.Typer:
    """Builds the app. For a quick start, it leaves out what the command line's first word shows to be needless."""
    app = typer.Typer(
        context_settings={"help_option_names": ["-h", "--help"]},
        pretty_exceptions_enable=False,
        epilog=_EPILOG,
    )
    app.callback()(_tfdebug)
    for command in [command_named(first_word)] if first_word in COMMAND_NAMES else all_commands():
        _add_analysis(app, command, with_options=first_word not in _RUNS_NO_ANALYSIS)
    show_report = typer_function(report.OPTIONS, report.execute)
    app.command("report", help=report.execute.__doc__, cls=PlainHelpCommand, rich_help_panel=_ABOUT_REPORTS)(
        show_report
    )
    app.command(cls=PlainHelpCommand, rich_help_panel=_ABOUT_REPORTS)(rules.rules)
    app.command(cls=PlainHelpCommand, rich_help_panel=_ABOUT_REPORTS)(schema.schema)
    return app


def _add_analysis(app: typer.Typer, command: Command, *, with_options: bool) -> None:
    handler = _HANDLERS.get(command.name, _Handler("analysis"))

    def execute(values: Values) -> int:
        exit_code: int = import_module(f"tfdebug.cli.commands.{handler.module}").execute(command, values)
        return exit_code

    function = typer_function(_all_options(command, handler) if with_options else [], execute)
    app.command(command.name, help=command.summary, cls=PlainHelpCommand, rich_help_panel=command.panel)(function)


def _all_options(command: Command, handler: _Handler) -> list[Option]:
    classes = (*command.option_classes, handler.options, Output)
    own = [option for each in classes for option in declared_options(each)]
    # `dynamics` declares `--all` itself, since it also changes what is measured.
    return own + [option for option in _listing_options(command) if option.name not in {each.name for each in own}]


def _listing_options(command: Command) -> list[Option]:
    if command.rows is None:
        return []
    keys = f"name, {SORT_KEY_NAMES[command.name]}" if command.is_sortable else ""
    list_all, *sorting = listing_options(command.rows, keys)
    return [list_all, *sorting] if command.is_sortable else [list_all]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tfdebug {__version__}")
        raise typer.Exit


def _tfdebug(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Finds what is wrong in ML checkpoints and training runs, and how to fix it.

    Start with `tfdebug inspect MODEL` for weights, or `tfdebug run DIR` for the output folder of a training job.
    """
