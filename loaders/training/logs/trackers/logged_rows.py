"""Builds a log from the dicts that a script gave to `wandb.log` or `trackio.log`."""

from typing import Any

from tfdebug.loaders.training.logs.assemble import log_of_table
from tfdebug.loaders.training.logs.log import Log
from tfdebug.loaders.training.logs.table import BATCH_ROWS, Table
from tfdebug.loaders.training.logs.trackers.stored_run import blaming_what_was_lost

MEDIA_MARK = "_type"
"""The key that makes a dict a picture, a table or a histogram. Its numbers, such as a width, are no metrics."""

_BATCH_BYTES = 2**22
"""The stored size of the rows that are Python objects at a time, since a row may have thousands of metrics."""


def without_media(value: Any) -> Any:
    """Returns a logged value without its lists and its media. None stands for nothing."""
    if type(value) is dict:
        return None if MEDIA_MARK in value else {key: without_media(each) for key, each in value.items()}
    return None if type(value) is list else value


class LoggedRows:
    """Collects a run's rows, and what could not be read of them."""

    def __init__(self) -> None:
        self.remarks: list[str] = []
        self.unread: list[str] = []
        """What was lost, each as a phrase that names the file."""
        self._table = Table()
        self._batch: list[dict[str, Any]] = []
        self._batch_bytes = 0

    def add(self, row: dict[str, Any], stored_bytes: int) -> None:
        self._batch.append(row)
        self._batch_bytes += stored_bytes
        if len(self._batch) == BATCH_ROWS or self._batch_bytes > _BATCH_BYTES:
            self._flush()

    def _flush(self) -> None:
        self._table.add_rows(self._batch)
        self._batch, self._batch_bytes = [], 0

    def log(self, loss: str | None, origin: str) -> Log:
        self._flush()
        with blaming_what_was_lost(self.unread, origin):
            log = log_of_table(self._table, loss, origin)
        log.remarks += self.remarks
        log.unread += self.unread
        return log
