"""`tfdebug browse`: opens the screen or says why it cannot, and with `--first` prints a report instead."""

import os
import sys
from contextlib import ExitStack
from importlib.util import find_spec

from typer import BadParameter

from tfdebug._analysis import Analysis
from tfdebug.analyzers.commands.browse.browser import Browser
from tfdebug.analyzers.commands.browse.options import BrowseOptions
from tfdebug.analyzers.core.command import Command
from tfdebug.cli.commands import analysis as plain_report
from tfdebug.cli.reporters.terminal import Terminal
from tfdebug.cli.typer_parameters import Values
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.extras import how_to_install

_SWITCH_SECONDS = 0.001
"""Judging many tensors holds the GIL, and a key needs it back many times before it shows. Python's default is 0.005."""


def execute(command: Command, values: Values) -> int:
    options = BrowseOptions.from_values(values)
    if options.first is not None:
        return plain_report.execute(command, values)
    if any(values[name] for name in ("format", "output", "fail_on", "all")):
        raise BadParameter("--format, -o, --fail-on and --all need --first, since browsing writes no report")
    path = options.path
    if find_spec("textual") is None:
        raise TfdebugError(f"{path}: browsing it needs textual; use --first, or {how_to_install('tui')}")
    if not _has_terminal():
        raise TfdebugError(f"{path}: browsing it needs a terminal; without one, use --first or `tfdebug inspect`")
    analysis = Analysis(command, [values])
    browser = Browser(path, options.selection, analysis.gate)

    from tfdebug.cli.tui.app import BrowseApp

    with analysis, ExitStack() as stack:
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_SECONDS)
        app = BrowseApp(browser, Terminal(sys.stdout), analysis.new_pool)
        if (error := app.run()) is not None:
            raise error
    return 0


def _has_terminal() -> bool:
    """Whether all three streams are a terminal.

    Textual reads stdin and draws on stderr. Whoever redirects stdout expects a report there.
    """
    streams = (sys.stdin, sys.stdout, sys.stderr)
    return all(stream is not None and stream.isatty() for stream in streams) and os.environ.get("TERM") != "dumb"
