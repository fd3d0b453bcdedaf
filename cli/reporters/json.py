"""Strict JSON, a document on each line. Long lists are written in chunks, so the text is never all in memory."""

import json
import re
from collections.abc import Iterable
from typing import TextIO

import msgspec

from tfdebug.analyzers.core.columns import LazyRows
from tfdebug.analyzers.core.report import Report
from tfdebug.cli.views import Presentation

_ROWS_PER_CHUNK = 2000
_NOT_PLAIN = re.compile(r"[^ -~]+")


def write(reports: Iterable[Report], presentation: Presentation, stream: TextIO) -> None:
    for report in reports:
        stream.write(f'{{"command":{encode(report.command)}')
        for key, value in msgspec.structs.asdict(report).items():
            stream.write(f',"{key}":')
            if isinstance(value, list | LazyRows) and value:
                for start in range(0, len(value), _ROWS_PER_CHUNK):
                    stream.write(("," if start else "[") + encode(value[start : start + _ROWS_PER_CHUNK])[1:-1])
                stream.write("]")
            else:
                stream.write("[]" if isinstance(value, LazyRows) else encode(value))
        stream.write("}\n")
        stream.flush()


def encode(value: object) -> str:
    """Returns JSON in plain ASCII, so that no terminal, locale or CI runner can read anything into it."""
    text = msgspec.json.encode(value).decode()
    if not text.isascii() or "\x7f" in text:
        text = _NOT_PLAIN.sub(lambda found: json.dumps(found[0])[1:-1].replace("\x7f", "\\u007f"), text)
    return text.replace("##", "#\\u0023")
