"""Lines of styled text on a Rich console. Text never passes through Rich's markup."""

import io
import os
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from tfdebug.cli.reporters.glyphs import ASCII, UNICODE
from tfdebug.cli.safe_text import defuse_line, printable

Span = tuple[str, str]
"""Text, and the Rich style to show it in."""
Line = list[Span]

SEVERITY_STYLES = {"error": "red", "warning": "yellow", "info": "blue"}

_PIPE_WIDTH = 120
_MAX_PROSE_WIDTH = 120
_GLUE = "\0"  # stands for a space that must not break; cleaned text holds none
_UNBROKEN = re.compile(r"\[[0-9, ]{1,40}\]|`tfdebug fix [^`]*`")  # an index, or a command to copy


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Lets a closed pipe raise. Rich would exit with 1, which here means a finding."""
        raise BrokenPipeError


class PlainText(io.StringIO):
    """Collects text without colour, although Jupyter sets FORCE_COLOR. It is as wide as standard output."""

    def isatty(self) -> bool:
        return sys.stdout is not None and sys.stdout.isatty()


def make_console(stream: TextIO) -> Console:
    """Returns a Rich console without markup, of a fixed width if the stream is no terminal."""
    width = None if stream.isatty() or os.environ.get("COLUMNS") else _PIPE_WIDTH
    if isinstance(stream, PlainText):
        return _Console(file=stream, width=width, color_system=None, markup=False, force_jupyter=False)
    console = _Console(file=stream, width=width, markup=False, highlight=False, emoji=False)
    return _Console(file=stream, width=width, color_system=None, markup=False) if console.no_color else console


class Terminal:
    """A stream, with the width, the characters and the colours that it can show."""

    def __init__(self, stream: TextIO) -> None:
        self._console = make_console(stream)
        self.width = max(self._console.width, 40)
        self.glyphs = UNICODE if self._console.encoding.startswith("utf") and not _is_c_locale() else ASCII
        self.has_colour = self._console.color_system in ("256", "truecolor")

    def clean(self, text: str) -> str:
        """Returns the text with everything escaped that the terminal cannot show safely."""
        text = self.glyphs.fit(printable(text))
        return text.encode("ascii", "backslashreplace").decode() if self.glyphs.is_ascii else text

    def prose(self, text: str, style: str = "", lead: Span = ("", ""), indent: int = 0) -> Iterator[Line]:
        """Yields text wrapped between words only, so that a name stays whole. `lead` starts the first line."""
        indent = indent or cell_len(lead[0])
        lines = textwrap.wrap(
            _UNBROKEN.sub(lambda found: found[0].replace(" ", _GLUE), self.clean(text)),
            min(self.width, _MAX_PROSE_WIDTH),
            initial_indent=_GLUE * cell_len(lead[0]),
            subsequent_indent=" " * indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for number, line in enumerate(lines):
            shown = (line.lstrip(_GLUE).replace(_GLUE, " "), style)
            yield [shown] if number else [lead, shown]

    def phrases(self, phrases: Sequence[str], style: str, lead: Span) -> Iterator[Line]:
        """Yields short phrases side by side, and starts a new line between two of them rather than within one."""
        room = min(self.width, _MAX_PROSE_WIDTH) - cell_len(lead[0])
        lines: list[str] = []
        for phrase in phrases:
            if lines and len(self.clean(joined := lines[-1] + self.glyphs.separator + phrase)) <= room:
                lines[-1] = joined
            else:
                lines.append(phrase)
        for line in lines:
            yield from self.prose(line, style, lead)

    def show(self, lines: Iterable[Line]) -> None:
        remaining = iter(lines)
        while chunk := list(islice(remaining, 1000)):
            self._console.print(Segments(segment for line in chunk for segment in _segments(line)), crop=False)


def _is_c_locale() -> bool:
    """Returns whether the locale is C or POSIX.

    Python writes UTF-8 even there, although the terminal has said that it cannot show it.
    """
    chosen = os.environ.get("LC_CTYPE", "").removeprefix("C.UTF-8")  # which Python itself sets in that case
    return (os.environ.get("LC_ALL") or chosen or os.environ.get("LANG")) in ("C", "POSIX")


def _segments(line: Line) -> Iterator[Segment]:
    plain = "".join(text for text, _ in line)
    if (defused := defuse_line(plain)) != plain:
        line = [(defused, "")]
    for text, style in line:
        yield Segment(text, Style.parse(style) if style else None)
    yield Segment.line()
