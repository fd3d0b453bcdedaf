"""Keeps text from a file harmless, wherever it is shown."""

import sys
from contextlib import suppress


def printable(text: str) -> str:
    """Spells out control and invisible characters, and the mark that starts a CI runner's command."""
    if not text.isprintable():
        text = "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
    return text.replace("##[", "#\\x23[").replace("##vso[", "#\\x23vso[")


def defuse_line(line: str) -> str:
    """GitHub Actions obeys any line of a log that starts with two colons."""
    return line.replace("::", "\\::", 1) if line.lstrip().startswith("::") else line


def complain(message: str) -> None:
    with suppress(OSError):
        print(f"tfdebug: {printable(message)}", file=sys.stderr)
