"""A run in a tracker's store, as it is known before its metrics are read."""

from collections.abc import Callable

from tfdebug.loaders.training.logs.log import Log
from tfdebug.loaders.training.logs.run_choice import NamedRun


class StoredRun(NamedRun, kw_only=True):
    """A run that can be read. It started at a Unix time, so that the runs of different trackers compare."""

    read: Callable[[str | None], Log]
    """Reads the run, given the name of its loss or None. Raises `EmptyLogError` if it has no metrics."""
    is_deleted: bool = False
