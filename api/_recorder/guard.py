"""Keeps a failure to record from stopping the training."""

import logging
from collections.abc import Callable
from types import TracebackType

from tfdebug.loaders.errors import TfdebugError

# Not `warnings`, which a project may have turned into errors.
LOG = logging.getLogger("tfdebug")

_MAX_REPORTS = 20


class Guard:
    """A `with` block that swallows errors, and reports each cause once."""

    def __init__(self, folder: str, note: Callable[[str], None]) -> None:
        self._folder, self._note = folder, note
        self._seen: set[str] = set()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if isinstance(error, TfdebugError):
            self.report(str(error))
        elif isinstance(error, OSError) and error.strerror:
            self.report(f"files could not be written ({error.strerror.lower()})")
        elif isinstance(error, Exception):
            self.report(f"recording failed with {type(error).__name__}: {error}")
        return isinstance(error, Exception)

    def report(self, cause: str) -> None:
        """Logs a cause and notes it in the recording, unless it was reported before."""
        if cause not in self._seen and len(self._seen) < _MAX_REPORTS:
            self._seen.add(cause)
            LOG.warning("tfdebug: %s: %s. Training goes on.", self._folder, cause)
            self._note(cause)
