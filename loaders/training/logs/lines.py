"""Reads a text log in blocks of whole lines, with a limit on their length."""

import re
from collections.abc import Iterator
from typing import TextIO

from tfdebug.loaders.errors import DamagedFileError

BLOCK = 2**19
"""Characters that are parsed at a time."""

MAX_ROW_LENGTH = 2**24
"""Characters in a row or a line. One of ten thousand metrics takes under a million."""

_ZEROED_LINE = re.compile(r"^.*?\0{16}.*", re.MULTILINE)
"""A line with a run of NULs, which is how lost blocks read after a power cut. A program may print a stray one."""


def line_blocks(text: TextIO, unread: list[str]) -> Iterator[str]:
    """Yields the text in blocks that end where a line does. A zeroed line is emptied, and noted in `unread`."""
    zeroed = 0
    while block := text.read(BLOCK):
        if len(rest := text.readline(MAX_ROW_LENGTH)) == MAX_ROW_LENGTH:
            raise DamagedFileError(f"a line is past the limit of {MAX_ROW_LENGTH:,} characters")
        block += rest
        if "\0" in block:
            before = block.count("\0")
            block = _ZEROED_LINE.sub("", block)
            zeroed += before - block.count("\0")
        yield block
    if zeroed:
        unread.append(f"{zeroed:,} NUL characters stand where rows were lost, as after a crash or a full disk")


def split_lines(block: str) -> list[str]:
    """Returns a block's lines without their breaks. `str.splitlines` would also break within a JSON string."""
    return block.removesuffix("\n").split("\n")
