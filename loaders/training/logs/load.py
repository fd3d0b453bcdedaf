"""Reads a training log from a file, from the folder that holds it, or from rows in memory."""

import os
from collections.abc import Iterable, Mapping
from os.path import basename, dirname, join, relpath

from tfdebug.loaders.checkpoints.stated_steps import TRAINER_STATE, trainer_step
from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.file_names import parse_name
from tfdebug.loaders.io.sources import File, read_bytes
from tfdebug.loaders.limits import MAX_FOLDER_DEPTH
from tfdebug.loaders.tensors.checkpoint import StoredFile
from tfdebug.loaders.training.logs.assemble import log_of_table
from tfdebug.loaders.training.logs.log import Log
from tfdebug.loaders.training.logs.table import Table
from tfdebug.loaders.training.logs.tensorboard import load_events
from tfdebug.loaders.training.logs.tensorboard_events import is_event_file
from tfdebug.loaders.training.logs.text import HEAD_BYTES, read_text
from tfdebug.loaders.training.recording import is_recording, open_recording

_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson")


def find_log(folder: str) -> tuple[list[str], list[str]]:
    """Finds one text log or any number of event files in a folder. Returns them, and remarks on the choice."""
    if is_recording(folder):
        return _recorded_log(folder)
    places = [folder, *(join(folder, name) for name in fs.names(folder) if name.startswith("checkpoint-"))]
    states = list(filter(fs.is_file, (join(place, TRAINER_STATE) for place in places)))
    if states:
        newest = _newest_state(states, folder)
        return [newest], [f"The newest state was read: {relpath(newest, folder)}."] if len(states) > 1 else []
    files = list(fs.files_below(folder, MAX_FOLDER_DEPTH))
    if events := [path for path in files if "tfevents" in basename(path) and not path.endswith(".profile-empty")]:
        return events, []
    logs = [path for path in files if basename(path) in (TRAINER_STATE, "metrics.csv")]
    logs = logs or [path for path in files if path.lower().endswith(_TABLES) and dirname(path) == folder]
    if len(logs) == 1:
        return logs, []
    if logs:
        shown = ", ".join(relpath(path, folder) for path in logs[:5]) + (", ..." if len(logs) > 5 else "")
        raise TfdebugError(f"{folder}: holds {len(logs):,} logs ({shown}); name one")
    recordings = list(filter(is_recording, (join(folder, name) for name in fs.names(folder))))
    if len(recordings) == 1:
        return _recorded_log(recordings[0])
    raise TfdebugError(f"{folder}: holds no trainer_state.json, TensorBoard events, CSV or JSON lines")


def _recorded_log(folder: str) -> tuple[list[str], list[str]]:
    recording = open_recording(folder)
    rank = recording.most_relevant_rank
    count = len(recording.ranks)
    if rank.metrics is None:
        raise TfdebugError(f"{rank.folder}: the recording holds no step")
    return [rank.metrics], [f"Rank {rank.rank} of {count:,} was read."] if count > 1 else []


def _newest_state(states: list[str], folder: str) -> str:
    """Returns the state with the highest step, which a copy keeps, unlike a date.

    The folder's own state is written last, unless training went on since.
    """

    def step(path: str) -> int:
        found = parse_name(basename(dirname(path))).likely_step
        return -1 if found is None else found

    own = join(folder, TRAINER_STATE)
    latest = max((path for path in states if path != own), key=step, default=own)
    if own not in states:
        return latest
    own_step = trainer_step(own)
    return own if own_step is None or own_step >= step(latest) else latest


def load_log(path: str | os.PathLike[str], loss: str | None = None) -> Log:
    """Reads a log file, or the log in a folder. `loss` names the column of the training loss."""
    path = os.fspath(path).rstrip("/") or os.fspath(path)
    try:
        paths, remarks = find_log(path) if fs.is_folder(path) else ([path], [])
        files = list(map(fs.file, paths))
        head = read_bytes(files[0], 0, min(files[0].size, HEAD_BYTES))
        if len(files) > 1 or is_event_file(head) or head[10:].startswith(b"brain.Event", 13):
            return load_events(path, files, loss)
        return _load_text(files[0], head, loss, remarks)
    except OSError as error:
        raise TfdebugError.from_os_error(error.filename or path, error) from error


def log_from_rows(rows: Iterable[Mapping[str, object]], loss: str | None = None) -> Log:
    """Reads rows such as the Trainer's `state.log_history`. No rows give an empty log."""
    table = Table()
    table.add_rows(rows)
    return log_of_table(table, loss, "the rows") if table.length else Log()


def _load_text(file: File, head: bytes, loss: str | None, remarks: list[str]) -> Log:
    table = Table()
    table.remarks += remarks
    try:
        format = read_text(file, head, table)
    except DamagedFileError as error:
        raise TfdebugError(f"{file.path} is damaged: {error}") from error
    log = log_of_table(table, loss, file.path)
    log.files = [StoredFile(file, format)]
    log.note_shrunken_files()
    return log
