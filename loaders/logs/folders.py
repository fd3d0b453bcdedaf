"""Finds the log in a folder."""

import re
from os.path import basename, dirname, join, relpath

from tfdebug.loaders import fs
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.recording import is_recording, open_recording

MAX_FOLDER_DEPTH = 4
"""Enough for `project/lightning_logs/version_0` or `logs/fit/DATE/train`, and keeps a wrong path from a long walk."""

_STATE = "trainer_state.json"
_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson")


def find_log(folder: str) -> tuple[list[str], list[str]]:
    """One text log or any number of event files, and remarks on the choice."""
    if is_recording(folder):
        return _recorded_log(folder)
    places = [folder, *(join(folder, name) for name in fs.names(folder) if name.startswith("checkpoint-"))]
    if states := [path for place in places if fs.is_file(path := join(place, _STATE))]:
        newest = _newest_state(states, folder)
        return [newest], [f"The newest state was read: {relpath(newest, folder)}."] if len(states) > 1 else []
    files = list(fs.files_below(folder, MAX_FOLDER_DEPTH))
    if events := [path for path in files if "tfevents" in basename(path) and not path.endswith(".profile-empty")]:
        return events, []
    logs = [path for path in files if basename(path) in (_STATE, "metrics.csv")]
    logs = logs or [path for path in files if path.lower().endswith(_TABLES) and dirname(path) == folder]
    if len(logs) == 1:
        return logs, []
    if logs:
        shown = ", ".join(relpath(path, folder) for path in logs[:5]) + (", ..." if len(logs) > 5 else "")
        raise TfdebugError(f"{folder}: holds {len(logs):,} logs ({shown}); name one")
    if len(recordings := [path for name in fs.names(folder) if is_recording(path := join(folder, name))]) == 1:
        return _recorded_log(recordings[0])
    raise TfdebugError(f"{folder}: holds no trainer_state.json, TensorBoard events, CSV or JSON lines")


def _recorded_log(folder: str) -> tuple[list[str], list[str]]:
    recording = open_recording(folder)
    rank, count = recording.telling_rank, len(recording.ranks)
    if rank.metrics is None:
        raise TfdebugError(f"{rank.folder}: the recording holds no step")
    return [rank.metrics], [f"Rank {rank.rank} of {count:,} was read."] if count > 1 else []


def _newest_state(states: list[str], folder: str) -> str:
    """By the step, which a copy keeps. The folder's own state is written last, unless training went on since."""

    def step(path: str) -> int:
        number = basename(dirname(path)).rpartition("-")[2]
        return int(number) if number.isdecimal() else -1

    own = join(folder, _STATE)
    latest = max((path for path in states if path != own), key=step, default=own)
    return own if own in states and _global_step(own) >= step(latest) else latest


def _global_step(state: str) -> int:
    with fs.open_binary(state) as stream:
        found = re.search(rb'"global_step"\s*:\s*(\d{1,18})', stream.read(2**16))
    return int(found[1]) if found else 2**63
