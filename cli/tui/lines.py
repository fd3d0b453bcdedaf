"""Lines of styled text on the screen. They never pass through markup, so a name stays as it is."""

import re

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual.strip import Strip
from textual.widget import Widget

from tfdebug.analyzers.commands.browse.view_state import Mark
from tfdebug.cli.reporters.terminal import SEVERITY_STYLES, Line, Span, Terminal

MARK_STYLES = SEVERITY_STYLES | {"unread": "magenta", "pending": "dim", "pass": "green"}
_MARK_SYMBOLS: dict[Mark, str] = {"error": "✗", "warning": "!", "unread": "?", "pending": "·", "info": "i", "pass": "✓"}
_IN_ASCII = str.maketrans("✗·✓▸▾…Δ", "x.+>v~d")
_BLOCK_NUMBER = re.compile(r"(?<![^._/])([0-9]+)(?=[._/])")
_ROOM_FOR_LEAF = 18
"""The end of a name tells a block's tensors apart, as in `down_proj.weight`, so the start is shortened first."""


def symbol(text: str, terminal: Terminal) -> str:
    """Returns the text with our symbols spelt in ASCII, if the terminal needs that."""
    return text.translate(_IN_ASCII) if terminal.glyphs.is_ascii else text


def mark_symbol(mark: Mark, terminal: Terminal) -> Span:
    """Returns the symbol and the style of a mark. Each differs in shape, since colour may be off."""
    return symbol(_MARK_SYMBOLS[mark], terminal), MARK_STYLES[mark]


def shortened(text: str, width: int, terminal: Terminal) -> str:
    """Shortens text to at most `width` cells. It keeps the numbers of blocks if they fit, and else both ends."""
    if cell_len(text) <= width:
        return text
    dots = symbol("…", terminal)
    *pieces, last = _BLOCK_NUMBER.split(text)  # words and numbers in turn
    words, numbers = pieces[::2], pieces[1::2]
    for size in range(width if numbers else 0, 0, -1):
        cut = (word if cell_len(word) <= size else set_cell_size(word, size - 1) + dots for word in words)
        start = "".join(word + number for word, number in zip(cut, numbers, strict=True))
        room = width - cell_len(start)
        if cell_len(last) <= room:
            return start + last
        if room >= (_ROOM_FOR_LEAF if size > 1 else 1):
            return start + dots + _end_of(last, room - 1)
    half = max(width - 1, 0) // 2
    return set_cell_size(text, half) + dots + _end_of(text, max(width - 1 - half, 0))


def shortened_path(path: str, width: int, terminal: Terminal) -> str:
    """Shortens a path to at most `width` cells. The start goes, since the end names the checkpoint."""
    return path if cell_len(path) <= width else symbol("…", terminal) + _end_of(path, width - 1)


def _end_of(text: str, width: int) -> str:
    return set_cell_size(text[::-1], width)[::-1]


def width_of(line: Line) -> int:
    return sum(cell_len(text) for text, _ in line)


def strip_of(line: Line, width: int, start: int = 0) -> Strip:
    """Returns `width` cells of a line, from `start` on, as Textual draws them."""
    segments = [Segment(text, Style.parse(style or "none")) for text, style in line]
    return Strip(segments).crop_extend(start, start + width, Style.null())


class Bar(Widget):
    """A widget that shows a few lines, and is as tall as they are."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: list[Line] = []
        self.styles.height = 0

    def show(self, *lines: Line) -> None:
        if list(lines) != self._lines:
            self._lines = list(lines)
            self.styles.height = len(lines)
            self.refresh()

    def render_line(self, y: int) -> Strip:
        return strip_of(self._lines[y] if y < len(self._lines) else [], self.size.width)
