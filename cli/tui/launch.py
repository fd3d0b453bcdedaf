"""Opens the screen, or says plainly why it cannot."""

import os
import sys
from contextlib import ExitStack
from importlib.util import find_spec

from tfdebug.analyzers.commands.browse.browser import Browser
from tfdebug.analyzers.commands.run.options import Selection
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.cli.options import Gating, Reading
from tfdebug.cli.reporters.terminal import Terminal
from tfdebug.cli.session import cluster_of, gate_of
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.extras import how_to_install

_SWITCH_SECONDS = 0.001
"""Judging many tensors holds the GIL, and a key needs it back many times before it shows. Python's default is 0.005."""


def open_screen(path: str, selection: Selection, gating: Gating, reading: Reading) -> int:
    if find_spec("textual") is None:
        raise TfdebugError(f"{path}: browsing it needs textual; use --first, or {how_to_install('tui')}")
    if not _has_terminal():
        raise TfdebugError(f"{path}: browsing it needs a terminal; without one, use --first or `tfdebug inspect`")
    browser = Browser(path, selection, gate_of(gating, [path]))

    from tfdebug.cli.tui.app import BrowseApp

    with ExitStack() as stack:
        connection = stack.enter_context(cluster_of(reading))
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_SECONDS)
        app = BrowseApp(browser, Terminal(sys.stdout), lambda progress: Pool(reading.threads, progress, connection))
        if (error := app.run()) is not None:
            raise error
    return 0


def _has_terminal() -> bool:
    """Textual reads stdin and draws on stderr. Whoever redirects stdout expects a report there."""
    streams = (sys.stdin, sys.stdout, sys.stderr)
    return all(stream is not None and stream.isatty() for stream in streams) and os.environ.get("TERM") != "dumb"
