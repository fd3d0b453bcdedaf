"""Reads W&B's runs. Each start of a job writes one `.wandb` file, and those of a resumed run share its id."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from msgspec import Struct

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.tensors.checkpoint import StoredFile
from tfdebug.loaders.training.logs.log import Log
from tfdebug.loaders.training.logs.trackers.logged_rows import LoggedRows
from tfdebug.loaders.training.logs.trackers.signatures import WANDB_SUFFIX
from tfdebug.loaders.training.logs.trackers.stored_run import StoredRun
from tfdebug.loaders.training.logs.trackers.wandb_messages import (
    HISTORY,
    RUN,
    HistoryDecoder,
    content_of,
    decode_config,
    decode_run,
)
from tfdebug.loaders.training.logs.trackers.wandb_records import Records


class _Attempt(Struct):
    """One file, as its start describes it."""

    path: str
    run_id: str
    name: str = ""
    started: float = 0.0


def list_runs(paths: Sequence[str]) -> list[StoredRun]:
    """Returns the runs that these files make up."""
    by_id: dict[str, list[_Attempt]] = defaultdict(list)
    for attempt in sorted(fs.for_each(_describe, paths), key=lambda attempt: attempt.started):
        by_id[attempt.run_id].append(attempt)
    runs = []
    for run_id, attempts in by_id.items():
        names = [attempt.name for attempt in attempts if attempt.name]
        folders = filter(None, (os.path.basename(os.path.dirname(attempt.path)) for attempt in attempts))
        run = StoredRun(
            name=names[-1] if names else run_id,
            aliases=(run_id, *names, *folders),
            started=attempts[-1].started,
            read=partial(_read, [attempt.path for attempt in attempts]),
            read_config=partial(_read_config, attempts[-1].path),
            folder=_own_folder(attempts[-1].path),
        )
        runs.append(run)
    return runs


def _describe(path: str) -> _Attempt:
    """Reads a file up to its first step. Damage is left for `_read` to report, since it may be another run's."""
    attempt = _Attempt(path, os.path.basename(path).removeprefix("run-").removesuffix(WANDB_SUFFIX))
    started = None
    with suppress(TfdebugError, OSError, ValueError):
        attempt.started = fs.status(path).modified_ns / 1e9
        for kind, message in filter(None, map(content_of, Records(fs.file(path)))):
            if kind == HISTORY:
                break
            if kind != RUN:
                continue
            run = decode_run(message)  # A script that names its run after `init` writes a second record.
            attempt.run_id, attempt.name = run.id or attempt.run_id, run.name or attempt.name
            started = started or run.started
    attempt.started = started or attempt.started
    return attempt


def _own_folder(path: str) -> str | None:
    folder = os.path.dirname(path)
    return folder if "run-" in os.path.basename(folder) else None


def _read_config(path: str) -> dict[str, object]:
    """Reads the config as it stood at the first step. An offline run has it nowhere else."""
    config: dict[str, object] = {}
    for kind, message in filter(None, map(content_of, Records(fs.file(path)))):
        if kind == HISTORY:
            break
        config |= decode_config(kind, message)
    return {name: value for name, value in config.items() if not name.startswith("_wandb")}


def _read(paths: list[str], loss: str | None) -> Log:
    files = list(map(fs.file, paths))
    rows, decoder = LoggedRows(), HistoryDecoder()
    for file in files:
        records, malformed = Records(file), 0
        for record in records:
            try:
                content = content_of(record)
                if content is None or content[0] != HISTORY:
                    continue
                row = decoder.row(content[1])
            except ValueError:
                malformed += 1
                continue
            if "_timestamp" in row:
                row.pop("_runtime", None)  # A second clock would only take memory.
            rows.add(row, len(record))
        reasons = records.unread + ([f"records cannot be decoded: {malformed:,}"] if malformed else [])
        rows.unread += [f"in {os.path.basename(file.path)}, {reason}" for reason in reasons]
        rows.remarks += records.remarks
    log = rows.log(loss, paths[-1])
    log.files = [StoredFile(file, "W&B") for file in files]
    log.note_shrunken_files()
    return log
