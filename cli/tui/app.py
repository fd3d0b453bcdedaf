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
from tfdebug.analyzers.commands.browse.module_tree import NameTree, matching_names
from tfdebug.analyzers.commands.browse.open_checkpoint import OpenCheckpoint
from tfdebug.analyzers.commands.browse.report import BrowseReport
from tfdebug.analyzers.commands.browse.view_state import Mark, ViewState
from tfdebug.analyzers.compute.jit.kernel import compile_listeners
from tfdebug.analyzers.core.globs import stored_name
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

_MAX_REVEALED_TENSORS = 500
"""A search that finds more tensors leaves their modules closed."""
_MAX_MESSAGE_LINES = 4
_INDEX = re.compile(r"\[?\s*(?:[0-9]{1,19}(?:[,\s]+|(?=\]|$)))+\]?")


class BrowseApp(App[BaseException]):
    """The Textual app. Its `run` returns the exception that stopped it, or None if the user quit."""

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
        self.theme = "ansi-dark"  # the terminal's own colours, as in every report
        self.animation_level = "none"
        self._browser = browser
        self._terminal = copy(terminal)
        self._scan_worker = BackgroundWorker(new_pool, self.call_later)
        self._search_worker = BackgroundWorker(new_pool, self.call_later)
        self._pane_worker = BackgroundWorker(new_pool, self.call_later)
        self._background = (self._scan_worker, self._search_worker, self._pane_worker)
        self._view_state = ViewState(None)
        self._marks: dict[int, Mark] = {}
        """The mark of each checkpoint that has been opened, by its position."""
        self._finding: Finding | None = None
        self._has_compiled = False
        self._names: list[str] = []
        self._opened: set[str] = set()
        """The paths of the open modules."""
        self._name_filter = ""
        self._condition = ""
        self._found: set[str] | None = None
        """The tensors for which a condition held, while the tree shows only those."""

        self._tree = ModuleTree(terminal, self._view_state)
        self._pane = Pane(self._pane_worker, Subject(self._view_state, self._tree.node, terminal))
        self._title, self._columns, self._tabs, self._message, self._keys = (Bar() for _ in range(5))
        self._left = Vertical(self._columns, self._tree, id="left")
        self._prompt = Prompt()

    @property
    def is_busy(self) -> bool:
        return any(worker.is_busy for worker in self._background)

    def compose(self) -> ComposeResult:
        yield self._title
        yield Horizontal(self._left, Vertical(self._tabs, self._pane, id="right"))
        yield from (self._message, self._keys, self._prompt)

    def on_mount(self) -> None:
        self._show_message(" ".join(self._browser.remarks))
        compile_listeners.append(self._note_compiling)
        self._open_current()
        self.set_interval(0.2, self._draw_bars)

    def _note_compiling(self, _message: str) -> None:
        self._has_compiled = True

    def on_unmount(self) -> None:
        with suppress(ValueError):  # a bug may have struck before it was mounted
            compile_listeners.remove(self._note_compiling)
        for worker in self._background:
            worker.close()

    def action_interrupt(self) -> None:
        self.exit(KeyboardInterrupt())

    def _handle_exception(self, error: Exception) -> None:
        """Hands the exception to the caller of `run`.

        Textual would print a traceback and exit 1, which here means a finding, and it has no public way to turn that
        off.
        """
        self.exit(error)

    # Measuring

    def _open_current(self) -> None:
        """Opens and measures the current checkpoint in stages, and shows each as it ends.

        They are the headers, their findings, the statistics with all findings, and the change.
        """
        position = self._browser.position
        self._finding = None

        def opened(checkpoint: OpenCheckpoint) -> None:
            names = list(checkpoint.tensors)
            if names != self._names:
                self._names = names
                self._rebuild_tree()
            self._show_state(checkpoint)
            self._scan_worker.start(
                checkpoint.judge_headers, lambda _: headers_judged(checkpoint), partial(self._show_state, checkpoint)
            )

        def headers_judged(checkpoint: OpenCheckpoint) -> None:
            if checkpoint.findings:
                self._show_state(checkpoint)
            self._scan_worker.start(
                checkpoint.inspect, lambda _: inspected(checkpoint), partial(self._show_state, checkpoint)
            )

        def inspected(checkpoint: OpenCheckpoint) -> None:
            self._show_state(checkpoint)
            if checkpoint.previous:
                self._scan_worker.start(
                    checkpoint.measure_change,
                    lambda _: self._show_state(checkpoint),
                    partial(self._show_state, checkpoint),
                )

        self._scan_worker.start(
            lambda _: self._browser.checkpoint_at(position), opened, partial(self._show_state, None)
        )
        self._show_state(None)

    def _show_state(self, checkpoint: OpenCheckpoint | None, failure: str | None = None) -> None:
        """Shows what is known of the checkpoint by now."""
        self._view_state = ViewState(checkpoint, has_previous=self._browser.position > 0, failure=failure)
        self._marks[self._browser.position] = self._view_state.mark
        self._tree.show(self._view_state)
        self.on_module_tree_moved()

    def action_step(self, by: int) -> None:
        with self._showing_errors():
            self._browser.move(by)
            self._open_current()

    def action_step_to_end(self, end: int) -> None:
        """Goes to the first checkpoint if `end` is 0, and to the last if it is -1."""
        self.action_step(end % len(self._browser.checkpoints) - self._browser.position)

    def action_next_finding(self, by: int) -> None:
        findings = self._view_state.findings
        if not findings:
            reasons = {
                "pending": "Not yet judged.",
                "unread": "No findings, but part of the checkpoint could not be checked.",
            }
            self._show_message(reasons.get(self._view_state.mark, "No findings."))
            return
        if self._finding in findings:
            at = (findings.index(self._finding) + by) % len(findings)
        else:
            at = 0 if by > 0 else len(findings) - 1
        self._finding = finding = findings[at]
        present = set(self._names)
        names = [name for name in dict.fromkeys(map(stored_name, finding.tensors)) if name in present]
        if names and names[0] not in self._tree.name_tree.root.names:
            self._show_all()
        self._tree.go_to(names[0] if names else None)
        scope = f", in {counted(len(finding.tensors), 'tensor')}" if finding.tensors else ""
        self._show_message(f"Finding {at + 1:,} of {len(findings):,}: {finding.severity} {finding.rule}{scope}.")

    # Searching

    def action_ask_name(self) -> None:
        self._ask("Name", self._filter_names, self._name_filter, "a text, or a glob such as layers.*.mlp")

    def _filter_names(self, wanted: str) -> None:
        wanted = wanted.strip()
        if wanted != self._name_filter or self._found is not None:
            self._name_filter = wanted
            self._found = None
            self._rebuild_tree(to_first=bool(self._name_filter))
        shown = len(self._tree.name_tree.root.names)
        self._show_message(
            f"{shown:,} of {counted(len(self._names), 'name')} match; Esc shows all." if self._name_filter else ""
        )

    def action_ask_condition(self) -> None:
        self._ask("First checkpoint where", self._find_first, self._condition, "nan > 0, or rms > 2 in mlp")

    def _find_first(self, text: str) -> None:
        self._condition = text
        job = partial(self._browser.find_first, parse_condition(text))
        self._search_worker.start(job, self._go_to_found, self._show_error)

    def _go_to_found(self, report: BrowseReport) -> None:
        if not report.tensors:
            self._show_message(report.summary.headline)
            return
        self._show_message(f"{report.summary.headline} The tree shows where; Esc shows all.")
        self._name_filter = ""
        self._found = {match.name for match in report.tensors}
        self._names = [match.name for match in report.tensors]  # until that checkpoint's headers are read
        self._browser.position = len(report.checkpoints) - 1
        self._open_current()
        self._rebuild_tree(to_first=True)

    def _show_all(self) -> None:
        if self._is_filtered:
            self._name_filter = ""
            self._found = None
            self._rebuild_tree()

    def _rebuild_tree(self, *, to_first: bool = False) -> None:
        """Builds the tree from the names that pass the filter. The cursor stays, or goes to the first tensor."""
        node, names = self._tree.node, self._names
        if self._found is not None:
            names = [name for name in names if name in self._found]
        elif self._name_filter:
            names = matching_names(names, self._name_filter)
        name_tree = NameTree(names, set() if self._is_filtered else self._opened)
        if self._is_filtered and len(names) <= _MAX_REVEALED_TENSORS:
            name_tree.open_all()
        if to_first:
            node = next((row for row in name_tree.rows if row.is_tensor), name_tree.root)
        self._tree.show_tree(name_tree, node.path if node.parent else None)

    # The pane

    def on_module_tree_moved(self) -> None:
        self._pane.show(Subject(self._view_state, self._tree.node, self._terminal, self._finding))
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
        with self._showing_errors():
            self._pane.show_extreme(self._show_message)

    def action_zoom(self) -> None:
        self._left.display = not self._left.display
        self.set_focus(self._tree if self._left.display else self._pane)

    def action_help(self) -> None:
        self.push_screen(Help(self._terminal))

    # Questions and messages

    def _ask(self, question: str, answer: Callable[[str], None], text: str, example: str) -> None:
        if isinstance(self.screen, Help):
            self.pop_screen()
        self._show_message("")
        self._keys.display = False
        self._prompt.ask(question, answer, text, example)

    def on_key(self) -> None:
        """Clears the message, which lasts until the next key. That key's action comes after this."""
        self._show_message("")

    def on_input_changed(self, event: Input.Changed) -> None:
        is_latest = event.value == self._prompt.input.value
        if is_latest and self._prompt.display and self._prompt.answer == self._filter_names:
            self._filter_names(event.value)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        """Acts on the answer. A mistake leaves the question open, to be corrected."""
        with self._showing_errors():
            if event.value.strip():
                self._prompt.answer(event.value)
            self._close_prompt()

    def _close_prompt(self) -> None:
        self._prompt.display = False
        self._keys.display = True
        self.set_focus(self._tree if self._left.display else self._pane)

    def action_escape(self) -> None:
        if self._prompt.display:
            self._close_prompt()
            if self._prompt.answer == self._filter_names:
                self._show_all()
        elif self._search_worker.is_busy:
            self._search_worker.cancel()
            self._show_message("The search was stopped.")
        else:
            self._show_all()

    @contextmanager
    def _showing_errors(self) -> Iterator[None]:
        try:
            yield
        except TfdebugError as error:
            self._show_error(str(error))

    def _show_error(self, message: str) -> None:
        self._show_message(message, "red")

    def _show_message(self, message: str, style: str = "") -> None:
        self._terminal.width = max(self.size.width, 40)
        self._message.show(*list(self._terminal.prose(message, style))[:_MAX_MESSAGE_LINES])

    def on_descendant_focus(self) -> None:
        if self._prompt.display and self.focused in (self._tree, self._pane):
            self._close_prompt()
        self._draw_bars()

    def _draw_bars(self) -> None:
        self._terminal.width = max(self.size.width, 40)
        self._title.show(bars.title(self._browser, self._view_state, self._marks, self._activity, self._terminal))
        self._columns.show(self._tree.heading)
        self._tabs.show(self._pane.heading)
        is_run = len(self._browser.checkpoints) > 1
        shows_values = self._pane.tab == "Values"
        self._keys.show(bars.key_hints(is_run=is_run, shows_values=shows_values, is_filtered=self._is_filtered))

    @property
    def _is_filtered(self) -> bool:
        return bool(self._name_filter) or self._found is not None

    @property
    def _activity(self) -> str:
        """What the background workers are doing, for the title bar."""
        if self._search_worker.is_busy:
            return f"searching, {byte_size(self._search_worker.read_bytes)} read"
        self._has_compiled &= self.is_busy
        if self._has_compiled and not 0 < self._scan_worker.read_bytes < self._scan_worker.planned_bytes:
            return "compiling kernels"
        if not self._scan_worker.is_busy:
            return ""
        doing = "comparing" if self._view_state.inspection else "measuring"
        if self._view_state.checkpoint is None:
            doing = "opening"
        read, planned = self._scan_worker.read_bytes, self._scan_worker.planned_bytes
        return f"{doing} {100 * read // planned}%" if read < planned else doing
