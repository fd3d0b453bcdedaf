"""Tells by a SQLite database's tables which tracker wrote it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io.urls import is_url
from tfdebug.loaders.training.logs.trackers import mlflow_database, trackio
from tfdebug.loaders.training.logs.trackers.sqlite import Database, glance_at, open_database
from tfdebug.loaders.training.logs.trackers.stored_run import StoredRun


def list_runs(paths: Sequence[str], connections: ExitStack, *, are_alone: bool) -> list[StoredRun]:
    """Returns the runs of all these databases. Another program's is an error if no other store is there to read."""
    runs: list[StoredRun] = []
    foreign = []
    for path in paths:
        database = open_database(path, connections)
        if lister := _lister(database):
            runs += lister(database)
        elif database.query("SELECT 1 FROM sqlite_master LIMIT 1"):  # A job that is starting has no table yet.
            foreign.append(path)
    if are_alone and len(foreign) == len(paths):
        raise TfdebugError(f"{foreign[0]}: a SQLite database, but without the tables of MLflow or trackio")
    return runs


def has_trackers_tables(path: str) -> bool:
    """Whether a local file is a tracker's database, by a look that takes no lock and makes no copy."""
    if is_url(path):
        return False
    try:
        with glance_at(path) as database:
            return _lister(database) is not None
    except (TfdebugError, OSError):
        return False


def _lister(database: Database) -> Callable[[Database], list[StoredRun]] | None:
    columns = database.columns("metrics")
    if columns >= mlflow_database.METRIC_COLUMNS and database.columns("runs") >= mlflow_database.RUN_COLUMNS:
        return mlflow_database.list_runs
    return trackio.list_runs if columns >= trackio.COLUMNS else None
