"""Caches what was learned of a run's files, so that judging it again reads no tensor."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec

from tfdebug.analyzers.core.version import VERSION
from tfdebug.loaders.io.disk_cache import DiskCache

Entry = TypeVar("Entry")

MAX_CACHE_BYTES = 2**28
"""The limit on the cache's size. A checkpoint takes some tens of kilobytes, so this holds thousands."""


class SummaryCache:
    """A cache on disk for the summaries of checkpoints, of their changes and of gradient dumps."""

    def __init__(self, settings: object, *, enabled: bool) -> None:
        """`settings` is all that changes a result, apart from the files."""
        self._disk = DiskCache("runs") if enabled else None
        self._settings = settings
        self._has_grown = False

    def fetch(
        self, kind: type[Entry], files: object, make: Callable[[], Entry], is_cacheable: Callable[[Entry], bool]
    ) -> Entry:
        """Returns the cached result for `files`, or else makes it.

        `files` holds their paths and identities. `is_cacheable` keeps out a result that a transient error shaped.
        """
        if self._disk is None:
            return make()
        key = repr((_installation(), kind.__name__, self._settings, files)).encode(errors="backslashreplace")
        if (content := self._disk.read(key)) is not None:
            with suppress(msgspec.MsgspecError):
                return msgspec.msgpack.decode(content, type=kind)
        entry = make()
        if is_cacheable(entry):
            with suppress(UnicodeError, TypeError, OverflowError):
                self._disk.write(key, msgspec.msgpack.encode(entry))
                self._has_grown = True
        return entry

    def trim(self) -> None:
        """Drops the least recently used entries, if the cache has grown past its limit."""
        if self._disk and self._has_grown:
            self._disk.trim(MAX_CACHE_BYTES)
            self._has_grown = False


@cache
def _installation() -> tuple[str, int]:
    """Identifies the installed code. An install from git, or an edit, changes the rules and not the version."""
    package = Path(__file__).parents[3]
    return VERSION, max(os.stat(path).st_mtime_ns for path in package.rglob("*.py"))
