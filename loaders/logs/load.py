"""Reads a training log from a path or from rows in memory."""

import os
from collections.abc import Iterable, Mapping

from tfdebug.loaders import fs
from tfdebug.loaders.checkpoint import DamagedFileError, StoredFile
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.logs.assemble import log_of_table
from tfdebug.loaders.logs.events import is_event_file
from tfdebug.loaders.logs.folders import find_log
from tfdebug.loaders.logs.log import Log
from tfdebug.loaders.logs.table import Table
from tfdebug.loaders.logs.tensorboard import load_events
from tfdebug.loaders.logs.text import HEAD_BYTES, read_text
from tfdebug.loaders.sources import File, read_bytes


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
    return log
