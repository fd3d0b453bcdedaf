"""Lists the runs of any mix of stores, and reads one."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import read_bytes
from tfdebug.loaders.training.logs.log import EmptyLogError, Log, LogChoice, NoLossError
from tfdebug.loaders.training.logs.run_choice import choice_remarks, listed_runs, matching_runs
from tfdebug.loaders.training.logs.trackers import mlflow_files, wandb
from tfdebug.loaders.training.logs.trackers.signatures import MLFLOW_META, WANDB_MAGIC, WANDB_SUFFIX
from tfdebug.loaders.training.logs.trackers.stored_run import StoredRun


def load_run(root: str, paths: Sequence[str], choice: LogChoice) -> Log:
    """Reads the chosen run, or the newest that has metrics and is not deleted."""
    try:
        with ExitStack() as connections:
            return _read_chosen(root, _list_runs(paths, connections), choice)
    except OSError as error:
        raise TfdebugError.from_os_error(error.filename or root, error) from error


def live_runs(paths: Sequence[str]) -> list[StoredRun]:
    """Returns the runs that are not deleted, oldest first. They describe themselves, and can no longer be read."""
    with suppress(TfdebugError, OSError), ExitStack() as connections:
        return [run for run in matching_runs(_list_runs(paths, connections), None, "")[::-1] if not run.is_deleted]
    return []


def load_config(paths: Sequence[str], wanted: str | None) -> dict[str, object]:
    """Returns the settings of the wanted run, or of the newest. There are none if they cannot be read."""
    with suppress(TfdebugError, OSError, ValueError, RecursionError), ExitStack() as connections:
        runs = matching_runs(_list_runs(paths, connections), wanted, "")
        return next((run.read_config() for run in runs if wanted or not run.is_deleted), {})
    return {}


def _list_runs(paths: Sequence[str], connections: ExitStack) -> list[StoredRun]:
    by_target = {fs.real(path): path for path in reversed(paths)}  # W&B's `latest-run` is a link to another folder
    metas, wandb_files, databases = [], [], []
    for path in sorted(by_target.values()):
        if os.path.basename(path) == MLFLOW_META:
            metas.append(path)
        elif path.endswith(WANDB_SUFFIX) or _starts_like_wandb(path):
            wandb_files.append(path)
        else:
            databases.append(path)
    runs = [*filter(None, fs.for_each(mlflow_files.find_run, metas)), *wandb.list_runs(wandb_files)]
    if databases:
        from tfdebug.loaders.training.logs.trackers.databases import list_runs

        runs += list_runs(databases, connections, are_alone=not metas and not wandb_files)
    return runs


def _starts_like_wandb(path: str) -> bool:
    file = fs.file(path)
    return read_bytes(file, 0, min(file.size, len(WANDB_MAGIC))) == WANDB_MAGIC


def _read_chosen(root: str, runs: list[StoredRun], choice: LogChoice) -> Log:
    if not runs:
        raise EmptyLogError(f"{root}: holds no logged metrics")
    named = matching_runs(runs, choice.run, root)
    candidates = [run for run in named if not run.is_deleted]
    if not candidates and choice.run is None:
        raise EmptyLogError(f"{root}: holds only deleted runs; choose {listed_runs(named)} with --run to read one")
    empty: list[EmptyLogError] = []
    for run in candidates or named:
        others = [each for each in runs if each is not run and not each.is_deleted]
        try:
            log = run.read(choice.loss)
        except EmptyLogError as error:
            empty.append(error)
            continue
        except NoLossError as error:
            if not others:
                raise
            raise NoLossError(f"{error}, or a run other than {run.name!r} with --run", error.choices) from error
        log.run = run.name
        log.remarks[:0] = choice_remarks(run, [*others, run], choice.run, "the newest with metrics")
        if run.is_deleted:
            log.remarks.insert(0, f"The run {run.name!r} is marked as deleted.")
        return log
    if len(runs) == 1:
        raise empty[0]
    problem = "no run has logged metrics" if choice.run is None else f"the run {choice.run!r} has logged no metrics"
    raise EmptyLogError(f"{root}: {problem}")
