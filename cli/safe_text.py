"""Keeps text from a file harmless, wherever it is shown."""

import sys
from contextlib import suppress

from tfdebug.analyzers.core.wording import printable

__all__ = ["defuse_line", "print_to_stderr", "printable"]


def defuse_line(line: str) -> str:
    """Escapes two colons at the start of a line, since GitHub Actions obeys any such line of a log."""
    return line.replace("::", "\\::", 1) if line.lstrip().startswith("::") else line


def print_to_stderr(message: str) -> None:
    """Prints a message after the program's name, and ignores a stderr that is closed."""
    with suppress(OSError):
        print(f"tfdebug: {printable(message)}", file=sys.stderr)
