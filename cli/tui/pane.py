"""The pane beside the tree: one of four pages on what the cursor is at."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import ClassVar, get_args

from msgspec import structs
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from tfdebug.analyzers.commands.browse.open_checkpoint import TensorInDepth
from tfdebug.analyzers.commands.browse.values import Corner, corner_at, grid_shape
from tfdebug.cli.reporters.terminal import Line
from tfdebug.cli.tui.background import BackgroundWorker
from tfdebug.cli.tui.lines import MARK_STYLES, strip_of, width_of
from tfdebug.cli.tui.pages import Subject, Tab, heading, name_lines, page, value_lines
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.tensor import Tensor

TABS: tuple[Tab, ...] = get_args(Tab)

_PLACEHOLDER_DELAY_SECONDS = 0.15
"""The page before stays this long, so that a quick one does not flicker."""
_MIN_WIDTH = 42
"""The width of a tensor's heat map. A narrower pane scrolls."""
_FAR = 2**63
"""A distance that takes any move to the edge."""


class Pane(ScrollView, can_focus=True):
    """Shows the page of the chosen tab, which a background worker draws."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1, 0)"),
        Binding("down,j", "move(1, 0)"),
        Binding("left,h", "move(0, -1)"),
        Binding("right,l", "move(0, 1)"),
        Binding("pageup", "page(-1)"),
        Binding("pagedown", "page(1)"),
        Binding("home", f"move({-_FAR}, {-_FAR})"),
        Binding("end", f"move({_FAR}, 0)"),
    ]

    def __init__(self, worker: BackgroundWorker, subject: Subject) -> None:
        super().__init__()
        self._worker = worker
        self._subject = subject
        self.tab: Tab = TABS[0]
        self._corner: Corner = (0, 0)
        self._lines: list[Line] = []
        self._request = object()
        self._find_extreme: Callable[[], None] | None = None
        """Restarts a pending search for the extreme value, which a redraw would otherwise cancel."""
        self._drawn_size = self.size

    @property
    def tensor(self) -> Tensor | None:
        """The tensor at the cursor; None at a module."""
        node, checkpoint = self._subject.node, self._subject.state.checkpoint
        return checkpoint.tensors.get(node.path) if checkpoint and node.is_tensor else None

    @property
    def heading(self) -> Line:
        chosen = "bold reverse" if self.has_focus else "bold underline"
        tabs = ((f"{number} {tab}", chosen if tab == self.tab else "dim") for number, tab in enumerate(TABS, 1))
        return [span for tab in tabs for span in (tab, ("  ", ""))]

    def show(self, subject: Subject) -> None:
        """Shows another subject. The same tensor in another checkpoint keeps its scroll position."""
        is_other_node = subject.node.path != self._subject.node.path
        if is_other_node:
            self._corner = (0, 0)
        if is_other_node or subject.state.checkpoint != self._subject.state.checkpoint:
            self._find_extreme = None
        if is_other_node or subject.finding != self._subject.finding:
            self.scroll_to(0, 0, animate=False, immediate=True)
        self._subject = subject
        self._draw()

    def choose(self, tab: Tab) -> None:
        self.tab = tab
        self._find_extreme = None
        self.scroll_to(0, 0, animate=False, immediate=True)
        self._draw()

    def show_values_at(self, index: Sequence[int]) -> None:
        if self.tensor is None:
            raise TfdebugError("choose a tensor first")
        self._corner = corner_at(self.tensor, index)
        self.choose("Values")

    def show_extreme(self, show_message: Callable[[str], object]) -> None:
        """Shows the values at the tensor's first NaN or Inf, or else at its largest value."""
        checkpoint = self._subject.state.checkpoint
        if self.tensor is None or checkpoint is None:
            raise TfdebugError("choose a tensor first")

        def go_to_extreme(measured: TensorInDepth) -> None:
            if measured.extreme is not None:
                what = "first NaN or Inf" if measured.stats.nan or measured.stats.inf else "largest value"
                show_message(f"The {what} is at {measured.extreme}.")
            self.show_values_at(measured.extreme or [])

        job = partial(checkpoint.measure_tensor, self.tensor.name)
        self._find_extreme = partial(self._worker.start, job, go_to_extreme, self._show_failure)
        self._find_extreme()

    def action_move(self, rows: int, columns: int) -> None:
        if self.tab == "Values" and self.tensor:
            self._corner = (self._corner[0] + rows, self._corner[1] + columns)
            self._draw()
        else:
            self.scroll_relative(4 * columns, rows, animate=False, immediate=True)

    def action_page(self, direction: int) -> None:
        self.action_move(direction * max(self.size.height - 4, 1), 0)

    def on_resize(self) -> None:
        if self.size != self._drawn_size:  # a longer page counts as a resize too
            self._drawn_size = self.size
            self._draw()

    @property
    def _sized_subject(self) -> Subject:
        terminal = copy(self._subject.terminal)
        terminal.width = max(self.size.width - 1, _MIN_WIDTH)  # less the scroll bar
        return structs.replace(self._subject, terminal=terminal)

    def _draw(self) -> None:
        if self._find_extreme:
            self._find_extreme()
            return
        subject, tab = self._sized_subject, self.tab
        if tab == "Values" and self.tensor and (checkpoint := subject.state.checkpoint):
            height, width = grid_shape(self.tensor.shape)
            top, left = self._corner
            self._corner = max(min(top, height - 1), 0), max(min(left, width - 1), 0)
            job = partial(value_lines, subject, checkpoint, self._corner, self.scrollable_content_region.height)
        else:
            job = partial(page, subject, tab)
        self._request = request = object()
        self._worker.start(job, self._show_lines, self._show_failure)

        def show_placeholder() -> None:
            if self._request is request and self._worker.is_busy:
                self._show_lines(page(subject, tab, None) if subject.node.is_tensor else name_lines(subject))

        self.set_timer(_PLACEHOLDER_DELAY_SECONDS, show_placeholder)

    def _show_failure(self, message: str) -> None:
        self._find_extreme = None
        subject = self._sized_subject
        self._show_lines([*heading(subject), [], *subject.prose(f"{message}.", MARK_STYLES["unread"])])

    def _show_lines(self, lines: list[Line]) -> None:
        self._lines = lines
        self.virtual_size = Size(max(map(width_of, lines), default=0), len(lines))
        self.refresh()

    def render_line(self, y: int) -> Strip:
        left, top = self.scroll_offset
        line = self._lines[top + y] if top + y < len(self._lines) else []
        return strip_of(line, self.scrollable_content_region.width, left)
