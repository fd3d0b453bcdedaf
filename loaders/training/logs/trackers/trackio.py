"""Reads trackio's database of a project, which has a JSON object for each call of `trackio.log`."""

import json
import os
from datetime import UTC, datetime
from functools import partial
from typing import Any

import msgspec

from tfdebug.loaders.io import fs
from tfdebug.loaders.limits import MAX_CONFIG_BYTES
from tfdebug.loaders.tensors.checkpoint import StoredFile
from tfdebug.loaders.training.logs.log import Log
from tfdebug.loaders.training.logs.trackers.logged_rows import LoggedRows, without_media
from tfdebug.loaders.training.logs.trackers.sqlite import Database
from tfdebug.loaders.training.logs.trackers.stored_run import StoredRun

COLUMNS = frozenset({"timestamp", "run_name", "step", "metrics"})

_NUMBERS = msgspec.json.Decoder(dict[str, float])


def list_runs(database: Database) -> list[StoredRun]:
    """Returns the runs that have logged. Early versions have no ids, and know a run by its name."""
    key = "run_id" if "run_id" in database.columns("metrics") else "run_name"
    firsts = f"SELECT min(rowid) FROM metrics NOT INDEXED GROUP BY {key}"  # A damaged index could hide a run.
    return [
        StoredRun(
            name=str(name),
            aliases=(str(run),),
            started=_unix_time(started) or 0.0,
            read=partial(_read, database, key, run),
            read_config=partial(_read_config, database, key, run),
        )
        for run, name, started in database.query(
            f"SELECT {key}, run_name, timestamp FROM metrics WHERE rowid IN ({firsts}) ORDER BY rowid"
        )
    ]


def _read_config(database: Database, key: str, run: object) -> dict[str, object]:
    """Returns a run's config, without the keys that trackio adds, such as `_Username`."""
    if not database.columns("configs") >= {key, "config"}:
        return {}
    query = f"SELECT CAST(config AS BLOB) FROM configs WHERE {key} = ? AND length(config) <= ? LIMIT 1"
    rows = database.query(query, run, MAX_CONFIG_BYTES)
    config = json.loads(rows[0][0]) if rows else None
    return {name: value for name, value in config.items() if name[:1] != "_"} if type(config) is dict else {}


def _read(database: Database, key: str, run: object, loss: str | None) -> Log:
    rows, malformed = LoggedRows(), 0
    columns = "timestamp, step, CAST(metrics AS BLOB)"
    for _, time, step, text in database.rows_of_run(columns, key, run, has_text=True):
        row = _decode(text or b"")
        if row is None or type(step) is not int:
            malformed += 1
            continue
        if "__step" in row:  # trackio renames a metric that is called `step`.
            row["step"] = row.pop("__step")
        # Named as W&B's are, so that a step which the trainer logs goes first here too.
        row["_step"], row["_timestamp"] = step, _unix_time(time)
        rows.add(row, len(text))
    if malformed:
        rows.unread.append(f"in {os.path.basename(database.path)}, rows are malformed: {malformed:,}")
    log = rows.log(loss, database.path)
    log.files = [StoredFile(fs.file(database.path), "trackio")]
    return log


def _decode(text: bytes) -> dict[str, Any] | None:
    """Returns a row, or None if it is no JSON object. NaN and Inf stay the strings that trackio makes of them."""
    try:
        return _NUMBERS.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError):
        pass
    try:
        row = json.loads(text)
        return {name: without_media(value) for name, value in row.items()} if type(row) is dict else None
    except (ValueError, RecursionError):
        return None


def _unix_time(stamp: Any) -> float | None:
    """Parses an ISO date. Early versions give no zone, which is then taken as UTC."""
    try:
        moment = datetime.fromisoformat(stamp)
    except (TypeError, ValueError):
        return None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
