"""Streams the events of a Chrome trace, a block of the file at a time."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import msgspec
from msgspec import Struct, field

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError
from tfdebug.loaders.formats.probe import HEAD_BYTES, reject_placeholder_file
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.json_array import ItemTooLongError, JsonArrayStream, UnclosedArrayError
from tfdebug.loaders.io.text import detect_encoding

BLOCK_BYTES = 2**19
_PLAIN_JSON = re.compile(rb"\s*[\[{](?!\0)")
_OPENING = re.compile(r'"traceEvents"\s*:\s*\[', re.ASCII)
_BARE_OPENING = re.compile(r"\s*\[(?=\s*(?:[{\]]|\Z))", re.ASCII)
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?', re.DOTALL)


class Arguments(Struct, gc=False):
    """The `args` of an event that are used.

    An annotation can put anything here, so each is checked where it is used.
    """

    correlation: Any = None
    address: Any = field(default=0, name="Addr")
    bytes: Any = field(default=None, name="Bytes")
    allocated: Any = field(default=None, name="Total Allocated")
    reserved: Any = field(default=0, name="Total Reserved")
    device_type: Any = field(default=0, name="Device Type")
    device_id: Any = field(default=-1, name="Device Id")


class Event(Struct, gc=False):
    """One event, with the fields that the Chrome trace format gives it."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    """The start in microseconds, which `dur` is in too, whatever `displayTimeUnit` says."""
    dur: float | None = None
    args: Arguments | None = None


_DECODER = msgspec.json.Decoder(list[Event], strict=False)
_LENIENT = json.JSONDecoder(strict=False)
"""The slower decoder.

Kineto does not escape what it writes, so real traces hold control characters, NaN and invalid UTF-8.
"""


def read_events(path: str, advance: Callable[[int], None] = lambda _: None) -> Iterator[list[Event]]:
    """Yields the events of a plain or gzipped trace, in batches.

    `advance` is told how many more of the file's bytes were read.
    """
    try:
        with fs.open_binary(path) as file:
            is_gzipped = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            # Where a file is cut short, gzip's `read` would lose all that it had decompressed in that call.
            read = gzip.GzipFile(fileobj=file).read1 if is_gzipped else file.read
            reported = 0
            for events in _batches(path, iter(lambda: read(BLOCK_BYTES), b"")):
                advance(file.tell() - reported)
                reported = file.tell()
                yield events
    except UnicodeError as error:
        raise DamagedFileError(f"its text cannot be decoded ({error})") from error
    except EOFError as error:
        raise _truncated() from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DamagedFileError(f"it cannot be decompressed ({error})") from error
    except OSError as error:
        raise TfdebugError.from_os_error(path, error) from error


def _batches(path: str, byte_blocks: Iterator[bytes]) -> Iterator[list[Event]]:
    head = next(byte_blocks, b"")
    # JSON as a profiler writes it is UTF-8, even where a name holds bytes that are not.
    encoding = "utf-8" if _PLAIN_JSON.match(head) else detect_encoding(head)
    blocks = codecs.iterdecode(chain([head], byte_blocks), encoding, "surrogateescape")
    opening = _skip_to_events(blocks)
    if opening is None:
        if path.endswith((".json", ".json.gz")):
            reject_placeholder_file(head[:HEAD_BYTES], expects_text=True)
        raise TfdebugError(f"{path}: not a Chrome trace; torch.profiler's export_chrome_trace writes one")
    start, is_bare = opening
    array = JsonArrayStream(
        start, blocks, decode_batch=_DECODER.decode, decode_item=_decode_event, max_item_length=limits.MAX_EVENT_BYTES
    )
    try:
        yield from array
    except UnclosedArrayError as error:
        raise _truncated() from error
    except ItemTooLongError as error:
        raise _past_limit(path, "an event") from error
    except json.JSONDecodeError as error:
        raise DamagedFileError(f"its JSON breaks off at {error.doc[error.pos :][:30]!a}") from error
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"an event is malformed ({str(error)[:100]})") from error
    _check_ending(path, array.pending, blocks, is_bare)


def _skip_to_events(blocks: Iterator[str]) -> tuple[str, bool] | None:
    """Returns the text read past the array's bracket, and whether the array is the whole file. None for no trace."""
    head = next(blocks, "")
    if opening := _BARE_OPENING.match(head):
        return head[opening.end() :], True
    if not head.lstrip().startswith("{"):
        return None
    while not _OPENING.search(head) and len(head) < limits.MAX_EVENT_BYTES and (block := next(blocks, "")):
        head += block
    if opening := _OPENING.search(head):
        return head[opening.end() :], False
    if re.match(r'\s*\{\s*"schemaVersion"', head) and head.count("{") > head.count("}"):
        raise _truncated()
    return None


def _decode_event(text: str, start: int) -> tuple[Event, int]:
    event, end = _LENIENT.raw_decode(text, start)
    return msgspec.convert(event, Event, strict=False), end


def _check_ending(path: str, tail: str, blocks: Iterator[str], is_bare: bool) -> None:
    """Checks that the document closes after its events. `tail` starts with the array's closing bracket."""
    for block in blocks:
        tail += block
        if len(tail) > limits.MAX_EVENT_BYTES:
            raise _past_limit(path, "what follows its events")
    ending = _STRING.sub("", tail[1:]).strip()
    if not is_bare and ending.count("}") <= ending.count("{"):
        raise _truncated()
    if is_bare and ending:
        raise DamagedFileError("something follows its array of events")


def _past_limit(path: str, what: str) -> TfdebugError:
    return TfdebugError(f"{path}: {what} is past the limit of {limits.MAX_EVENT_BYTES:,} bytes")


def _truncated() -> DamagedFileError:
    return DamagedFileError("it ends early, as when a job is killed while it writes its trace", DefectKind.TRUNCATED)
