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
from tfdebug.analyzers.commands.browse.values import Corner, corner_at, extent
from tfdebug.cli.reporters.terminal import Line
from tfdebug.cli.tui.background import BackgroundWorker
from tfdebug.cli.tui.grid import value_lines
from tfdebug.cli.tui.lines import MARK_STYLES, strip_of, width_of
from tfdebug.cli.tui.pages import Subject, Tab, heading, name_lines, page
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.tensor import Tensor

TABS: tuple[Tab, ...] = get_args(Tab)

_PATIENCE_SECONDS = 0.15
"""The page before stays this long, so that a quick one does not flicker."""
_NARROWEST = 42
"""What a tensor's heat map takes. A narrower pane scrolls."""
_FAR = 2**63


class Pane(ScrollView, can_focus=True):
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

    def __init__(self, lane: BackgroundWorker, subject: Subject) -> None:
        super().__init__()
        self._lane, self._subject = lane, subject
        self.tab: Tab = TABS[0]
        self._corner: Corner = (0, 0)
        self._lines: list[Line] = []
        self._request = object()
        self._seek: Callable[[], None] | None = None
        """Starts the search for an extreme value that was asked for. A redraw would otherwise give it up."""
        self._drawn_size = self.size

    @property
    def tensor(self) -> Tensor | None:
        node, visit = self._subject.node, self._subject.sight.visit
        return visit.tensors.get(node.path) if visit and node.is_tensor else None

    @property
    def heading(self) -> Line:
        chosen = "bold reverse" if self.has_focus else "bold underline"
        tabs = ((f"{number} {tab}", chosen if tab == self.tab else "dim") for number, tab in enumerate(TABS, 1))
        return [span for tab in tabs for span in (tab, ("  ", ""))]

    def show(self, subject: Subject) -> None:
        """The same tensor in another checkpoint keeps its place."""
        if subject.node.path != self._subject.node.path:
            self._corner = (0, 0)
        if (subject.node.path, subject.sight.visit) != (self._subject.node.path, self._subject.sight.visit):
            self._seek = None
        if (subject.node.path, subject.finding) != (self._subject.node.path, self._subject.finding):
            self.scroll_to(0, 0, animate=False, immediate=True)
        self._subject = subject
        self._draw()

    def choose(self, tab: Tab) -> None:
        self.tab, self._seek = tab, None
        self.scroll_to(0, 0, animate=False, immediate=True)
        self._draw()

    def show_values_at(self, index: Sequence[int]) -> None:
        if self.tensor is None:
            raise TfdebugError("choose a tensor first")
        self._corner = corner_at(self.tensor, index)
        self.choose("Values")

    def show_extreme(self, tell: Callable[[str], object]) -> None:
        if self.tensor is None or (visit := self._subject.sight.visit) is None:
            raise TfdebugError("choose a tensor first")

        def arrive(look: TensorInDepth) -> None:
            if look.extreme is not None:
                what = "first NaN or Inf" if look.stats.nan or look.stats.inf else "largest value"
                tell(f"The {what} is at {look.extreme}.")
            self.show_values_at(look.extreme or [])

        self._seek = partial(self._lane.start, partial(visit.look, self.tensor.name), arrive, self._put_failure)
        self._seek()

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
        terminal.width = max(self.size.width - 1, _NARROWEST)  # less the scroll bar
        return structs.replace(self._subject, terminal=terminal)

    def _draw(self) -> None:
        if self._seek:
            self._seek()
            return
        subject, tab = self._sized_subject, self.tab
        if tab == "Values" and self.tensor and (visit := subject.sight.visit):
            height, width = extent(self.tensor.shape)
            self._corner = max(min(self._corner[0], height - 1), 0), max(min(self._corner[1], width - 1), 0)
            job = partial(value_lines, subject, visit, self._corner, self.scrollable_content_region.height)
        else:
            job = partial(page, subject, tab)
        self._request = request = object()
        self._lane.start(job, self._put, self._put_failure)

        def stand_in() -> None:
            if self._request is request and self._lane.is_busy:
                self._put(page(subject, tab, None) if subject.node.is_tensor else name_lines(subject))

        self.set_timer(_PATIENCE_SECONDS, stand_in)

    def _put_failure(self, message: str) -> None:
        subject, self._seek = self._sized_subject, None
        self._put([*heading(subject), [], *subject.prose(f"{message}.", MARK_STYLES["unread"])])

    def _put(self, lines: list[Line]) -> None:
        self._lines = lines
        self.virtual_size = Size(max(map(width_of, lines), default=0), len(lines))
        self.refresh()

    def render_line(self, y: int) -> Strip:
        left, top = self.scroll_offset
        line = self._lines[top + y] if top + y < len(self._lines) else []
        return strip_of(line, self.scrollable_content_region.width, left)
