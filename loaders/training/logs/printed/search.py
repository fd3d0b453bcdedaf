"""Finds the lines that print a metric, and gathers their numbers by kind of line.

Most of a job's output holds no metric, so it is only searched for a few words.
"""

import math
import re
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from heapq import merge

import numpy as np
from numpy.typing import NDArray

from tfdebug.loaders.training.logs import column_names
from tfdebug.loaders.training.logs.cells import number
from tfdebug.loaders.training.logs.printed.fields import BATCH, EPOCH, NUMBER, STEP, Kind, fields_of
from tfdebug.loaders.training.logs.printed.metric_words import find_metric_words
from tfdebug.loaders.training.logs.roles import tells_progress

MAX_LINE_BYTES = 2**16
"""The length up to which a line is read. A longer one is a printed config or sample."""
MAX_KINDS = 4096
"""How many kinds of line are told apart. Beyond that, those that came once are forgotten."""

NEAR_STEP, NEAR_EPOCH, BAR, BAR_TOTAL = CONTEXT = ("near step", "near epoch", "bar", "bar total")
"""What other lines say of one without a counter: the step and the epoch last named, and the bar drawn after it."""

_BAR_AFTER = re.compile(rb"\s*+[^\n{|]*+\|[^|\n]*+\| *+(\d{1,15}+)/(\d{1,15}+)")
"""tqdm draws its bar again right after a line is printed through it, and that bar shows the line's step."""
_COUNTER = re.compile(rb"(?<![a-z_])(?:epoch|(?:global.)?step|iter(?:ation)?)[ \t:=#\[(]{0,12}+(\d{1,15}+)(?!\.\d)")
_BOX_ROW = re.compile(rb"\|[^|\n]*+\|[ \t]*+[^|\s:=]*+[ \t]*+\|[ \t]*+\n")
"""One name and its value, in a box that holds one step's."""
_TABLE_ROW = re.compile(rb"^[ \t|]*+\d", re.MULTILINE)
_RESUMES = re.compile(
    rb"resum(?:ing|ed)\b|continuing training from|restor(?:ing|ed) [^\n]{0,40}checkpoint"
    rb"|load(?:ing|ed) (?:the )?checkpoint (?:from|at)"
)
_RESUME_WORDS = (b"resum", b"continuing tr", b"checkpoint")
"""One of these is in each match of `_RESUMES`, and they are far quicker to look for."""
_LAST_LINES = 256
_HELD_BACK_BYTES = 2**14
"""The end of a block that waits for the next, so that a box or a line with its bar is seen whole."""


class Lines:
    """The numbers of all lines of one kind."""

    def __init__(self, kind: Kind, example: str) -> None:
        self.kind, self.example = kind, example
        self.has_context = STEP not in kind.names or EPOCH not in kind.names
        self.names = (*kind.names, *CONTEXT) if self.has_context else kind.names
        self.order = array("q")
        """Each line's place among the lines of all kinds."""
        self.numbers = array("d")

    def __len__(self) -> int:
        return len(self.order)

    def column(self, name: str) -> NDArray[np.float64]:
        """Returns one number of each line, which is NaN if these lines have no such name."""
        if name not in self.names:
            return np.broadcast_to(math.nan, len(self))
        return np.frombuffer(self.numbers)[self.names.index(name) :: len(self.names)]


class Search:
    """Goes through a text once."""

    def __init__(self, wanted: str | None = None) -> None:
        """`wanted` is the name of a metric to look for, beside the usual ones."""
        self.lines: dict[Kind, Lines] = {}
        self.count = 0
        self.cut_line: str | None = None
        """The last line, if it prints a metric and has no line break."""
        self.last_lines: deque[tuple[int, str]] = deque(maxlen=_LAST_LINES)
        """The last lines that name a metric, each after the count of the lines that were gathered before it."""
        self.resumed_rows: set[int] = set()
        """For each line that tells of a resume, the count of the lines that were gathered before it."""
        self._may_resume = False
        self._wanted = max(column_names.words(wanted or ""), key=len, default="").encode()
        self._near_step = self._near_epoch = math.nan
        self._header: list[str] = []

    def read(self, blocks: Iterable[str]) -> None:
        """Takes the text in blocks of whole lines."""
        waiting = b""
        for block in blocks:
            data = waiting + block.encode(errors="replace")
            waiting = data[self._read_lines(data, data.rfind(b"\n", 0, -_HELD_BACK_BYTES) + 1) :]
        self._read_lines(waiting, len(waiting))

    def _read_lines(self, data: bytes, stop: int) -> int:
        """Reads the lines that start before `stop`, and returns where the unread ones start."""
        lower = data.lower()
        stop = _box_start(data, stop, 0)
        self._may_resume = any(word in lower for word in _RESUME_WORDS)
        places = self._places(lower, stop)
        has_rows, done = False, 0
        while True:
            if self._header and not has_rows:
                places, has_rows = merge(places, (row.start() for row in _TABLE_ROW.finditer(data, done, stop))), True
            if (place := next(places, None)) is None:
                break
            if place < done:
                continue
            start, end = data.rfind(b"\n", 0, place) + 1, data.find(b"\n", place) + 1 or len(data)
            if _BOX_ROW.match(data, start):
                start = _box_start(data, start, done)
                while row := _BOX_ROW.match(data, end):
                    end = row.end()
            self._note_counters(lower, done, start)
            done = end
            if end - start > MAX_LINE_BYTES or not self._add(data[start:end].decode(errors="replace"), data, end):
                self._note_counters(lower, start, end)
        self._note_counters(lower, done, stop)
        return max(done, stop)

    def _places(self, lower: bytes, stop: int) -> Iterator[int]:
        """Gives the places of the words that name a metric, in order."""
        places = find_metric_words(lower[:stop])
        if not self._wanted:
            return iter(places)
        return merge(places, (found.start() for found in re.compile(re.escape(self._wanted)).finditer(lower, 0, stop)))

    def _note_counters(self, lower: bytes, start: int, stop: int) -> None:
        """Keeps the last step and the last epoch that some lines without a metric name, and notes a resume."""
        if start < stop:
            if self._may_resume and _RESUMES.search(lower, start, stop):
                self.resumed_rows.add(self.count)
            self._near_epoch = _last_counter(lower, (b"epoch",), start, stop, self._near_epoch)
            self._near_step = _last_counter(lower, (b"step", b"iter"), start, stop, self._near_step)

    def _add(self, line: str, data: bytes, end: int) -> bool:
        """Adds a line that ends at `end` of the data. Returns whether it has a metric or a step."""
        shown = line
        self.last_lines.append((self.count, line))
        if self._header:
            line = _with_names(line, self._header)
        parts = NUMBER.split(line)
        if len(parts) == 1:
            self._header = _as_header(line, self._wanted.decode()) or self._header
            return False
        kind, places = fields_of(tuple(parts[::2]))
        if (lines := self.lines.get(kind)) is None and (lines := self._new_kind(kind, shown)) is None:
            return False
        cells = parts[1::2]
        try:
            values = [float(cells[place]) for place in places]
        except ValueError:  # thousands, or a decimal comma
            values = [_lenient(cells[place]) for place in places]
        if lines.has_context:
            bar = None if STEP in kind.names or BATCH in kind.names else _BAR_AFTER.match(data, end)
            values += self._near_step, self._near_epoch, *(map(float, bar.groups()) if bar else (math.nan, math.nan))
        if not shown.endswith("\n"):
            self.cut_line = shown
        lines.order.append(self.count)
        lines.numbers.extend(values)
        self.count += 1
        return True

    def _new_kind(self, kind: Kind, example: str) -> Lines | None:
        wanted = self._wanted.decode()
        has_metric = any(tells_progress(name) or wanted in column_names.words(name) for name in kind.metrics)
        if not has_metric and STEP not in kind.names and not (EPOCH in kind.names and "loss" in example.lower()):
            return None
        if len(self.lines) == MAX_KINDS:
            most_common = sorted(self.lines.values(), key=len, reverse=True)[: MAX_KINDS // 2]
            self.lines = {each.kind: each for each in most_common}
        lines = self.lines[kind] = Lines(kind, example)
        return lines


def _box_start(data: bytes, start: int, earliest: int) -> int:
    """Returns the start of the box rows that lie just above a line, or else that line's."""
    while start > earliest and _BOX_ROW.match(data, above := data.rfind(b"\n", 0, start - 1) + 1):
        start = above
    return start


def _last_counter(lower: bytes, words: tuple[bytes, ...], start: int, stop: int, otherwise: float) -> float:
    """Returns the number after the last of these words, as in `Epoch 3/10`."""
    for word in words:
        place = stop
        while (place := lower.rfind(word, start, place)) >= 0:
            if found := _COUNTER.match(lower, place) or _COUNTER.match(lower, max(place - len(b"global_"), start)):
                return float(found[1])
    return otherwise


def _lenient(cell: str) -> float:
    with suppress(ValueError):
        return number(cell) or 0.0
    return float(cell.partition(",")[0])


def _as_header(line: str, wanted: str) -> list[str]:
    """Returns the names in a line that heads a table of losses. Empty for any other line."""
    names = line.replace("|", " ").split()
    is_spaced_out = len(re.findall(r"\S(?:\s\s|\t|\s\|)", line)) >= len(names) - 1
    has_counter = bool(names) and (column_names.is_epoch(names[0]) or bool(column_names.step_columns(names[:1])))
    has_loss = any(column_names.is_loss(name) or wanted in column_names.words(name) for name in names)
    return names if is_spaced_out and has_counter and has_loss else []


def _with_names(line: str, header: list[str]) -> str:
    """Returns a row of a table as names and values, and any other line as it is."""
    cells = line.replace("|", " ").split(maxsplit=len(header))
    cells, rest = cells[: len(header)], "".join(cells[len(header) :])
    if len(cells) < len(header) or not all(map(NUMBER.match, cells)):
        return line
    # A row that is drawn again for each batch is a mean over the epoch so far, so only its last drawing counts.
    return " | ".join(map(": ".join, zip(header, cells, strict=True))) + (" █" if "%" in rest else "")
