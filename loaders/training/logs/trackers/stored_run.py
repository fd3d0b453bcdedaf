"""A run in a tracker's store, as it is known before its metrics are read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs.log import EmptyLogError, Log, NoLossError
from tfdebug.loaders.training.logs.run_choice import NamedRun


class StoredRun(NamedRun, kw_only=True):
    """A run that can be read. It started at a Unix time, so that the runs of different trackers compare."""

    read: Callable[[str | None], Log]
    """Reads the run, given the name of its loss or None. Raises `EmptyLogError` if it has no metrics."""
    read_config: Callable[[], dict[str, object]] = dict
    """Reads the settings that the job gave the tracker. They may hold secrets."""
    is_deleted: bool = False
    folder: str | None = None
    """The folder that holds this run and no other, if there is one."""


@contextmanager
def blaming_what_was_lost(unread: Sequence[str], origin: str) -> Iterator[None]:
    """Reports a lack of metrics as damage, if anything was lost. What seems absent may have been in it."""
    try:
        yield
    except (EmptyLogError, NoLossError) as error:
        if unread:
            raise TfdebugError(f"{origin}: its metrics cannot be read: {unread[0]}") from error
        raise
