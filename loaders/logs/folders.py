"""Finds the log in a folder."""

import os
import re
from pathlib import Path

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.recording import is_recording, open_recording

MAX_FOLDER_DEPTH = 4
"""Enough for `project/lightning_logs/version_0` or `logs/fit/DATE/train`, and keeps a wrong path from a long walk."""

_STATE = "trainer_state.json"
_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson")


def find_log(folder: Path) -> tuple[list[Path], list[str]]:
    """One text log or any number of event files, and remarks on the choice."""
    if is_recording(str(folder)):
        return _recorded_log(folder)
    if states := [path for path in (folder / _STATE, *folder.glob(f"checkpoint-*/{_STATE}")) if path.is_file()]:
        newest = _newest_state(states, folder)
        return [newest], [f"The newest state was read: {newest.relative_to(folder)}."] if len(states) > 1 else []
    files = _files(folder)
    if events := [path for path in files if "tfevents" in path.name and not path.name.endswith(".profile-empty")]:
        return events, []
    logs = [path for path in files if path.name in (_STATE, "metrics.csv")]
    logs = logs or [path for path in files if path.suffix.lower() in _TABLES and path.parent == folder]
    if len(logs) == 1:
        return logs, []
    if logs:
        shown = ", ".join(str(path.relative_to(folder)) for path in logs[:5]) + (", ..." if len(logs) > 5 else "")
        raise TfdebugError(f"{folder}: holds {len(logs):,} logs ({shown}); name one")
    raise TfdebugError(f"{folder}: holds no trainer_state.json, TensorBoard events, CSV or JSON lines")


def _recorded_log(folder: Path) -> tuple[list[Path], list[str]]:
    recording = open_recording(str(folder))
    rank, count = recording.telling_rank, len(recording.ranks)
    if rank.metrics is None:
        raise TfdebugError(f"{rank.folder}: the recording holds no step")
    return [Path(rank.metrics)], [f"Rank {rank.rank} of {count:,} was read."] if count > 1 else []


def _newest_state(states: list[Path], folder: Path) -> Path:
    """By the step, which a copy keeps. The folder's own state is written last, unless training went on since."""

    def step(path: Path) -> int:
        number = path.parent.name.rpartition("-")[2]
        return int(number) if number.isdecimal() else -1

    own = folder / _STATE
    latest = max((path for path in states if path != own), key=step, default=own)
    return own if own in states and _global_step(own) >= step(latest) else latest


def _global_step(state: Path) -> int:
    with state.open("rb") as stream:
        found = re.search(rb'"global_step"\s*:\s*(\d{1,18})', stream.read(2**16))
    return int(found[1]) if found else 2**63


def _files(folder: Path) -> list[Path]:
    files: list[Path] = []
    for parent, subfolders, names in os.walk(folder):
        is_deepest = len(Path(parent).relative_to(folder).parts) == MAX_FOLDER_DEPTH
        subfolders[:] = [] if is_deepest else [name for name in subfolders if not name.startswith(".")]
        files += (Path(parent, name) for name in names if not name.startswith("."))
    return sorted(files)
