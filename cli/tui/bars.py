"""The lines above and below the tree, and the help."""

from collections.abc import Iterator, Mapping

from tfdebug.analyzers.commands.browse.browser import Browser
from tfdebug.analyzers.commands.browse.condition import CHANGE_STATS, OWN_STATS, QUANTILES
from tfdebug.analyzers.commands.browse.view_state import Mark, ViewState
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.cli.reporters.terminal import Line, Terminal
from tfdebug.cli.tui.lines import MARK_STYLES, mark_symbol, shortened_path, width_of

_VERDICTS: dict[Mark, str] = {"error": "FAIL", "warning": "WARN", "unread": "INCOMPLETE", "pending": "NOT YET JUDGED"}
_MEANINGS: dict[Mark, str] = {
    "error": "error",
    "warning": "warning",
    "info": "note",
    "pass": "no finding",
    "pending": "not yet judged",
    "unread": "not checked",
}
_KEYS = {
    "arrows, h j k l": "Move, and open or close a module (also Enter)",
    "Tab": "Switch between the tree and the pane",
    "1 2 3 4": "Statistics and histogram, heat map, values, change",
    "n N": "Go to the next or the previous finding",
    "/": "Filter the names by a text or a glob",
    "[ ]": "Previous or next checkpoint; { } first or last",
    "f": "Find the first checkpoint in which a condition holds",
    "g x": "Go to an index; go to the first NaN or the largest value",
    "z": "Hide or show the tree",
    "Esc": "Stop a search, or show every tensor again",
    "q": "Quit",
}
_MAX_CHECKPOINTS_SHOWN = 12


def title(browser: Browser, state: ViewState, marks: Mapping[int, Mark], activity: str, terminal: Terminal) -> Line:
    """Returns the top line: the verdict, the path, the activity, and the marks of the run's checkpoints.

    `marks` has those of the checkpoints that were opened, by position.
    """
    position, count = browser.position, len(browser.checkpoints)
    style = MARK_STYLES["pass" if state.mark == "info" else state.mark]
    left: Line = [(f"{_VERDICTS.get(state.mark, 'PASS')}  ", f"bold {style}")]
    right: Line = [(f"  {activity}", "cyan")] if activity else []
    if count > 1:
        first = max(min(position - _MAX_CHECKPOINTS_SHOWN // 2, count - _MAX_CHECKPOINTS_SHOWN), 0)
        right.append((f"  {position + 1:,} of {count:,} ", ""))
        for at in range(first, min(first + _MAX_CHECKPOINTS_SHOWN, count)):
            text, style = mark_symbol(marks.get(at, "pending"), terminal)
            right.append((text, f"{style} reverse" if at == position else style))
    room = max(terminal.width - width_of(left + right), 8)
    path = terminal.clean(valid_text(browser.checkpoints[position].path))
    left.append((shortened_path(path, room, terminal), "bold"))
    return [*left, (" " * (terminal.width - width_of(left + right)), ""), *right]


def key_hints(*, is_run: bool, shows_values: bool, is_filtered: bool) -> Line:
    """Returns the bottom line, which lists the keys that are most useful now."""
    hints = {"n": "finding", "/": "search"}
    if is_run:
        hints["[ ]"] = "checkpoint"
    hints |= {"g": "index", "x": "extreme"} if shows_values else {"f": "condition"}
    hints |= {"Esc": "all"} if is_filtered else {"Tab": "pane"}
    hints |= {"?": "help", "q": "quit"}
    return [span for key, what in hints.items() for span in ((key, "bold cyan"), (f" {what}  ", "dim"))]


def help_lines(terminal: Terminal) -> Iterator[Line]:
    for keys, what in _KEYS.items():
        yield from terminal.prose(what, lead=(keys.ljust(17), "bold cyan"))
    yield []
    yield [span for mark, meaning in _MEANINGS.items() for span in (mark_symbol(mark, terminal), (f" {meaning}  ", ""))]
    yield from terminal.prose("A module shows the worst mark and the largest change among its tensors.")
    yield []
    yield from terminal.prose(
        "nan > 0 or inf > 0;  rms > 2 and not zeros > 0 in *.mlp.*", lead=("Conditions  ", "bold")
    )
    yield from terminal.prose(" ".join((*OWN_STATS, *QUANTILES)), lead=("Statistics  ", "bold"))
    yield from terminal.prose(" ".join(CHANGE_STATS), lead=("Changes     ", "bold"))
