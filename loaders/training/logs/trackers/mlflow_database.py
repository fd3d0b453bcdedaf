"""Reads MLflow's SQLite store, `mlflow.db`."""

import math
import os
import sys
from collections import defaultdict
from functools import partial

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.tensors.checkpoint import StoredFile
from tfdebug.loaders.training.logs.log import Log
from tfdebug.loaders.training.logs.trackers.mlflow_points import SYSTEM_PREFIX, Points, log_of_points
from tfdebug.loaders.training.logs.trackers.sqlite import Database
from tfdebug.loaders.training.logs.trackers.stored_run import StoredRun

METRIC_COLUMNS = frozenset({"key", "value", "timestamp", "step", "is_nan", "run_uuid"})
RUN_COLUMNS = frozenset({"run_uuid", "name", "start_time", "lifecycle_stage"})

_LARGEST = sys.float_info.max
"""What MLflow stores for Inf."""


def list_runs(database: Database) -> list[StoredRun]:
    tagged = {}
    if database.columns("tags") >= {"key", "value", "run_uuid"}:  # MLflow 1 keeps a run's name only there.
        tagged = dict(database.query("SELECT run_uuid, value FROM tags WHERE key = 'mlflow.runName'"))
    runs = []
    for run_id, name, started, stage in database.query(
        "SELECT run_uuid, name, CAST(start_time AS REAL), lifecycle_stage FROM runs ORDER BY rowid"
    ):
        if type(run_id) is not str:
            raise TfdebugError(f"{database.path} is damaged: a run has no id")
        run = StoredRun(
            name=str(name or tagged.get(run_id) or run_id),
            aliases=(run_id,),
            started=(started or 0) / 1000,
            is_deleted=stage == "deleted",
            read=partial(_read, database, run_id),
            read_config=partial(_read_params, database, run_id),
        )
        runs.append(run)
    return runs


def _read_params(database: Database, run_id: str) -> dict[str, object]:
    if not database.columns("params") >= {"key", "value", "run_uuid"}:
        return {}
    query = "SELECT CAST(key AS TEXT), substr(value, 1, 8000) FROM params WHERE run_uuid = ? LIMIT 5000"
    return dict(database.query(query, run_id))


def _read(database: Database, run_id: str, loss: str | None) -> Log:
    metrics: dict[str, Points] = defaultdict(Points)
    malformed = 0
    columns = "key, value, CAST(timestamp AS REAL), step, is_nan"
    for _, key, value, time, step, is_nan in database.rows_of_run(columns, "run_uuid", run_id):
        if type(key) is not str or type(value) is not float or type(step) is not int or is_nan not in (0, 1):
            malformed += 1
        elif not key.startswith(SYSTEM_PREFIX):
            if is_nan:
                value = math.nan
            elif abs(value) == _LARGEST:
                value *= math.inf
            try:
                metrics[key].add(time or 0.0, value, step)
            except ValueError:
                malformed += 1
    unread = [f"in {os.path.basename(database.path)}, rows are malformed: {malformed:,}"] if malformed else []
    log = log_of_points(metrics, loss, database.path, [], unread)
    log.files = [StoredFile(fs.file(database.path), "MLflow")]
    return log
