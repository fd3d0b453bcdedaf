"""Finds trackers' stores, and reads a run from them. The readers are imported only when a store is opened."""

import os
import re
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from tfdebug.loaders.io import fs
from tfdebug.loaders.limits import MAX_FOLDER_DEPTH, MAX_FOLDERS
from tfdebug.loaders.training.logs.log import Log, LogChoice
from tfdebug.loaders.training.logs.trackers.signatures import (
    MLFLOW_META,
    MLFLOW_METRICS,
    SQLITE_MAGIC,
    WANDB_MAGIC,
    WANDB_SUFFIX,
)

# MLflow also keeps a `meta.yaml` for each data set and each input, under ids like a run's.
_STORE = re.compile(
    r"\.wandb$|/(mlflow|mlruns)\.(db|sqlite3?)$|trackio[^/]*/[^/]+\.db$"
    r"|(?<!/datasets)(?<!/inputs)/[0-9a-f]{32}/meta\.yaml$"
)
_DATABASES = (".db", ".sqlite", ".sqlite3")
_TRACKERS_FOLDERS = ("wandb", "mlruns", "trackio", ".trackio")
"""Folders that are entered even if they are hidden, or are links, as to a scratch disk."""


def names_a_store(path: str) -> bool:
    """Whether a file is a tracker's store, by its path alone. An MLflow run's `meta.yaml` stands for its folder."""
    return bool(_STORE.search(f"/{path}"))


def is_store(head: bytes) -> bool:
    """Whether a file starts like W&B's, or like any SQLite database."""
    return head.startswith((WANDB_MAGIC, SQLITE_MAGIC))


def find_stores(folder: str) -> list[str]:
    """Returns the stores in a folder and below it. A database of any name counts, if it has a tracker's tables."""
    stores: list[str] = []
    pending = deque([(folder, 0)])
    searched = 0
    while pending:
        place, depth = pending.popleft()
        names: list[str] = []
        with suppress(OSError):
            names = fs.names(place)
        if MLFLOW_META in names and MLFLOW_METRICS in names:
            stores.append(os.path.join(place, MLFLOW_META))
            continue
        # A W&B run's other files are saved media and code. Runs do not count towards the limit on folders.
        is_run = any(name.startswith("run-") and name.endswith(WANDB_SUFFIX) for name in names) and "files" in names
        searched += not is_run
        descends = not is_run and depth < MAX_FOLDER_DEPTH and searched < MAX_FOLDERS
        for name in names:
            path = os.path.join(place, name)
            if name.endswith((WANDB_SUFFIX, *_DATABASES)) and not name.startswith(".") and not fs.is_folder(path):
                if names_a_store(path) or _has_trackers_tables(path):
                    stores.append(path)
            elif descends and _is_entered(path):
                pending.append((path, depth + 1))
    return sorted(stores)


def _is_entered(path: str) -> bool:
    name = os.path.basename(path)
    return fs.is_folder(path) and (name in _TRACKERS_FOLDERS or not (name.startswith(".") or os.path.islink(path)))


def _has_trackers_tables(path: str) -> bool:
    from tfdebug.loaders.training.logs.trackers.databases import has_trackers_tables

    return has_trackers_tables(path)


def load_stores(root: str, paths: Sequence[str], choice: LogChoice) -> Log:
    """Reads the chosen run, or the newest that has metrics, of all that these stores hold. `root` is for messages."""
    from tfdebug.loaders.training.logs.trackers.load import load_run

    return load_run(root, paths, choice)
