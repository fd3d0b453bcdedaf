"""The module tree. Only the rows in sight are drawn, which Textual's own tree does not manage for 100,000."""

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
from tfdebug.cli.tui.lines import fitted, sign, strip_of, symbol

_FIGURE_WIDTH = 9
_WIDTH_FOR_BOTH_FIGURES = 48
_DEEPEST_INDENT = 8


class ModuleTree(ScrollView, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)"),
        Binding("down,j", "move(1)"),
        Binding("pageup", "page(-1)"),
        Binding("pagedown", "page(1)"),
        Binding("home", "end(-1)"),
        Binding("end", "end(1)"),
        Binding("left,h", "close"),
        Binding("right,l", "open"),
        Binding("enter,space", "flip"),
    ]

    class Moved(Message):
        pass

    def __init__(self, terminal: Terminal, sight: ViewState) -> None:
        super().__init__()
        self._terminal, self._sight = terminal, sight
        self.outline = NameTree([], set())
        self._cursor = 0
        self._summaries: dict[Node, Line] = {}

    @property
    def node(self) -> Node:
        return self.outline.rows[self._cursor]

    def show(self, sight: ViewState) -> None:
        self._sight, self._summaries = sight, {}
        self.refresh()

    def show_outline(self, outline: NameTree, path: str | None) -> None:
        self.outline, self._summaries = outline, {}
        self.go_to(path)

    def go_to(self, path: str | None) -> None:
        """None is the root."""
        self._put_cursor(0 if path is None else self.outline.reveal(path))

    def action_move(self, by: int) -> None:
        self._put_cursor(self._cursor + by)

    def action_page(self, direction: int) -> None:
        self.action_move(direction * max(self.size.height - 1, 1))

    def action_end(self, direction: int) -> None:
        self.action_move(direction * len(self.outline.rows))

    def action_flip(self) -> None:
        self.outline.set_open(self.node, not self.outline.is_open(self.node))
        self.action_move(0)

    def action_open(self) -> None:
        if self.outline.is_open(self.node):
            self.action_move(1)
        else:
            self.action_flip()

    def action_close(self) -> None:
        if (parent := self.node.parent) and self.outline.is_open(self.node):
            self.action_flip()
        elif parent:
            self._put_cursor(self.outline.rows.index(parent))

    def on_click(self, event: Click) -> None:
        if (row := event.y + self.scroll_offset.y) < len(self.outline.rows):
            self._cursor = row
            self.action_flip()

    def on_resize(self) -> None:
        self._summaries = {}
        self._keep_cursor_in_sight()

    def _put_cursor(self, row: int) -> None:
        self._cursor = min(max(row, 0), len(self.outline.rows) - 1)
        self.virtual_size = Size(1, len(self.outline.rows))
        self._keep_cursor_in_sight()
        self.refresh()
        self.post_message(self.Moved())

    def _keep_cursor_in_sight(self) -> None:
        self.scroll_to_region(Region(0, self._cursor - 1, 1, 3), animate=False, force=True, immediate=True)

    @property
    def heading(self) -> Line:
        titles = "".join(title.rjust(_FIGURE_WIDTH) for title in self._columns)
        return [(titles.rjust(self.scrollable_content_region.width), "dim")]

    def render_line(self, y: int) -> Strip:
        row, width = y + self.scroll_offset.y, self.scrollable_content_region.width
        if row >= len(self.outline.rows):
            return strip_of([], width)
        node, terminal = self.outline.rows[row], self._terminal
        if node not in self._summaries:  # which takes as long as the module has tensors
            self._summaries[node] = [sign(self._sight.mark_of(node), terminal)]
            self._summaries[node] += (figure(node) for figure in self._columns.values())
        mark, *stats = self._summaries[node]
        arrow = "" if node.parent is None else "  " if node.is_tensor else "▾ " if self.outline.is_open(node) else "▸ "
        lead = " " * min(node.depth - 1, _DEEPEST_INDENT) + symbol(arrow, terminal)
        room = max(width - 2 - len(lead) - _FIGURE_WIDTH * len(stats), 1)
        label = terminal.clean(node.label) if node.parent else self._root_label
        style = "" if row != self._cursor else "reverse" if self.has_focus else "bold underline"
        name = (lead + set_cell_size(fitted(label, room, terminal), room), style)
        return strip_of([mark, (" ", ""), name, *((text.rjust(_FIGURE_WIDTH), how) for text, how in stats)], width)

    @property
    def _root_label(self) -> str:
        shown, visit = len(self.outline.root.names), self._sight.visit
        if visit is None:
            return ""
        return counted(shown, "tensor") if shown == len(visit.tensors) else f"{shown:,} of {len(visit.tensors):,}"

    @property
    def _columns(self) -> dict[str, Callable[[Node], Span]]:
        columns: dict[str, Callable[[Node], Span]] = {}
        if not self._sight.has_before or self.size.width >= _WIDTH_FOR_BOTH_FIGURES:
            columns["RMS"] = self._rms
        if self._sight.has_before:
            columns[symbol("Max Δ", self._terminal)] = self._change
        return columns

    def _rms(self, node: Node) -> Span:
        rms = self._sight.rms(node.names)
        if rms is None or math.isinf(rms):
            return ("", "") if rms is None else ("NaN/Inf", "red")
        return _short(number(rms), rms), ""

    def _change(self, node: Node) -> Span:
        change = self._sight.largest_change(node.names)
        if isinstance(change, float):
            return _short(percent(change), 100 * change, "%"), ""
        return ("same", "dim") if change == "identical" else (change[: _FIGURE_WIDTH - 1], "")


def _short(text: str, value: float, unit: str = "") -> str:
    return text if len(text) < _FIGURE_WIDTH else f"{value:.0e}{unit}"
