"""Keeps text from a file harmless, wherever it is shown."""

import sys
from contextlib import suppress

from tfdebug.analyzers.core.wording import printable

__all__ = ["defuse_line", "print_to_stderr", "printable"]


def defuse_line(line: str) -> str:
    """GitHub Actions obeys any line of a log that starts with two colons."""
    return line.replace("::", "\\::", 1) if line.lstrip().startswith("::") else line


def print_to_stderr(message: str) -> None:
    with suppress(OSError):
        print(f"tfdebug: {printable(message)}", file=sys.stderr)
