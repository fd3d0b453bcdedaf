"""The widgets that take over the keyboard for a while: the prompt, and the help."""

from collections.abc import Callable
from copy import copy

from textual.app import ComposeResult
from textual.containers import Horizontal, VerticalScroll
from textual.events import Key
from textual.screen import ModalScreen
from textual.widgets import Input, Label

from tfdebug.cli.reporters.terminal import Terminal
from tfdebug.cli.tui.bars import help_lines
from tfdebug.cli.tui.lines import Bar


class Help(ModalScreen[None]):
    """The screen that lists the keys, the marks and the statistics."""

    DEFAULT_CSS = "Help VerticalScroll { background: ansi_default; }"

    def __init__(self, terminal: Terminal) -> None:
        super().__init__()
        self._terminal = copy(terminal)
        self._text = Bar()

    def compose(self) -> ComposeResult:
        yield VerticalScroll(self._text)

    def on_resize(self) -> None:
        self._terminal.width = max(self.size.width - 1, 40)
        self._text.show(*help_lines(self._terminal), [], [("Esc goes back.", "dim")])

    def on_key(self, event: Key) -> None:
        if event.key in ("escape", "q", "question_mark", "enter"):
            event.stop()
            self.dismiss()


class Prompt(Horizontal):
    """A question on the last line."""

    DEFAULT_CSS = """
    Prompt { height: 1; display: none; }
    Prompt Label { text-style: bold; color: ansi_cyan; padding-right: 1; }
    Prompt Input { width: 1fr; }
    """

    def __init__(self) -> None:
        super().__init__()
        self._label = Label(markup=False)
        self.input = Input(compact=True)
        self.answer: Callable[[str], None] = lambda _: None

    def compose(self) -> ComposeResult:
        yield from (self._label, self.input)

    def ask(self, question: str, answer: Callable[[str], None], text: str, example: str) -> None:
        """Shows the question with `text` filled in. `answer` is the function for what the user submits."""
        self.answer = answer
        self.display = True
        self._label.update(question)
        with self.input.prevent(Input.Changed):
            self.input.value = text
            self.input.placeholder = example
        self.screen.set_focus(self.input)
