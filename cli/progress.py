"""Shows progress on stderr."""

import sys
import threading
from typing import TYPE_CHECKING, Self

from tfdebug.analyzers.compute.jit.kernel import compile_listeners
from tfdebug.cli.safe_text import print_to_stderr

if TYPE_CHECKING:
    import rich.progress

_BAR_DELAY_SECONDS = 0.5


class Progress:
    """Shows a bar with throughput once a command has taken a while, and a line when kernels compile.

    A timer starts the bar, since a slow disk or server may keep the first byte waiting. Without a total it pulses.
    """

    def __init__(self, quiet: bool, activity: str = "Reading") -> None:
        self._quiet, self._activity = quiet, activity
        self._wants_bar = not quiet and sys.stderr is not None and sys.stderr.isatty()
        self._said: set[str] = set()
        self._done = self._total = 0
        self._bar: rich.progress.Progress | None = None
        self._timer = threading.Timer(_BAR_DELAY_SECONDS, self._show_bar)
        self._timer.daemon = True
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        compile_listeners.append(self._say_compiling)
        if self._wants_bar:
            self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        compile_listeners.remove(self._say_compiling)
        with self._lock:
            self._timer.cancel()
            self._wants_bar = False
            if self._bar is not None:
                self._bar.stop()

    def update(self, done: int, total: int) -> None:
        """Takes the number of bytes read so far, and the number to read."""
        with self._lock:
            self._done, self._total = done, total
            if self._bar is not None:
                self._bar.update(self._bar.task_ids[0], completed=done, total=total or None)

    def _show_bar(self) -> None:
        with self._lock:
            if self._wants_bar:
                self._bar = _start_bar(self._activity, self._done, self._total or None)

    def _say_compiling(self, message: str) -> None:
        if not self._quiet and message not in self._said:
            self._said.add(message)
            print_to_stderr(message)


def _start_bar(activity: str, done: int, total: int | None) -> "rich.progress.Progress":
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    bar = progress.Progress(
        activity,
        *columns,
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task("", completed=done, total=total)
    bar.start()
    return bar
