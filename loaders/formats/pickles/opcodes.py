"""Counts a pickle's opcodes without running them, so that one past the limit is refused before it fills the memory.

`pickletools` takes a microsecond an opcode. A regular expression steps over thousands in one call.
"""

import pickletools
import re
from collections import defaultdict
from functools import cache
from typing import IO

from tfdebug.loaders import limits

_BLOCK_BYTES = 2**20
_RUNS = (4096, 64, 1)
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}


def has_more_opcodes(file: IO[bytes], most: int) -> bool:
    """Whether the pickle at the file's position has more than `most` opcodes. The position is left as it was."""
    start = file.tell()
    count, rest = 0, b""
    while count <= most:
        block = rest + file.read(_BLOCK_BYTES)
        length, found = _step_over(block)
        if not found:  # the end, or damage that the reader will report
            break
        count, rest = count + found, block[length:]
        if length > len(block):  # only ever forward, since going back in a compressed member starts it again
            file.seek(min(file.tell() + length - len(block), limits.MAX_PICKLE_BYTES))
    file.seek(start)
    return count > most


def _step_over(block: bytes) -> tuple[int, int]:
    """Returns the length and the number of the whole opcodes at the start of a block. The last may reach beyond it."""
    runs, length_bytes = _patterns()
    at = count = 0
    while at < len(block):
        for run, pattern in runs:
            while found := pattern.match(block, at):
                at, count = found.end(), count + run
        width = length_bytes.get(block[at : at + 1])
        if width is None or at + width >= len(block):
            break
        at += 1 + width + int.from_bytes(block[at + 1 : at + 1 + width], "little")
        count += 1
    return at, count


@cache
def _patterns() -> tuple[list[tuple[int, re.Pattern[bytes]]], dict[bytes, int]]:
    """Returns patterns for runs of opcodes with short arguments, and the width of the length that some have."""
    by_argument: dict[bytes, bytes] = defaultdict(bytes)
    length_bytes = {}
    for opcode in pickletools.opcodes:
        code, size = opcode.code.encode("latin-1"), opcode.arg.n if opcode.arg else 0
        if width := _LENGTH_BYTES.get(size):
            length_bytes[code] = width
            argument = b"(?:%b)" % b"|".join(b"\\x%02x%b.{%d}" % (n, b"\\x00" * (width - 1), n) for n in range(256))
        elif size == pickletools.UP_TO_NEWLINE:
            argument = rb"[^\n]*+\n" * (2 if opcode.name in ("GLOBAL", "INST") else 1)
        else:
            argument = b"." * size
        if opcode.name != "STOP":
            by_argument[argument] += re.escape(code)
    one = b"|".join(b"[%b]%b" % (by_argument[argument], argument) for argument in sorted(by_argument, key=len))
    return [(run, re.compile(b"(?:%b){%d}+" % (one, run), re.DOTALL)) for run in _RUNS], length_bytes
