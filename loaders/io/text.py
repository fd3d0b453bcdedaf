"""Turns bytes into text. charset-normalizer finds the encoding, and is imported only when it is needed."""

import io
import math
import re
from typing import TYPE_CHECKING, BinaryIO, TextIO

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

_CANDIDATES = {"utf_8": 0, "utf_16": 0, "utf_32": 0, "cp1252": 1, "latin_1": 2, "utf_16_le": 3, "utf_16_be": 3}
"""Each encoding with its priority, since the later ones fit nearly any bytes. The library settles ties."""

_PLAIN = rb"[\0-\x7f]++|[\x80-\xff]\0"  # ASCII, or a Western letter in UTF-16
_SAMPLE = re.compile(rb"(?:%b)*+(?:[\x80-\xff]++[\0-\x7f]{1,4})?" % _PLAIN)
"""The text up to just past its first bytes that are not plain. The library rejects an encoding for one bad byte, and
both a first block and a killed job's log can end with half a character."""


def detect_encoding(head: bytes) -> str:
    """Returns the codec for a text, given all of it or its first block. The codec drops a byte order mark."""
    from charset_normalizer import from_bytes

    sample = head[: _SAMPLE.match(head).end()].rstrip(b"\0")  # type: ignore[union-attr]
    matches = from_bytes(
        sample + bytes(-len(sample) % 4),  # whole units of UTF-16 and UTF-32
        cp_isolation=list(_CANDIDATES),
        threshold=math.inf,  # any limit on "mess" rejects valid text, such as progress bars and vocabularies
        steps=1,
        preemptive_behaviour=False,
    )
    encoding = min(matches, key=_priority).encoding
    return "utf_8_sig" if encoding == "utf_8" else encoding


def _priority(match: "CharsetMatch") -> tuple[bool, int]:
    """Sort key. UTF-16 without a byte order mark can be valid UTF-8 too, but no text has NULs at its start."""
    return "\0" in str(match).rstrip("\0")[:4], _CANDIDATES[match.encoding]


def decode_text(data: bytes) -> str:
    """Returns the text of a whole file. Raises `UnicodeError` if part of it does not fit its encoding."""
    return data.decode(detect_encoding(data))


def text_stream(stream: BinaryIO, encoding: str) -> TextIO:
    """Wraps an open file as text with Unix line breaks. A byte that does not fit the encoding becomes U+FFFD."""
    return io.TextIOWrapper(stream, encoding, errors="replace")
