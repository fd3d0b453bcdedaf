"""Decodes the kinds of W&B record that matter: a step's values, the run's name, and its config.

The fields' numbers are those of `wandb_internal.proto`. Each function raises ValueError for what is no protobuf.
"""

import json
import re
from typing import Any

from msgspec import Struct

from tfdebug.loaders.training.logs.protobuf import BYTES, VARINT, fields, varint
from tfdebug.loaders.training.logs.trackers.logged_rows import MEDIA_MARK, without_media

HISTORY, CONFIG, RUN = 2, 5, 17

_ITEM, _STEP = 1, 2
_KEY, _NESTED_KEY, _VALUE_JSON = 1, 2, 16
_VALUE_TAG = b"\x82\x01"
_RUN_ID, _RUN_CONFIG, _DISPLAY_NAME, _START_TIME = 1, 4, 8, 17
_FREQUENT_OTHER = re.compile(rb"(?:\x08[\x80-\xff]*+.)?[\x1a\x22\x3a\x6a]", re.DOTALL)
"""The start of a summary, of console output or of system statistics, which are most of a file."""
_MAX_CACHED_NAMES = 100_000
"""Names that are remembered. It is more than a run has, and bounds the memory where every step has new ones."""


class RunRecord(Struct, frozen=True):
    """What a run says about itself. Any part may be absent."""

    id: str = ""
    name: str = ""
    started: float | None = None


def content_of(record: bytes) -> tuple[int, bytes] | None:
    """Returns `HISTORY`, `CONFIG` or `RUN` with its message, or None for any other record."""
    if not _FREQUENT_OTHER.match(record):
        for number, kind, span in fields(record):
            if number in (HISTORY, CONFIG, RUN) and kind == BYTES:
                return number, record[span]
    return None


def decode_run(message: bytes) -> RunRecord:
    parts = {number: message[span] for number, kind, span in fields(message) if kind == BYTES}
    started = None
    if time := parts.get(_START_TIME):
        units = _integers(time)
        started = units.get(1, 0) + units.get(2, 0) / 1e9
    run_id, name = (parts.get(number, b"").decode(errors="replace") for number in (_RUN_ID, _DISPLAY_NAME))
    return RunRecord(run_id, name, started)


def decode_config(kind: int, message: bytes) -> dict[str, object]:
    """Returns the settings that a `CONFIG` or a `RUN` message sets."""
    if kind == RUN:
        message = b"".join(_parts_numbered(message, _RUN_CONFIG))
    config = {}
    for item in _parts_numbered(message, _ITEM):
        name = b".".join(_parts_numbered(item, _NESTED_KEY) or _parts_numbered(item, _KEY))
        config[name.decode(errors="replace")] = json.loads(b"".join(_parts_numbered(item, _VALUE_JSON)) or b"null")
    return config


def _parts_numbered(message: bytes, wanted: int) -> list[bytes]:
    return [message[span] for number, kind, span in fields(message) if number == wanted and kind == BYTES]


def _integers(message: bytes) -> dict[int, int]:
    return {number: varint(message, span.start)[0] for number, kind, span in fields(message) if kind == VARINT}


class HistoryDecoder:
    """Turns history messages into rows. An item's name is parsed once, and then known by its bytes."""

    def __init__(self) -> None:
        self._names: dict[bytes, str] = {}

    def row(self, message: bytes) -> dict[str, Any]:
        """Returns a step's values, sorted by name: W&B writes them in another order each time."""
        row: dict[str, Any] = {}
        media: list[str] = []
        step = None
        for number, kind, span in fields(message):
            if number == _STEP and kind == BYTES:
                step = message[span]
            elif number == _ITEM and kind == BYTES:
                item = message[span]
                key, _, sized = item.partition(_VALUE_TAG)
                name, text = self._names.get(key), sized[1:]
                if name is None or not sized or sized[0] != len(text) or len(text) >= 0x80:
                    name, text = self._parse(item)
                try:
                    row[name] = float(text)  # which also reads JSON's NaN and Infinity
                except ValueError:
                    if name.endswith(f"/{MEDIA_MARK}"):
                        media.append(name.removesuffix(MEDIA_MARK))
                    elif not text.startswith(b"["):
                        row[name] = _decode_json(text)
        if step is not None and "_step" not in row:
            row["_step"] = _integers(step).get(1, 0)
        if media:  # A picture or a histogram is an item for each of its properties, such as its width.
            owners = set(media)
            row = {name: value for name, value in row.items() if name[: name.rfind("/") + 1] not in owners}
        return dict(sorted(row.items()))

    def _parse(self, item: bytes) -> tuple[str, bytes]:
        parts = [(number, item[span]) for number, kind, span in fields(item) if kind == BYTES]
        path = [part for number, part in parts if number == _NESTED_KEY]
        name = b"/".join(path or [part for number, part in parts if number == _KEY]).decode(errors="replace")
        text = dict(parts).get(_VALUE_JSON, b"null")
        key, _, sized = item.partition(_VALUE_TAG)
        if sized[1:] == text and len(self._names) < _MAX_CACHED_NAMES:
            self._names[key] = name
        return name, text


def _decode_json(text: bytes) -> Any:
    try:
        return without_media(json.loads(text))
    except RecursionError as error:
        raise ValueError("JSON is nested too deeply") from error
