"""Writes a file or a folder so that it appears whole or not at all."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from tfdebug.loaders.io import posix

_LOCK = ".tfdebug-lock"


def _draft_in(folder: str | os.PathLike[str]) -> Path:
    return Path(folder, f".tfdebug-{os.urandom(8).hex()}.tmp")


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a hidden path to write text or bytes to. That file replaces `path` if the block ends without an error."""
    draft = _draft_in(os.path.dirname(path))
    try:
        yield draft
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def atomic_text_file(path: str) -> Iterator[TextIO]:
    """Opens `atomic_path` as UTF-8 text. The file is flushed to the disk, and keeps the mode of one it replaces."""
    with atomic_path(path) as draft:
        with open(draft, "x", encoding="utf-8") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        with suppress(FileNotFoundError):
            os.chmod(draft, os.stat(path).st_mode)


@contextmanager
def atomic_folder(path: str) -> Iterator[Path]:
    """Gives a hidden folder to fill. It becomes `path`, which must not exist, if the block ends without an error.

    The caller syncs the files that it writes. What killed processes of this machine left there is removed first.
    """
    import platform
    import shutil

    target = Path(os.path.abspath(path))
    machine = f"{platform.node()}\n".encode()  # on a shared disk, another machine may not see this one's locks
    parent = nearest_folder(target.parent)
    for draft in parent.glob(".tfdebug-*.tmp"):
        with suppress(OSError), open(draft / _LOCK, "r+b") as lock:
            if lock.read(len(machine) + 1) == machine and posix.try_to_lock(lock.fileno()):
                shutil.rmtree(draft)
    draft = _draft_in(parent)
    try:
        draft.mkdir()
        with open(draft / _LOCK, "xb", buffering=0) as lock:
            posix.try_to_lock(lock.fileno())
            lock.write(machine)
            (content := draft / target.name).mkdir()
            yield content
            for folder, _, _ in os.walk(content):
                _sync_folder(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            if os.path.lexists(target):  # a rename would replace an empty folder
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
            content.rename(target)
            _sync_folder(target.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def nearest_folder(path: Path) -> Path:
    """Returns the path, or else the nearest one above it that exists."""
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def _sync_folder(folder: str | Path) -> None:
    with suppress(OSError):  # some file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
