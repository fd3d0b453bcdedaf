"""Reads a run of MLflow's file store: `mlruns/EXPERIMENT/RUN/`, with a file of lines for each metric."""

import os
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import File
from tfdebug.loaders.io.text import text_stream
from tfdebug.loaders.limits import MAX_DEPTH
from tfdebug.loaders.tensors.checkpoint import StoredFile
from tfdebug.loaders.training.logs.lines import PastLimitError, line_blocks
from tfdebug.loaders.training.logs.log import Log
from tfdebug.loaders.training.logs.trackers.mlflow_points import SYSTEM_PREFIX, Points, log_of_points
from tfdebug.loaders.training.logs.trackers.signatures import MLFLOW_METRICS
from tfdebug.loaders.training.logs.trackers.stored_run import StoredRun

_SETTING = re.compile(r"^(\w+): *(['\"]?)(.*)\2\r?$", re.MULTILINE)
"""A line of `meta.yaml`, which is flat."""
_MAX_META_BYTES = 2**16
"""How much of a `meta.yaml` or a tag is read. They take a few hundred bytes."""
_MAX_PARAMS = 2000
"""How many of a run's settings are read, each from its own file. The Trainer logs about 200."""
_TIME_DIGITS = 13
"""The digits of Unix time in milliseconds."""


def find_run(meta_path: str) -> StoredRun | None:
    """Returns the run that a `meta.yaml` describes, or None if it is an experiment's, a data set's or a model's."""
    folder = os.path.dirname(meta_path) or "."
    settings = {key: value for key, _, value in _SETTING.findall(_start_of(meta_path))}
    if "model_id" in settings or not fs.is_folder(os.path.join(folder, MLFLOW_METRICS)):
        return None
    # MLflow rewrites the file in place, so a live run's may be empty for a moment.
    run_id = settings.get("run_id") or settings.get("run_uuid") or os.path.basename(fs.absolute(folder))
    start = settings.get("start_time", "")
    tag = os.path.join(folder, "tags", "mlflow.runName")  # It has the name without YAML's escapes.
    return StoredRun(
        name=(_start_of(tag).strip() if fs.is_file(tag) else "") or settings.get("run_name") or run_id,
        aliases=(run_id,),
        started=float(start) / 1000 if start.isdecimal() else fs.status(meta_path).modified_ns / 1e9,
        is_deleted=settings.get("lifecycle_stage") == "deleted",
        read=partial(_read, folder),
        read_config=partial(_read_params, os.path.join(folder, "params")),
        folder=folder,
    )


def _read_params(folder: str) -> dict[str, object]:
    files = islice(_files_by_name(folder, ""), _MAX_PARAMS) if fs.is_folder(folder) else ()
    return {name: _start_of(path) for name, path in files}


def _start_of(path: str) -> str:
    with fs.open_binary(path) as stream:
        return stream.read(_MAX_META_BYTES).decode("utf_8_sig", "replace")


def _read(folder: str, loss: str | None) -> Log:
    paths = dict(_files_by_name(os.path.join(folder, MLFLOW_METRICS), ""))
    files = {name: fs.file(path) for name, path in paths.items() if not name.startswith(SYSTEM_PREFIX)}
    remarks: list[str] = []
    unread: list[str] = []
    metrics = {name: _read_points(f"{MLFLOW_METRICS}/{name}", file, remarks, unread) for name, file in files.items()}
    log = log_of_points(metrics, loss, folder, remarks, unread)
    log.files = [StoredFile(file, "MLflow") for file in files.values()]
    log.note_shrunken_files()
    return log


def _files_by_name(folder: str, prefix: str) -> Iterator[tuple[str, str]]:
    """Yields each file's name and path. A slash in a name is a folder, and one that cannot be listed is an error."""
    for name in fs.list_folder(folder):
        path = os.path.join(folder, name)
        if name.startswith("."):
            continue
        if not fs.is_folder(path):
            yield prefix + name, path
        elif not os.path.islink(path) and prefix.count("/") < MAX_DEPTH:
            yield from _files_by_name(path, f"{prefix}{name}/")


def _read_points(label: str, file: File, remarks: list[str], unread: list[str]) -> Points:
    """Reads lines of `time value step`. Old ones have no step, and new ones may add a data set's name and digest."""
    points = Points()
    reasons: list[str] = []
    malformed, first = 0, None
    try:
        with text_stream(fs.open_binary(file.path), "utf_8_sig") as text:
            for block in line_blocks(text, reasons):
                *lines, unfinished = block.split("\n")
                if unfinished.strip():
                    remarks.append(f"The last line of {label} is cut off, and was skipped.")
                for cells in filter(None, map(str.split, lines)):
                    first = first or cells
                    try:
                        points.add(*_parse(cells, first))
                    except (ValueError, OverflowError):
                        malformed += 1
                if unfinished:  # What a live job writes next would start within a line.
                    break
    except PastLimitError as error:
        raise TfdebugError(f"{file.path}: {error}") from error
    if malformed:
        reasons.append(f"{malformed:,} {'line is' if malformed == 1 else 'lines are'} cut off or malformed")
    unread += [f"in {label}, {reason}" for reason in reasons]
    return points


def _parse(cells: list[str], first: list[str]) -> tuple[float, float, int]:
    """Returns a line's time, value and step. Raises ValueError for one that is unlike the file's `first`."""
    has_step = len(cells) == 3 or len(cells) >= 5
    if not has_step and not len(cells) == len(first) == 2:
        raise ValueError("a line has lost or gained a field")
    if len(cells[0]) > _TIME_DIGITS and len(cells[0]) > len(first[0]):
        raise ValueError("a job wrote on from a cut time")
    return float(int(cells[0])), float(cells[1]), int(cells[2]) if has_step else 0
