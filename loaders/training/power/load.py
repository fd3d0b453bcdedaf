"""Reads a power log, and finds those in a folder."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TextIO

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import File, read_bytes
from tfdebug.loaders.io.text import detect_encoding, text_stream
from tfdebug.loaders.tensors.dtypes import Floats
from tfdebug.loaders.training.power import layout as layouts
from tfdebug.loaders.training.power.layout import QUERY, Layout, LayoutError
from tfdebug.loaders.training.power.rows import Rows, Zone

MAX_LINE_LENGTH = 2**16
"""Characters in a line. A query of every field takes 4,000."""

_HEAD_BYTES = 2**16
_MAX_FILES_TRIED = 256
_TEXT_SUFFIXES = (".csv", ".tsv", ".log", ".txt", ".out")
_POWER_LOG_NAME = re.compile(r"gpu|smi(?![a-z])|nvidia|power", re.IGNORECASE)

_MAX_UNNAMED_GPUS = 16
_SAMPLE_LINES = 4096
_MIN_REGULAR_SHARE = 0.8
"""The share of rounds that must have the same number of lines. A restart or a lost line spoils a few."""
_MIN_NEARNESS = 3
"""How much nearer a GPU's reading is to its own last one than to its neighbour's, if the lines are several GPUs'."""


@dataclass(frozen=True)
class Hints:
    """What the user says of a log, where the log itself may not."""

    columns: Sequence[str] = ()
    gpus: int | None = None
    sample_interval: float | None = None


class Gpu(Struct):
    """The readings of one GPU."""

    label: str
    model: str | None
    times: Floats
    """Seconds, in the order of the lines."""
    watts: Floats
    """The power; NaN where the GPU gave no reading."""


class PowerLog(Struct):
    """The readings of each GPU in one file."""

    file: File
    modified: float
    """When the file was last written, in Unix time."""
    zone: Zone
    gpus: list[Gpu]
    remarks: list[str]


def load_power_log(path: str, hints: Hints) -> PowerLog:
    file = fs.file(path)
    try:
        encoding, head = _head(file)
        layout, remarks = _layout(head, hints)
        rows = Rows(layout, is_fixed=bool(hints.columns))
        with text_stream(fs.open_binary(path), encoding) as text:
            rows.read(_lines(text))
        modified = fs.status(path).modified_ns / 1e9
        return PowerLog(file=file, modified=modified, zone=rows.zone, gpus=_gpus(rows, hints, remarks), remarks=remarks)
    except (LayoutError, UnicodeError) as error:
        raise TfdebugError(f"{path}: {error}") from error
    except OSError as error:
        raise TfdebugError.from_os_error(path, error) from error


def find_power_logs(paths: Iterable[str]) -> list[str]:
    """Returns the paths that are power logs. A link to one that is found already is left out."""
    texts = {fs.real(path): path for path in paths if path.lower().endswith(_TEXT_SUFFIXES)}
    tried = sorted(texts.values(), key=lambda path: (not _is_named_like_power_log(path), path))[:_MAX_FILES_TRIED]
    return [path for path, is_one in zip(tried, fs.for_each(is_power_log, tried), strict=True) if is_one]


def is_power_log(path: str) -> bool:
    """Whether a file starts with nvidia-smi's own header, or its name and its columns both suggest a power log."""
    with suppress(TfdebugError, OSError, LayoutError):
        head = _head(fs.file(path))[1]
        if head and "loss" not in head[0].lower():
            if "power.draw" in head[0] and layouts.from_header(head[0]):
                return True
            return _is_named_like_power_log(path) and _layout(head, Hints())[0].time is not None
    return False


def _is_named_like_power_log(path: str) -> bool:
    return bool(_POWER_LOG_NAME.search(os.path.basename(path)))


def _head(file: File) -> tuple[str, list[str]]:
    """Returns the encoding, and the first lines that are not blank."""
    head = read_bytes(file, 0, min(file.size, _HEAD_BYTES))
    encoding = detect_encoding(head)
    lines = re.split(r"[\r\n]+", head.decode(encoding, "replace"))
    if file.size > len(head):
        lines.pop()  # it may be cut
    return encoding, [line for line in lines if line.strip()]


def _layout(head: list[str], hints: Hints) -> tuple[Layout, list[str]]:
    """Returns the layout from the hints, the header or the rows, and remarks on what was assumed."""
    if not head:
        raise LayoutError("the file is empty, or holds no lines of text")
    if hints.columns:
        if layout := layouts.from_names(hints.columns, layouts.separator_of(head[len(head) // 2])):
            return layout, []
        raise LayoutError("--columns names no power.draw")
    headers = (layouts.from_header(line) for line in head if layouts.POWER_WORD.search(line))
    if layout := next(filter(None, headers), None):
        return layout, []
    if "power.limit" in head[0] or head[0].startswith("timestamp, "):
        raise LayoutError(f"its header has no power.draw; log with `{QUERY}`")
    layout = layouts.from_rows(head)
    return layout, [f"There is no header; column {layout.power + 1} was taken for the power."]


def _lines(text: TextIO) -> Iterator[str]:
    while line := text.readline(MAX_LINE_LENGTH):
        if len(line) == MAX_LINE_LENGTH and line.strip("\0"):  # a crash can leave a run of zeros
            raise LayoutError(f"past the limit of {MAX_LINE_LENGTH:,} characters in a line")
        yield line


def _gpus(rows: Rows, hints: Hints, remarks: list[str]) -> list[Gpu]:
    """Splits the readings by GPU, and adds to `remarks` what was left out or assumed."""
    if rows.bad_lines > len(rows.watts):
        raise LayoutError(f"most of its lines cannot be read, such as {rows.example_error}")
    if not rows.watts:
        raise LayoutError("holds a header, but no readings")
    if rows.bad_lines:
        remarks.append(f"Lines that hold no reading were passed over: {rows.bad_lines:,}.")
    if rows.was_cut:
        remarks.append("The last line is cut off, and was passed over.")
    watts = np.frombuffer(rows.watts)
    times = None if rows.layout.time is None else np.frombuffer(rows.times)
    if times is None and hints.sample_interval is None:
        raise LayoutError("it has no timestamps; give the seconds from one reading to the next with --sample-interval")
    labels, models = list(rows.labels), rows.models
    owners = np.frombuffer(rows.gpus, np.uint16)
    if not rows.layout.gpu or all(label.startswith("[") for label in labels):  # a GeForce has no serial
        owners = infer_gpu_of_lines(times, watts, hints.gpus).astype(np.uint16)
        labels = [str(index) for index in range(owners.max() + 1)]
        models = [None if len(labels) > 1 else models[0]] * len(labels)
        if hints.gpus is None:
            remarks.append(f"No column names the GPU; the lines were taken to be those of {len(labels)} (see --gpus).")
    elif hints.gpus not in (None, len(labels)):
        remarks.append(f"--gpus was not used: the log names its GPUs, and has {len(labels):,}.")
    lines = np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners))[:-1])
    if times is None:
        times = np.empty(len(watts))
        for own in lines:
            times[own] = np.arange(len(own)) * (hints.sample_interval or 0)
    return [Gpu(label, model, times[own], watts[own]) for label, model, own in zip(labels, models, lines, strict=True)]


def infer_gpu_of_lines(times: Floats | None, watts: Floats, count: int | None) -> NDArray[np.intp]:
    """Returns the GPU of each line, for a log that does not name them.

    nvidia-smi writes a line for each GPU in turn, and then sleeps. Unless the `count` of GPUs is given, it comes from
    the pauses; if those cannot tell, this raises `LayoutError`.
    """
    lines = np.arange(len(watts))
    if times is not None and count != 1:
        moves = np.diff(times)
        waits = np.abs(moves)
        if min((moves < 0).sum(), (moves > 0).sum()) > max((1 - _MIN_REGULAR_SHARE) * len(moves), 1):
            raise LayoutError("no column names the GPU, and the lines are out of order; give --columns, or --gpus 1")
        sizes = [count] if count else range(2, _MAX_UNNAMED_GPUS + 1)
        for size in sizes:
            if (pause := _pause_after(size, waits[:_SAMPLE_LINES])) is not None:
                if count is None and not (times[:_SAMPLE_LINES] % 1).any():
                    raise _ambiguous(size)  # or one GPU, read several times a second
                starts = np.append(0, np.where(waits > pause, lines[1:], 0))
                return (lines - np.maximum.accumulate(starts)) % size
    if count is None and (period := _period(watts[:_SAMPLE_LINES])):
        raise _ambiguous(period)
    return lines % (count or 1)


def _pause_after(size: int, waits: Floats) -> float | None:
    """Returns a wait that separates the rounds, if nearly all then have `size` lines."""
    if len(waits) < 2 * size - 1:
        return None
    pauses = np.sort(waits)[-(len(waits) // size) :]
    pause = float(pauses[(len(pauses) - 1) // 2]) / 2
    sizes = np.diff(np.flatnonzero(waits > pause), prepend=-1)
    return pause if len(sizes) and np.mean(sizes == size) >= _MIN_REGULAR_SHARE else None


def _period(watts: Floats) -> int | None:
    """Returns the number of lines after which the readings are alike again, if there is one."""
    known = np.nan_to_num(watts)
    for size in range(2, min(_MAX_UNNAMED_GPUS, len(known) // 4) + 1):
        if _MIN_NEARNESS * np.abs(known[size:] - known[:-size]).mean() < np.abs(np.diff(known)).mean():
            return size
    return None


def _ambiguous(size: int) -> LayoutError:
    return LayoutError(f"no column names the GPU, and the lines could be those of 1 or of {size}; give --gpus")
