"""Answers `browse --first`. Without that option the command opens a screen, and there is no report."""

from tfdebug.analyzers.commands.browse.browser import Browser
from tfdebug.analyzers.commands.browse.condition import parse_condition
from tfdebug.analyzers.commands.browse.options import BrowseOptions
from tfdebug.analyzers.commands.browse.report import BrowseReport
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.options import OptionError


def analyze(options: BrowseOptions, gate: Gate, pool: Pool) -> BrowseReport:
    """Returns the report on the first checkpoint in which the condition `options.first` holds."""
    if options.first is None:
        raise OptionError("first", "is needed in Python, where browse opens no screen. For example: first='nan > 0'")
    condition = parse_condition(options.first)
    return Browser(options.path, options.selection, gate).find_first(condition, pool)
