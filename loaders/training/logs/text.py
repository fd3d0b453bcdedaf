"""Recognises a text log's format by its start, and reads it."""

import re
from collections.abc import Callable
from typing import TextIO

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import File
from tfdebug.loaders.io.text import detect_encoding, text_stream
from tfdebug.loaders.limits import MAX_JSON_BYTES
from tfdebug.loaders.training.logs import console, csv, json_rows
from tfdebug.loaders.training.logs.table import Table

HEAD_BYTES = 2**18

FOREIGN = (
    "not a training log; tfdebug reads trainer_state.json, TensorBoard events, CSV or TSV with a header, "
    "JSON lines and the Trainer's console output"
)


def read_text(file: File, head: bytes, table: Table) -> str:
    """Fills the table, and returns the name of the format."""
    encoding = detect_encoding(head)
    start = re.sub(r"\r\n?", "\n", head.decode(encoding, "replace"))
    if not start.strip() and file.size <= len(head):
        raise TfdebugError(f"{file.path}: the file is empty")
    if "\0" in start.rstrip("\0")[:1024]:
        raise TfdebugError(f"{file.path}: {FOREIGN}")
    if re.fullmatch(r"[^\n{]{0,999}", start.strip()) and re.search(r"(?i)loss", start):
        raise TfdebugError(f"{file.path}: holds a header, but no rows")
    format, read = _recognise(start)
    if read is json_rows.read_columns and file.size > MAX_JSON_BYTES:
        raise TfdebugError(f"{file.path}: a JSON object of columns may take {MAX_JSON_BYTES:,} bytes; use JSON lines")
    with text_stream(fs.open_binary(file.path), encoding) as text:
        read(text, table)
    if read is console.read and not table.length:
        raise TfdebugError(f"{file.path}: {FOREIGN}")
    return format


def _recognise(start: str) -> tuple[str, Callable[[TextIO, Table], None]]:
    """Returns the name of the format that a text starts in, and the function that reads it."""
    if json_rows.HISTORY.search(start):
        return "trainer_state.json", json_rows.read_trainer_state
    if re.match(r'\s*\[\s*(\{\s*["}]|\]\s*$)', start):
        return "JSON", json_rows.read_list
    if re.match(r'\s*\{\s*"', start):
        if re.match(r'\s*\{( *\n|"[^"]*": *\[)', start) and not re.search(r"\n\{", start.lstrip()):
            return "JSON", json_rows.read_columns
        if not console.find_rows(start):
            return "JSON lines", json_rows.read_lines
    if console.find_rows(start):
        return "console output", console.read
    if re.search(r'^[ \t]*\{ *"[^\n]*(?i:loss)', start, re.MULTILINE):
        return "JSON lines", json_rows.read_lines
    layout = csv.find_layout(start)
    if layout and (layout.is_named_like_a_log or (layout.title_rows < 10 and layout.separator != " ")):
        return "TSV" if layout.separator == "\t" else "CSV", layout.read
    # The first row may follow any amount of other output.
    return "console output", console.read
