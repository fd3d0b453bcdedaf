"""Tells traces from other files, by their content."""

import json
import os
import re
import zlib
from collections.abc import Sequence
from enum import Enum, auto

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats.probe import Probe
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import UnreadableDataError, read_bytes
from tfdebug.loaders.io.text import detect_encoding

_HEAD_BYTES = 2**18
"""How much of a JSON file is searched for events. Kineto's header is known by its first key, however long it is."""

_STARTS_AS_JSON = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]*[\[{]")
_EVENTS = re.compile(r'"traceEvents"\s*:\s*\[|"ph"\s*:\s*"[A-Za-z]"')
_KINETO_HEADER = re.compile(r'\{\s*"(schemaVersion|deviceProperties|distributedInfo)"')
_TRACE_NAME = re.compile(r"trace\.json(\.gz)?(\.tmp)?$", re.IGNORECASE)
"""The endings that torch gives a trace's name. A job that is killed while it writes leaves `.tmp`."""
_JSON_NAME = re.compile(r"\.json(\.gz)?(\.tmp)?$", re.IGNORECASE)


class _Content(Enum):
    TRACE = auto()
    OTHER_JSON = auto()
    UNKNOWN = auto()
    """Another format, or what is left of a trace whose start is damaged."""


def sort_files(paths: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the traces among these files, and the other JSON files, which one might have taken for traces.

    Where the content says nothing, as that of an empty file, the name decides. So a damaged trace is still returned.
    """
    contents = dict(zip(paths, fs.for_each(_content_of, paths), strict=True))
    patterns = {_name_pattern(path) for path, content in contents.items() if content is _Content.TRACE}

    def is_named_as_trace(path: str) -> bool:
        is_like_the_others = _name_pattern(path) in patterns or (bool(patterns) and path.lower().endswith(".json.gz"))
        return is_like_the_others or bool(_TRACE_NAME.search(path))

    traces, others = [], []
    for path, content in contents.items():
        if content is _Content.TRACE or (content is _Content.UNKNOWN and is_named_as_trace(path)):
            traces.append(path)
        elif _JSON_NAME.search(path):
            others.append(path)
    return traces, others


def _name_pattern(path: str) -> str:
    """Returns a file's name without what differs from rank to rank."""
    return re.sub(r"[0-9]+", "0", _JSON_NAME.sub(".json", os.path.basename(path)))


def _content_of(path: str) -> _Content:
    try:
        head = _json_head(path)
    except (TfdebugError, UnreadableDataError, OSError, zlib.error):
        return _Content.UNKNOWN
    if not _STARTS_AS_JSON.match(head):
        return _Content.UNKNOWN
    text = head.decode(detect_encoding(head), "replace").lstrip()
    if _EVENTS.search(text):
        return _Content.TRACE
    try:
        json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        if _KINETO_HEADER.match(text):
            return _Content.TRACE
        if len(head) < _HEAD_BYTES:
            return _Content.UNKNOWN
    return _Content.OTHER_JSON


def _json_head(path: str) -> bytes:
    """Returns the start of a file, decompressed. Little is read of one that cannot be JSON."""
    probe = Probe(fs.file(path))
    is_gzipped = probe.head.startswith(b"\x1f\x8b")
    if not is_gzipped and not _STARTS_AS_JSON.match(probe.head):
        return b""
    head = read_bytes(probe.file, 0, min(probe.file.size, _HEAD_BYTES))
    return zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(head, _HEAD_BYTES) if is_gzipped else head
