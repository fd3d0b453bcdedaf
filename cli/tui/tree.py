"""The module tree's widget. It draws only the visible rows, since Textual's own tree is too slow for 100,000."""

import math
from collections.abc import Callable
from typing import ClassVar

from rich.cells import set_cell_size
from textual.binding import Binding, BindingType
from textual.events import Click
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from tfdebug.analyzers.commands.browse.module_tree import NameTree, Node
from tfdebug.analyzers.commands.browse.view_state import ViewState
from tfdebug.analyzers.core.wording import counted, number, percent
from tfdebug.cli.reporters.terminal import Line, Span, Terminal
from tfdebug.cli.tui.lines import mark_symbol, shortened, strip_of, symbol

_STAT_WIDTH = 9
_WIDTH_FOR_BOTH_STATS = 48
_MAX_INDENT = 8


class ModuleTree(ScrollView, can_focus=True):
    """A row for each tensor or module, with its mark, its RMS and its change."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)"),
        Binding("down,j", "move(1)"),
        Binding("pageup", "page(-1)"),
        Binding("pagedown", "page(1)"),
        Binding("home", "end(-1)"),
        Binding("end", "end(1)"),
        Binding("left,h", "close"),
        Binding("right,l", "open"),
        Binding("enter,space", "toggle_open"),
    ]

    class Moved(Message):
        """Posted when the cursor has moved."""

    def __init__(self, terminal: Terminal, state: ViewState) -> None:
        super().__init__()
        self._terminal = terminal
        self._view_state = state
        self.name_tree = NameTree([], set())
        self._cursor = 0
        self._summaries: dict[Node, Line] = {}
        """The mark and the statistics of each row drawn so far. They take time for each tensor of a module."""

    @property
    def node(self) -> Node:
        """The node at the cursor."""
        return self.name_tree.rows[self._cursor]

    def show(self, state: ViewState) -> None:
        self._view_state = state
        self._summaries = {}
        self.refresh()

    def show_tree(self, name_tree: NameTree, path: str | None) -> None:
        self.name_tree = name_tree
        self._summaries = {}
        self.go_to(path)

    def go_to(self, path: str | None) -> None:
        """Puts the cursor on a tensor or a module, or on the root if `path` is None."""
        self._set_cursor(0 if path is None else self.name_tree.reveal(path))

    def action_move(self, by: int) -> None:
        self._set_cursor(self._cursor + by)

    def action_page(self, direction: int) -> None:
        self.action_move(direction * max(self.size.height - 1, 1))

    def action_end(self, direction: int) -> None:
        self.action_move(direction * len(self.name_tree.rows))

    def action_toggle_open(self) -> None:
        self.name_tree.set_open(self.node, not self.name_tree.is_open(self.node))
        self.action_move(0)

    def action_open(self) -> None:
        if self.name_tree.is_open(self.node):
            self.action_move(1)
        else:
            self.action_toggle_open()

    def action_close(self) -> None:
        if (parent := self.node.parent) and self.name_tree.is_open(self.node):
            self.action_toggle_open()
        elif parent:
            self._set_cursor(self.name_tree.rows.index(parent))

    def on_click(self, event: Click) -> None:
        if (row := event.y + self.scroll_offset.y) < len(self.name_tree.rows):
            self._cursor = row
            self.action_toggle_open()

    def on_resize(self) -> None:
        self._summaries = {}
        self._scroll_to_cursor()

    def _set_cursor(self, row: int) -> None:
        self._cursor = min(max(row, 0), len(self.name_tree.rows) - 1)
        self.virtual_size = Size(1, len(self.name_tree.rows))
        self._scroll_to_cursor()
        self.refresh()
        self.post_message(self.Moved())

    def _scroll_to_cursor(self) -> None:
        self.scroll_to_region(Region(0, self._cursor - 1, 1, 3), animate=False, force=True, immediate=True)

    @property
    def heading(self) -> Line:
        titles = "".join(title.rjust(_STAT_WIDTH) for title in self._columns)
        return [(titles.rjust(self.scrollable_content_region.width), "dim")]

    def render_line(self, y: int) -> Strip:
        row, width = y + self.scroll_offset.y, self.scrollable_content_region.width
        if row >= len(self.name_tree.rows):
            return strip_of([], width)
        node, terminal = self.name_tree.rows[row], self._terminal
        if node not in self._summaries:
            self._summaries[node] = [mark_symbol(self._view_state.mark_of(node), terminal)]
            self._summaries[node] += (cell_of(node) for cell_of in self._columns.values())
        mark, *stats = self._summaries[node]
        lead = " " * min(node.depth - 1, _MAX_INDENT) + symbol(self._arrow(node), terminal)
        room = max(width - 2 - len(lead) - _STAT_WIDTH * len(stats), 1)
        label = terminal.clean(node.label) if node.parent else self._root_label
        style = ""
        if row == self._cursor:
            style = "reverse" if self.has_focus else "bold underline"
        name = (lead + set_cell_size(shortened(label, room, terminal), room), style)
        return strip_of([mark, (" ", ""), name, *((text.rjust(_STAT_WIDTH), how) for text, how in stats)], width)

    def _arrow(self, node: Node) -> str:
        if node.parent is None:
            return ""
        if node.is_tensor:
            return "  "
        return "▾ " if self.name_tree.is_open(node) else "▸ "

    @property
    def _root_label(self) -> str:
        checkpoint = self._view_state.checkpoint
        shown = len(self.name_tree.root.names)
        if checkpoint is None:
            return ""
        return (
            counted(shown, "tensor")
            if shown == len(checkpoint.tensors)
            else f"{shown:,} of {len(checkpoint.tensors):,}"
        )

    @property
    def _columns(self) -> dict[str, Callable[[Node], Span]]:
        columns: dict[str, Callable[[Node], Span]] = {}
        if not self._view_state.has_previous or self.size.width >= _WIDTH_FOR_BOTH_STATS:
            columns["RMS"] = self._rms
        if self._view_state.has_previous:
            columns[symbol("Max Δ", self._terminal)] = self._change
        return columns

    def _rms(self, node: Node) -> Span:
        rms = self._view_state.rms(node.names)
        if rms is None:
            return "", ""
        if math.isinf(rms):
            return "NaN/Inf", "red"
        return _short(number(rms), rms), ""

    def _change(self, node: Node) -> Span:
        change = self._view_state.largest_change(node.names)
        if isinstance(change, float):
            return _short(percent(change), 100 * change, "%"), ""
        if change in ("identical", "changed") and self._view_state.holds_non_finite(node.names):
            return "NaN/Inf", "red"  # NaN equals NaN in a comparison, but "same" would read as healthy
        return ("same", "dim") if change == "identical" else (change[: _STAT_WIDTH - 1], "")


def _short(text: str, value: float, unit: str = "") -> str:
    """Returns the text if it fits a column, or else the value with a single digit."""
    return text if len(text) < _STAT_WIDTH else f"{value:.0e}{unit}"
