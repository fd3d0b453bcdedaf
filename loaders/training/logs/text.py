"""Recognises a text log's format by its start, and reads it."""

import io
import re
from collections.abc import Callable
from typing import Any, TextIO

from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.io.text import detect_encoding, text_stream
from tfdebug.loaders.training.logs import csv, json_rows
from tfdebug.loaders.training.logs.assemble import log_of_table
from tfdebug.loaders.training.logs.lines import PastLimitError, line_blocks, without_escapes
from tfdebug.loaders.training.logs.log import Log, LogChoice, NoLogError
from tfdebug.loaders.training.logs.long_table import long_layout
from tfdebug.loaders.training.logs.printed.join import join
from tfdebug.loaders.training.logs.printed.kinds import MIN_REPEATS, find_training_lines
from tfdebug.loaders.training.logs.printed.patterns import EXAMPLE, read_by_patterns
from tfdebug.loaders.training.logs.printed.search import Search
from tfdebug.loaders.training.logs.streams import HEAD_BYTES, open_log
from tfdebug.loaders.training.logs.table import Table

PRINTED = "console output"
"""The name of the format of all printed logs."""

_BINARY = (
    "not a training log; tfdebug reads printed output, CSV, JSON, TensorBoard events, and the stores of W&B, MLflow "
    "and trackio. Only text logs can be gzipped or piped in"
)
_NO_METRICS = (
    "not a training log, or no loss is logged yet; tfdebug reads lines such as 'iter 10: loss 2.31'. For other "
    f"lines, use --loss NAME or --pattern '{EXAMPLE}'"
)
_JSON_LINE = re.compile(r'^[ \t]*\{ *".*', re.MULTILINE)

_Reader = Callable[[TextIO, Table], None]


def read_text(source: Any, origin: str, choice: LogChoice, remarks: list[str]) -> tuple[Log, str]:
    """Reads an open binary file, and returns its log with the name of its format."""
    table = Table(choice.run)
    table.remarks += remarks
    stream = open_log(source, table.unread)
    encoding = detect_encoding(stream.head)
    start = re.sub(r"\r\n?", "\n", stream.head.decode(encoding, "replace"))
    _reject_other_files(start, origin, table, is_whole=len(stream.head) < HEAD_BYTES)
    format, read = (None if choice.patterns else _recognise(start, choice)) or (PRINTED, None)
    try:
        with text_stream(io.BufferedReader(stream, HEAD_BYTES), encoding) as text:
            if read is None:
                return _read_printed(text, table, origin, choice), format
            read(text, table)
    except DamagedFileError as error:
        raise TfdebugError(f"{origin} is damaged: {error}") from error
    except PastLimitError as error:
        raise TfdebugError(f"{origin}: {error}") from error
    return log_of_table(table, choice.loss, origin), format


def _reject_other_files(start: str, origin: str, table: Table, *, is_whole: bool) -> None:
    if not start.strip() and is_whole:
        raise NoLogError(f"{origin}: {table.unread[0] if table.unread else 'the file is empty'}")
    if start.rstrip("\0")[:1024].count("\0") > 2:  # a program may print a stray one
        raise NoLogError(f"{origin}: {_BINARY}")
    if re.fullmatch(r"[^\n{.]{0,999}", start.strip()) and re.search(r"(?i)loss", start):
        raise TfdebugError(f"{origin}: holds a header, but no rows")


def _recognise(start: str, choice: LogChoice) -> tuple[str, _Reader] | None:
    """Returns the name of the format that a text starts in, and the function that reads it. None for printed lines."""
    if json_rows.HISTORY.search(start):
        return "trainer_state.json", json_rows.read_trainer_state
    if re.match(r'\s*\[\s*(\{\s*["}]|\]\s*$)', start):
        return "JSON", json_rows.read_list
    json_lines = _JSON_LINE.findall(start)
    starts_as_json = re.match(r'\s*\{\s*"', start)
    layout = None if starts_as_json else csv.find_layout(start)
    is_named = layout and (layout.is_named_like_a_log or long_layout(tuple(layout.header)))
    if layout and is_named and layout.fit >= 0.5 and not json_lines:
        return _as_table(layout)
    # Printed lines may follow a config in JSON, or a title that looks like a header.
    printed = _count_printed_losses(_JSON_LINE.sub("", start), choice)
    if printed >= MIN_REPEATS and printed > 2 * len(json_lines):
        return None
    if starts_as_json and re.match(r'\s*\{( *\n|"[^"]*": *\[)', start) and not re.search(r"\n\{", start.lstrip()):
        return None if _goes_on_after_json(start) else ("JSON", json_rows.read_columns)
    if any("loss" in line.lower() for line in json_lines) or (
        starts_as_json and 2 * len(json_lines) > start.count("\n")
    ):
        return "JSON lines", json_rows.read_lines
    if layout and layout.separator != " " and not printed and _is_plainly_a_table(layout):
        return _as_table(layout)
    return None


def _is_plainly_a_table(layout: csv.Layout) -> bool:
    """Whether a table with unknown names has nothing of other output, in which some lines are bound to have commas."""
    return layout.title_rows < 10 and layout.fit > 0.9


def _as_table(layout: csv.Layout) -> tuple[str, _Reader]:
    return "TSV" if layout.separator == "\t" else "CSV", layout.read


def _goes_on_after_json(start: str) -> bool:
    return bool(re.search(r"\n\}\s*[^\s`,]", start))


def _count_printed_losses(start: str, choice: LogChoice) -> int:
    search = Search(choice.loss)
    search.read([without_escapes(start)])
    found = find_training_lines(search, choice.loss)
    return len(found[0]) if found else 0


def _read_printed(text: TextIO, table: Table, origin: str, choice: LogChoice) -> Log:
    blocks = map(without_escapes, line_blocks(text, table.unread))
    if choice.patterns:
        if not (lines := read_by_patterns(blocks, table, choice.patterns)):
            raise NoLogError(f"{origin}: no line matches --pattern")
        log = log_of_table(table, choice.loss, origin)
    else:
        search = Search(choice.loss)
        search.read(blocks)
        if (joined := join(search, table, choice.loss)) is None:
            raise NoLogError(f"{origin}: {next(iter(table.unread), _NO_METRICS)}")
        del search
        log, lines = log_of_table(table, choice.loss, origin, joined.main_names), joined.used
    log.lines = lines
    return log
