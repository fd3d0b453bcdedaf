"""Streams the events of a Chrome trace, a block of the file at a time.

A block is cut where two events seem to meet, and decoded as one array. Only a true boundary gives valid JSON, so a
wrong guess is noticed, and that block is then read event by event.
"""

import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec import Struct, field

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError
from tfdebug.loaders.formats.probe import HEAD_BYTES, reject_placeholder_file
from tfdebug.loaders.io import fs

BLOCK_BYTES = 2**20
_OPENING = re.compile(rb'"traceEvents"\s*:\s*\[')
_BARE_OPENING = re.compile(rb"\s*\[(?=\s*(?:[{\]]|\Z))")
_LAST_BOUNDARY = re.compile(rb"(?s).*\}(?=\s*,\s*\{)")
_SEPARATOR = re.compile(r"[\s,]*")
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+"?', re.DOTALL)
_LONGEST_TOKEN = len("-Infinity")


class Arguments(Struct, gc=False):
    """An annotation can put anything under these keys, so each is checked where it is used."""

    correlation: Any = None
    address: Any = field(default=0, name="Addr")
    bytes: Any = field(default=None, name="Bytes")
    allocated: Any = field(default=None, name="Total Allocated")
    reserved: Any = field(default=0, name="Total Reserved")
    device_type: Any = field(default=0, name="Device Type")
    device_id: Any = field(default=-1, name="Device Id")


class Event(Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    """In microseconds, as is `dur`, whatever `displayTimeUnit` says."""
    dur: float | None = None
    args: Arguments | None = None


_DECODER = msgspec.json.Decoder(list[Event], strict=False)
_LENIENT = json.JSONDecoder(strict=False)
"""Kineto does not escape what it writes, so real traces hold control characters, NaN and invalid UTF-8."""


def read_events(path: str, advance: Callable[[int], None] = lambda _: None) -> Iterator[list[Event]]:
    """`advance` is told how many more of the file's bytes were read."""
    try:
        with fs.open_binary(path) as file:
            is_gzipped = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            # Where a file is cut short, gzip's `read` would lose all that it had decompressed in that call.
            read, told = gzip.GzipFile(fileobj=file).read1 if is_gzipped else file.read, 0
            for events in _batches(path, lambda: read(BLOCK_BYTES)):
                advance(file.tell() - told)
                told = file.tell()
                yield events
    except EOFError as error:
        raise _truncated() from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DamagedFileError(f"it cannot be decompressed ({error})") from error
    except OSError as error:
        raise TfdebugError.from_os_error(path, error) from error


def _batches(path: str, read: Callable[[], bytes]) -> Iterator[list[Event]]:
    pending, is_bare = _skip_to_events(path, read)
    while True:
        block = read()
        pending += block
        events, pending = (_up_to_last_boundary(pending) if block else None) or _one_by_one(pending)
        yield events
        if pending.startswith(b"]"):
            break
        if not block:
            raise _truncated()
        _check_size(path, pending, "an event")
    while block := read():
        _check_size(path, pending := pending + block, "what follows its events")
    ending = _STRING.sub(b"", pending[1:]).strip()
    if not is_bare and ending.count(b"}") <= ending.count(b"{"):
        raise _truncated()
    if is_bare and ending:
        raise DamagedFileError("something follows its array of events")


def _skip_to_events(path: str, read: Callable[[], bytes]) -> tuple[bytes, bool]:
    """What was read past the array's bracket, and whether the array is all that there is."""
    head = read().removeprefix(b"\xef\xbb\xbf")
    if opening := _BARE_OPENING.match(head):
        return head[opening.end() :], True
    if head.lstrip().startswith(b"{"):
        while not (opening := _OPENING.search(head)) and len(head) < limits.MAX_EVENT_BYTES and (block := read()):
            head += block
        if opening:
            return head[opening.end() :], False
        if re.match(rb'\s*\{\s*"schemaVersion"', head) and head.count(b"{") > head.count(b"}"):
            raise _truncated()
    elif path.endswith((".json", ".json.gz")):
        reject_placeholder_file(head[:HEAD_BYTES], expects_text=True)
    raise TfdebugError(f"{path}: not a Chrome trace; torch.profiler's export_chrome_trace writes one")


def _up_to_last_boundary(pending: bytes) -> tuple[list[Event], bytes] | None:
    if not (boundary := _LAST_BOUNDARY.match(pending)):
        return None
    try:
        return _DECODER.decode(b"[%b]" % boundary[0].lstrip(b", \t\r\n")), pending[boundary.end() :]
    except (ValueError, RecursionError):
        return None


def _one_by_one(pending: bytes) -> tuple[list[Event], bytes]:
    text, at, found = pending.decode(errors="surrogateescape"), 0, []
    try:
        while (at := _SEPARATOR.match(text, at).end()) < len(text) and text[at] != "]":  # type: ignore[union-attr]
            event, at = _LENIENT.raw_decode(text, at)
            found.append(msgspec.convert(event, Event, strict=False))
    except json.JSONDecodeError as error:
        if error.pos < len(text) - _LONGEST_TOKEN and not error.msg.startswith("Unterminated"):
            raise DamagedFileError(f"its JSON breaks off at {text[error.pos :][:30]!a}") from error
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"an event is malformed ({str(error)[:100]})") from error
    return found, text[at:].encode(errors="surrogateescape")


def _check_size(path: str, pending: bytes, what: str) -> None:
    if len(pending) > limits.MAX_EVENT_BYTES:
        raise TfdebugError(f"{path}: {what} is past the limit of {limits.MAX_EVENT_BYTES:,} bytes")


def _truncated() -> DamagedFileError:
    return DamagedFileError("it ends early, as when a job is killed while it writes its trace", DefectKind.TRUNCATED)
