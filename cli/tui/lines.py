"""Lines of styled text on the screen. They never pass through markup, so a name stays as it is."""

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


def symbol(text: str, terminal: Terminal) -> str:
    """Returns the text with our symbols spelt in ASCII, if the terminal needs that."""
    return text.translate(_IN_ASCII) if terminal.glyphs.is_ascii else text


def mark_symbol(mark: Mark, terminal: Terminal) -> Span:
    """Returns the symbol and the style of a mark. Each differs in shape, since colour may be off."""
    return symbol(_MARK_SYMBOLS[mark], terminal), MARK_STYLES[mark]


def shortened(text: str, width: int, terminal: Terminal) -> str:
    """Shortens text to at most `width` cells. The middle goes, since names differ at either end."""
    if cell_len(text) <= width:
        return text
    start = max(width - 1, 0) // 2
    end = set_cell_size(text[::-1], max(width - 1 - start, 0))[::-1]
    return set_cell_size(text, start) + symbol("…", terminal) + end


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
