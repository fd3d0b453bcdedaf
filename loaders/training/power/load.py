"""Reads a power log, and finds those in a folder."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TextIO

import numpy as np
from msgspec import Struct

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import File, read_bytes
from tfdebug.loaders.io.text import detect_encoding, text_stream
from tfdebug.loaders.training.power import layout as layouts
from tfdebug.loaders.training.power.gpu_order import Floats, take_turns
from tfdebug.loaders.training.power.layout import QUERY, Layout, LayoutError
from tfdebug.loaders.training.power.rows import Rows, Zone

MAX_LINE = 2**16
"""Characters. A query of every field takes 4,000."""

_HEAD_BYTES = 2**16
_MOST_TRIED = 256
_TEXT_SUFFIXES = (".csv", ".tsv", ".log", ".txt", ".out")
_TELLING_NAME = re.compile(r"gpu|smi(?![a-z])|nvidia|power", re.IGNORECASE)


@dataclass(frozen=True)
class Hints:
    """What a log may not say of itself."""

    columns: Sequence[str] = ()
    gpus: int | None = None
    sample_interval: float | None = None


class Gpu(Struct):
    label: str
    model: str | None
    times: Floats
    """Seconds, in the order of the lines."""
    watts: Floats
    """NaN where the GPU gave no reading."""


class PowerLog(Struct):
    file: File
    modified: float
    """Unix time."""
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
        return PowerLog(file, fs.status(path).modified_ns / 1e9, rows.zone, _gpus(rows, hints, remarks), remarks)
    except (LayoutError, UnicodeError) as error:
        raise TfdebugError(f"{path}: {error}") from error
    except OSError as error:
        raise TfdebugError.from_os_error(path, error) from error


def find_power_logs(paths: Iterable[str]) -> list[str]:
    """A link to one that is found already is left out."""
    texts = {fs.real(path): path for path in paths if path.lower().endswith(_TEXT_SUFFIXES)}
    tried = sorted(texts.values(), key=lambda path: (not _is_telling(path), path))[:_MOST_TRIED]
    return [path for path, is_one in zip(tried, fs.for_each(is_power_log, tried), strict=True) if is_one]


def is_power_log(path: str) -> bool:
    """It starts with nvidia-smi's own header, or its name and its columns both suggest one."""
    with suppress(TfdebugError, OSError, LayoutError):
        head = _head(fs.file(path))[1]
        if head and "loss" not in head[0].lower():
            if "power.draw" in head[0] and layouts.from_header(head[0]):
                return True
            return _is_telling(path) and _layout(head, Hints())[0].time is not None
    return False


def _is_telling(path: str) -> bool:
    return bool(_TELLING_NAME.search(os.path.basename(path)))


def _head(file: File) -> tuple[str, list[str]]:
    """The encoding, and the first lines that are not blank."""
    head = read_bytes(file, 0, min(file.size, _HEAD_BYTES))
    encoding = detect_encoding(head)
    lines = re.split(r"[\r\n]+", head.decode(encoding, "replace"))
    return encoding, [line for line in lines[: -1 if file.size > len(head) else None] if line.strip()]


def _layout(head: list[str], hints: Hints) -> tuple[Layout, list[str]]:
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
    while line := text.readline(MAX_LINE):
        if len(line) == MAX_LINE and line.strip("\0"):  # a crash can leave a run of zeros
            raise LayoutError(f"past the limit of {MAX_LINE:,} characters in a line")
        yield line


def _gpus(rows: Rows, hints: Hints, remarks: list[str]) -> list[Gpu]:
    if rows.bad_lines > len(rows.watts):
        raise LayoutError(f"most of its lines cannot be read, such as {rows.first_fault}")
    if not rows.watts:
        raise LayoutError("holds a header, but no readings")
    remarks += [f"Lines that hold no reading were passed over: {rows.bad_lines:,}."] * bool(rows.bad_lines)
    remarks += ["The last line is cut off, and was passed over."] * rows.was_cut
    watts, times = np.frombuffer(rows.watts), None if rows.layout.time is None else np.frombuffer(rows.times)
    if times is None and hints.sample_interval is None:
        raise LayoutError("it has no timestamps; give the seconds from one reading to the next with --sample-interval")
    labels, models, owners = list(rows.labels), rows.models, np.frombuffer(rows.gpus, np.uint16)
    if not rows.layout.gpu or all(label.startswith("[") for label in labels):  # a GeForce has no serial
        owners = take_turns(times, watts, hints.gpus).astype(np.uint16)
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
