"""Keeps text from a file harmless, wherever it is shown."""

import sys
from contextlib import suppress

from tfdebug.analyzers.core.wording import printable

__all__ = ["complain", "defuse_line", "printable"]


def defuse_line(line: str) -> str:
    """GitHub Actions obeys any line of a log that starts with two colons."""
    return line.replace("::", "\\::", 1) if line.lstrip().startswith("::") else line


def complain(message: str) -> None:
    with suppress(OSError):
        print(f"tfdebug: {printable(message)}", file=sys.stderr)
