"""Reads a text log in blocks of whole lines, with a limit on their length."""

import re
from collections.abc import Iterator
from typing import TextIO

from tfdebug.loaders.errors import TfdebugError

BLOCK = 2**19
"""Characters that are parsed at a time."""

MAX_ROW_LENGTH = 2**24
"""Characters in a row or a line. One of ten thousand metrics takes under a million."""

_ZEROED_LINE = re.compile(r"^.*?\0{16}.*", re.MULTILINE)
"""A line with a run of NULs, which is how lost blocks read after a power cut. A program may print a stray one."""
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\x07\x1b\n]*+\x07?)")


class PastLimitError(TfdebugError):
    """A log may be sound, and is past a limit. The message lacks the file's name."""


def line_blocks(text: TextIO, unread: list[str]) -> Iterator[str]:
    """Yields the text in blocks that end where a line does. A zeroed line is emptied, and noted in `unread`."""
    zeroed = 0
    while block := text.read(BLOCK):
        if len(rest := text.readline(MAX_ROW_LENGTH)) == MAX_ROW_LENGTH:
            raise PastLimitError(f"a line is past the limit of {MAX_ROW_LENGTH:,} characters")
        block += rest
        if "\0" in block:
            before = block.count("\0")
            block = _ZEROED_LINE.sub("", block)
            zeroed += before - block.count("\0")
        yield block
    if zeroed:
        unread.append(f"{zeroed:,} NUL characters replace lost rows, as happens after a crash or on a full disk")


def without_escapes(block: str) -> str:
    """Returns printed text without its colours and cursor movements."""
    block = _ESCAPE.sub("", block) if "\x1b" in block else block
    return re.sub("\b+", "\n", block) if "\b" in block else block  # backspaces start a bar's next drawing


def split_lines(block: str) -> list[str]:
    """Returns a block's lines without their breaks. `str.splitlines` would also break within a JSON string."""
    return block.removesuffix("\n").split("\n")
