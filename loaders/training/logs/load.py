"""Reads a training log from a file, from the folder that holds it, from standard input or from rows in memory."""

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from os.path import basename, dirname, join, relpath

from tfdebug.loaders.checkpoints.stated_steps import TRAINER_STATE, trainer_step
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.file_names import parse_name
from tfdebug.loaders.io.sources import read_bytes
from tfdebug.loaders.limits import MAX_FOLDER_DEPTH
from tfdebug.loaders.tensors.checkpoint import StoredFile
from tfdebug.loaders.training.logs.assemble import log_of_table
from tfdebug.loaders.training.logs.beside import failures_in_printed_logs, non_finite_loss
from tfdebug.loaders.training.logs.file_names import is_event_name, is_table_name, likeliest_printed
from tfdebug.loaders.training.logs.log import Log, LogChoice, NoLogError, NoLossError
from tfdebug.loaders.training.logs.streams import HEAD_BYTES
from tfdebug.loaders.training.logs.table import Table
from tfdebug.loaders.training.logs.tensorboard import load_events
from tfdebug.loaders.training.logs.tensorboard_events import is_event_file
from tfdebug.loaders.training.logs.text import read_text
from tfdebug.loaders.training.logs.trackers.stores import find_stores, is_store, load_stores, names_a_store
from tfdebug.loaders.training.recording import is_recording, open_recording

STDIN = "-"


def _find_log(folder: str) -> tuple[list[str], list[str]]:
    """Finds one text log or any number of event files in a folder. Returns them, if any, and remarks on the choice."""
    if is_recording(folder):
        return _recorded_log(folder)
    places = [folder, *(join(folder, name) for name in fs.names(folder) if name.startswith("checkpoint-"))]
    states = list(filter(fs.is_file, (join(place, TRAINER_STATE) for place in places)))
    if states:
        newest = _newest_state(states, folder)
        return [newest], [f"The newest Trainer state was read: {relpath(newest, folder)}."] if len(states) > 1 else []
    files = list(fs.files_below(folder, MAX_FOLDER_DEPTH))
    if events := list(filter(is_event_name, files)):
        return events, []
    logs = [path for path in files if basename(path) in (TRAINER_STATE, "metrics.csv")]
    logs = logs or [path for path in files if is_table_name(path) and dirname(path) == folder]
    if len(logs) > 1:
        shown = ", ".join(relpath(path, folder) for path in logs[:5]) + (", ..." if len(logs) > 5 else "")
        raise TfdebugError(f"{folder}: holds {len(logs):,} logs ({shown}); pass the path of one")
    recordings = [] if logs else list(filter(is_recording, (join(folder, name) for name in fs.names(folder))))
    return _recorded_log(recordings[0]) if len(recordings) == 1 else (logs, [])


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


def load_log(path: str | os.PathLike[str], choice: LogChoice = LogChoice()) -> Log:  # noqa: B008 - frozen
    """Reads a log file, the log in a folder, or for `-` standard input."""
    path = os.fspath(path).rstrip("/") or os.fspath(path)
    try:
        if path == STDIN:
            log = _load_stdin(choice)
        else:
            log = _load_folder(path, choice) if fs.is_folder(path) else _load_files(path, [path], choice, [])
    except OSError as error:
        raise TfdebugError.from_os_error(error.filename or path, error) from error
    if choice.run is not None and log.run is None:
        raise TfdebugError(f"{path}: --run was given, but this log has no named runs")
    return log


def log_from_rows(rows: Iterable[Mapping[str, object]], choice: LogChoice = LogChoice()) -> Log:  # noqa: B008 - frozen
    """Reads rows such as the Trainer's `state.log_history`. No rows give an empty log."""
    table = Table(choice.run)
    table.add_rows(rows)
    return log_of_table(table, choice.loss, "the rows") if table.length else Log()


def _load_stdin(choice: LogChoice) -> Log:
    if sys.stdin is None or sys.stdin.isatty():
        raise TfdebugError(f"{STDIN}: nothing is piped in")
    return read_text(sys.stdin.buffer, STDIN, choice, [])[0]


def _load_folder(folder: str, choice: LogChoice) -> Log:
    printed = likeliest_printed(fs.files_below(folder, 1))
    log = _load_best(folder, printed, choice)
    if not non_finite_loss(log):
        log.unread += failures_in_printed_logs(printed, log.files[0].file.path if log.files else folder)
    return log


def _load_best(folder: str, printed: list[str], choice: LogChoice) -> Log:
    refusal = None
    if not choice.patterns:
        paths, remarks = _find_log(folder)
        is_named = choice.run is not None and not any(map(is_event_name, paths))  # only a tracker can say which
        if (not paths or is_named) and (stores := find_stores(folder)):
            return load_stores(folder, stores, choice)
        try:
            if paths:
                return _load_files(folder, paths, choice, remarks)
        except (NoLogError, NoLossError) as error:  # the table may be of anything
            refusal = error
    for path in printed:
        remarks = [f"The newest printed log was read: {relpath(path, folder)}."]
        with suppress(NoLogError):
            return _load_files(path, [path], choice, [*remarks, f"Skipped: {refusal}"] if refusal else remarks)
    raise refusal or TfdebugError(
        f"{folder}: holds no trainer_state.json, TensorBoard events, tracker's store, table or printed log"
    )


def _load_files(root: str, paths: list[str], choice: LogChoice, remarks: list[str]) -> Log:
    files = list(map(fs.file, paths))
    head = read_bytes(files[0], 0, min(files[0].size, HEAD_BYTES))
    if len(files) > 1 or is_event_file(head) or head[10:].startswith(b"brain.Event", 13):
        return load_events(root, files, choice)
    if is_store(head) or names_a_store(paths[0]):
        return load_stores(root, paths, choice)
    with fs.open_binary(paths[0]) as stream:
        log, format = read_text(stream, paths[0], choice, remarks)
    log.files = [StoredFile(files[0], format)]
    log.note_shrunken_files()
    return log
