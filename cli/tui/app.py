"""The screen: its layout, its keys, and the measuring behind it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from typing import ClassVar

from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.widgets import Input

from tfdebug.analyzers.commands.browse.browser import Browser
from tfdebug.analyzers.commands.browse.condition import parse_condition
from tfdebug.analyzers.commands.browse.module_tree import NameTree, matching
from tfdebug.analyzers.commands.browse.open_checkpoint import OpenCheckpoint
from tfdebug.analyzers.commands.browse.report import BrowseReport
from tfdebug.analyzers.commands.browse.view_state import Mark, ViewState
from tfdebug.analyzers.compute.kernels.jit import compile_listeners
from tfdebug.analyzers.core.report import Finding
from tfdebug.analyzers.core.wording import byte_size, counted
from tfdebug.cli.reporters.terminal import Terminal
from tfdebug.cli.tui import bars
from tfdebug.cli.tui.background import BackgroundWorker, NewPool
from tfdebug.cli.tui.lines import Bar
from tfdebug.cli.tui.overlays import Help, Prompt
from tfdebug.cli.tui.pages import Subject
from tfdebug.cli.tui.pane import TABS, Pane
from tfdebug.cli.tui.tree import ModuleTree
from tfdebug.loaders.errors import TfdebugError

_MOST_OPENED = 500
"""A search that finds more tensors leaves their modules closed."""
_MOST_MESSAGE_LINES = 4
_INDEX = re.compile(r"\[?\s*(?:[0-9]{1,19}(?:[,\s]+|(?=\]|$)))+\]?")


class BrowseApp(App[BaseException]):
    """`run` returns what stopped it, unless that was the key to quit."""

    ENABLE_COMMAND_PALETTE = False
    ALLOW_SELECT = False
    AUTO_FOCUS = "ModuleTree, VerticalScroll"
    CSS = """
    * { scrollbar-size: 1 1; scrollbar-color: ansi_bright_black; scrollbar-background: ansi_default; }
    #left { width: 36%; min-width: 35; max-width: 64; border-right: solid ansi_bright_black; margin-right: 1; }
    #right { width: 1fr; }
    ModuleTree { overflow: hidden auto; scrollbar-gutter: stable; }
    ModuleTree, Pane { height: 1fr; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q", "quit"),
        Binding("ctrl+c", "interrupt", priority=True),
        Binding("n", "next_finding(1)"),
        Binding("N", "next_finding(-1)"),
        Binding("right_square_bracket", "step(1)"),
        Binding("left_square_bracket", "step(-1)"),
        Binding("right_curly_bracket", "step_to_end(-1)"),
        Binding("left_curly_bracket", "step_to_end(0)"),
        # These act before the next key is routed, so that what is typed at once goes into the answer.
        Binding("slash", "ask_name", priority=True),
        Binding("f", "ask_condition", priority=True),
        Binding("g", "ask_index", priority=True),
        Binding("x", "extreme"),
        Binding("z", "zoom"),
        Binding("escape", "escape"),
        Binding("question_mark", "help"),
        *(Binding(str(number + 1), f"tab({number})") for number in range(len(TABS))),
    ]

    def __init__(self, browser: Browser, terminal: Terminal, new_pool: NewPool) -> None:
        super().__init__()
        self.theme, self.animation_level = "ansi-dark", "none"  # the terminal's own colours, as in every report
        self._browser, self._terminal = browser, copy(terminal)
        self._lanes = self._scan, self._search, self._look = [
            BackgroundWorker(new_pool, self.call_later) for _ in range(3)
        ]
        self._sight = ViewState(None)
        self._marks: dict[int, Mark] = {}
        self._finding: Finding | None = None
        self._has_compiled = False
        self._names: list[str] = []
        self._opened: set[str] = set()
        self._wanted = self._condition = ""
        self._found: set[str] | None = None
        """The tensors for which a condition held, while the tree shows only those."""

        self._tree = ModuleTree(terminal, self._sight)
        self._pane = Pane(self._look, Subject(self._sight, self._tree.node, terminal))
        self._title, self._columns, self._tabs, self._message, self._keys = (Bar() for _ in range(5))
        self._left, self._prompt = Vertical(self._columns, self._tree, id="left"), Prompt()

    @property
    def is_busy(self) -> bool:
        return any(lane.is_busy for lane in self._lanes)

    def compose(self) -> ComposeResult:
        yield self._title
        yield Horizontal(self._left, Vertical(self._tabs, self._pane, id="right"))
        yield from (self._message, self._keys, self._prompt)

    def on_mount(self) -> None:
        self._tell(" ".join(self._browser.remarks))
        compile_listeners.append(self._note_compiling)
        self._visit()
        self.set_interval(0.2, self._draw_bars)

    def _note_compiling(self) -> None:
        self._has_compiled = True

    def on_unmount(self) -> None:
        with suppress(ValueError):  # a bug may have struck before it was mounted
            compile_listeners.remove(self._note_compiling)
        for lane in self._lanes:
            lane.close()

    def action_interrupt(self) -> None:
        self.exit(KeyboardInterrupt())

    def _handle_exception(self, error: Exception) -> None:
        """Textual would print a traceback and exit 1, which here means a finding. It has no public way to say no."""
        self.exit(error)

    # Measuring

    def _visit(self) -> None:
        """Headers, then their findings, then figures and all findings, then the change; each is shown as it comes."""
        place, self._finding = self._browser.place, None

        def opened(visit: OpenCheckpoint) -> None:
            if (names := list(visit.tensors)) != self._names:
                self._names = names
                self._lay_out()
            self._see(visit)
            self._scan.start(visit.judge_headers, lambda _: headers_judged(visit), partial(self._see, visit))

        def headers_judged(visit: OpenCheckpoint) -> None:
            if visit.findings:
                self._see(visit)
            self._scan.start(visit.inspect, lambda _: inspected(visit), partial(self._see, visit))

        def inspected(visit: OpenCheckpoint) -> None:
            self._see(visit)
            if visit.before:
                self._scan.start(visit.measure_change, lambda _: self._see(visit), partial(self._see, visit))

        self._scan.start(lambda _: self._browser.visit(place), opened, partial(self._see, None))
        self._see(None)

    def _see(self, visit: OpenCheckpoint | None, failure: str | None = None) -> None:
        self._sight = ViewState(visit, has_before=self._browser.place > 0, failure=failure)
        self._marks[self._browser.place] = self._sight.mark
        self._tree.show(self._sight)
        self.on_module_tree_moved()

    def action_step(self, by: int) -> None:
        with self._telling_errors():
            self._browser.step(by)
            self._visit()

    def action_step_to_end(self, end: int) -> None:
        self.action_step(end % len(self._browser.saves) - self._browser.place)

    def action_next_finding(self, by: int) -> None:
        findings = self._sight.findings
        if not findings:
            excuses = {"pending": "Not yet judged.", "unread": "No finding, but not all of it could be checked."}
            self._tell(excuses.get(self._sight.mark, "No findings."))
            return
        at = ((findings.index(self._finding) + by) if self._finding in findings else min(by, 0)) % len(findings)
        self._finding = finding = findings[at]
        present = set(self._names)
        names = [name for name in finding.tensors if name in present]
        if names and names[0] not in self._tree.outline.root.names:
            self._show_all()
        self._tree.go_to(names[0] if names else None)
        scope = f", in {counted(len(finding.tensors), 'tensor')}" if finding.tensors else ""
        self._tell(f"Finding {at + 1:,} of {len(findings):,}: {finding.severity} {finding.rule}{scope}.")

    # Searching

    def action_ask_name(self) -> None:
        self._ask("Name", self._keep_names, self._wanted, "a text, or a glob such as layers.*.mlp")

    def _keep_names(self, wanted: str) -> None:
        if (wanted.strip(), None) != (self._wanted, self._found):
            self._wanted, self._found = wanted.strip(), None
            self._lay_out(to_first=bool(self._wanted))
        shown = len(self._tree.outline.root.names)
        self._tell(f"{shown:,} of {counted(len(self._names), 'name')} match; Esc shows all." if self._wanted else "")

    def action_ask_condition(self) -> None:
        self._ask("First checkpoint where", self._find_first, self._condition, "nan > 0, or rms > 2 in mlp")

    def _find_first(self, text: str) -> None:
        self._condition = text
        self._search.start(partial(self._browser.first, parse_condition(text)), self._go_to_found, self._tell_error)

    def _go_to_found(self, report: BrowseReport) -> None:
        if not report.tensors:
            self._tell(report.summary.headline)
            return
        self._tell(f"{report.summary.headline} The tree shows where; Esc shows all.")
        self._wanted, self._found = "", {match.name for match in report.tensors}
        self._names = [match.name for match in report.tensors]  # until that checkpoint's headers are read
        self._browser.place = len(report.checkpoints) - 1
        self._visit()
        self._lay_out(to_first=True)

    def _show_all(self) -> None:
        if self._is_narrowed:
            self._wanted, self._found = "", None
            self._lay_out()

    def _lay_out(self, *, to_first: bool = False) -> None:
        node, names = self._tree.node, self._names
        if self._found is not None:
            names = [name for name in names if name in self._found]
        elif self._wanted:
            names = matching(names, self._wanted)
        outline = NameTree(names, set() if self._is_narrowed else self._opened)
        if self._is_narrowed and len(names) <= _MOST_OPENED:
            outline.open_all()
        if to_first:
            node = next((row for row in outline.rows if row.is_tensor), outline.root)
        self._tree.show_outline(outline, node.path if node.parent else None)

    # The pane

    def on_module_tree_moved(self) -> None:
        self._pane.show(Subject(self._sight, self._tree.node, self._terminal, self._finding))
        self._draw_bars()

    def action_tab(self, number: int) -> None:
        self._pane.choose(TABS[number])
        self._draw_bars()

    def action_ask_index(self) -> None:
        self._ask("Values at", self._go_to_index, "", "an index such as 17, 402")

    def _go_to_index(self, text: str) -> None:
        if not _INDEX.fullmatch(text.strip()):
            raise TfdebugError(f"{text!r} is not an index such as 17, 402")
        self._pane.show_values_at([int(each) for each in re.findall("[0-9]+", text)])

    def action_extreme(self) -> None:
        with self._telling_errors():
            self._pane.show_extreme(self._tell)

    def action_zoom(self) -> None:
        self._left.display = not self._left.display
        self.set_focus(self._tree if self._left.display else self._pane)

    def action_help(self) -> None:
        self.push_screen(Help(self._terminal))

    # Questions and messages

    def _ask(self, question: str, answer: Callable[[str], None], text: str, example: str) -> None:
        if isinstance(self.screen, Help):
            self.pop_screen()
        self._tell("")
        self._keys.display = False
        self._prompt.ask(question, answer, text, example)

    def on_key(self) -> None:
        """A message lasts until the next key, whose action comes after this."""
        self._tell("")

    def on_input_changed(self, event: Input.Changed) -> None:
        is_latest = event.value == self._prompt.input.value
        if is_latest and self._prompt.display and self._prompt.answer == self._keep_names:
            self._keep_names(event.value)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        """A mistake leaves the question open, to be corrected."""
        with self._telling_errors():
            if event.value.strip():
                self._prompt.answer(event.value)
            self._close_prompt()

    def _close_prompt(self) -> None:
        self._prompt.display, self._keys.display = False, True
        self.set_focus(self._tree if self._left.display else self._pane)

    def action_escape(self) -> None:
        if self._prompt.display:
            self._close_prompt()
            if self._prompt.answer == self._keep_names:
                self._show_all()
        elif self._search.is_busy:
            self._search.cancel()
            self._tell("The search was stopped.")
        else:
            self._show_all()

    @contextmanager
    def _telling_errors(self) -> Iterator[None]:
        try:
            yield
        except TfdebugError as error:
            self._tell_error(str(error))

    def _tell_error(self, message: str) -> None:
        self._tell(message, "red")

    def _tell(self, message: str, style: str = "") -> None:
        self._terminal.width = max(self.size.width, 40)
        self._message.show(*list(self._terminal.prose(message, style))[:_MOST_MESSAGE_LINES])

    def on_descendant_focus(self) -> None:
        if self._prompt.display and self.focused in (self._tree, self._pane):
            self._close_prompt()
        self._draw_bars()

    def _draw_bars(self) -> None:
        self._terminal.width = max(self.size.width, 40)
        self._title.show(bars.title(self._browser, self._sight, self._marks, self._activity, self._terminal))
        self._columns.show(self._tree.heading)
        self._tabs.show(self._pane.heading)
        is_run, shows_values = len(self._browser.saves) > 1, self._pane.tab == "Values"
        self._keys.show(bars.key_hints(is_run=is_run, shows_values=shows_values, is_narrowed=self._is_narrowed))

    @property
    def _is_narrowed(self) -> bool:
        return bool(self._wanted) or self._found is not None

    @property
    def _activity(self) -> str:
        if self._search.is_busy:
            return f"searching, {byte_size(self._search.read_bytes)} read"
        self._has_compiled &= self.is_busy
        if self._has_compiled and not 0 < self._scan.read_bytes < self._scan.planned_bytes:
            return "compiling kernels, once"
        if not self._scan.is_busy:
            return ""
        doing = "opening" if self._sight.visit is None else "comparing" if self._sight.inspection else "measuring"
        read, planned = self._scan.read_bytes, self._scan.planned_bytes
        return f"{doing} {100 * read // planned}%" if read < planned else doing
