"""One HTML file that works offline. Jinja escapes all text, and the page's policy forbids other scripts."""

import base64
import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TextIO

import jinja2

from tfdebug.analyzers.core.report import Report
from tfdebug.analyzers.core.wording import number
from tfdebug.cli.reporters import glyphs, phrases
from tfdebug.cli.reporters.plot import Plot, mark_text
from tfdebug.cli.safe_text import printable
from tfdebug.cli.views import Presentation, page_of
from tfdebug.cli.views.sections import Cell, Precise, Share, Trace

_FILES = Path(__file__).parent
_COLOURS, _DASHES = 7, 3
"""How many of each the style sheet has for curves."""


def write(reports: Iterable[Report], presentation: Presentation, stream: TextIO) -> None:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable_value,
    )
    environment.globals |= {"phrases": phrases, "glyphs": glyphs, "bars": _bars, "sort_value": _sort_value}
    environment.globals |= {"Plot": Plot, "mark_text": mark_text, "line_class": _line_class}
    environment.filters |= {"number": number, "kind": lambda value: type(value).__name__}
    style, script, template = ((_FILES / f"report.{suffix}").read_text("utf-8") for suffix in ("css", "js", "html"))
    pages = [(report, page_of(report, replace(presentation, spacious=True))) for report in reports]
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    for text in environment.from_string(template).generate(
        pages=pages, style=style, script=script, script_hash=script_hash
    ):
        stream.write(text.encode("ascii", "xmlcharrefreplace").decode())


def _printable_value(value: object) -> object:
    """Makes the text of each template expression safe to print.

    Markup that the template itself made is a subclass of str, and passes.
    """
    return printable(value).replace("::", ":\u200b:") if type(value) is str else value


def _bars(values: Sequence[float | None]) -> str:
    """Returns an SVG path of bars, one unit wide each and 100 at the tallest."""
    top = max((value for value in values if value is not None), default=0) or 1
    heights = ((x, max(math.ceil(100 * (value / top)), 4)) for x, value in enumerate(values) if value)
    return "".join(f"M{x} 100h.9v-{height}h-.9z" for x, height in heights)


def _line_class(trace: Trace, place: int) -> str:
    """Returns the classes of a curve. Once the colours are used up, they come again with dashes."""
    dash, colour = divmod(place if trace.colour is None else trace.colour, _COLOURS)
    return f"trace-{colour} dash-{dash % _DASHES}" if dash % _DASHES else f"trace-{colour}"


def _sort_value(cell: Cell) -> str:
    """Returns the number by which the page's script sorts a cell; empty if it holds none."""
    value = cell.value if isinstance(cell, Share | Precise) else cell
    return repr(value).replace("inf", "Infinity") if isinstance(value, int | float) else ""
