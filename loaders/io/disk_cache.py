"""Entries in the user's cache folder. A missing, damaged or read-only cache costs time and nothing else."""

import os
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from tfdebug.loaders.io import posix
from tfdebug.loaders.io.atomic import atomic_path

_DIGEST_BYTES = sha256().digest_size


class DiskCache:
    """Bytes by key. Entries are machine code and verdicts, so a folder that others can write to is never used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def read(self, key: bytes) -> bytes | None:
        """Returns the entry for `key`, or None if it is absent or damaged."""
        for folder in self._folders():
            with suppress(OSError):
                if posix.is_private_folder(folder):
                    entry = (folder / _file_name(key)).read_bytes()
                    digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
                    if sha256(content).digest() == digest:
                        with suppress(OSError):
                            os.utime(folder / _file_name(key))  # so that `trim` spares what is in use
                        return content
        return None

    def write(self, key: bytes, content: bytes) -> None:
        """Stores an entry atomically, so that two processes at once cannot mix their bytes."""
        for folder in self._folders():
            with suppress(OSError):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                if posix.is_private_folder(folder):
                    with atomic_path(folder / _file_name(key)) as draft:
                        draft.write_bytes(sha256(content).digest() + content)
                    return

    def trim(self, max_bytes: int) -> None:
        """Deletes the entries that have gone unused the longest, and with them the drafts of killed processes."""
        for folder in self._folders():
            with suppress(OSError):
                entries = [(path.lstat(), path) for path in folder.iterdir()] if posix.is_private_folder(folder) else []
                total = 0
                for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
                    total += max(status.st_size, posix.size_on_disk(status))
                    if total > max_bytes:
                        path.unlink(missing_ok=True)

    def _folders(self) -> Iterator[Path]:
        """Yields the user's cache folder, then a temporary one for a home that cannot be written."""
        user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = Path(os.environ.get("TFDEBUG_CACHE_DIR") or Path(user_cache, "tfdebug"), self._name)
        if folder.is_absolute() or "TFDEBUG_CACHE_DIR" in os.environ:  # "~" stays as it is for a user without a home
            yield folder
        yield Path(posix.user_temporary_path(f"tfdebug-{self._name}"))


def _file_name(key: bytes) -> str:
    return sha256(key).hexdigest()[:32]
