"""The one way to files and folders, on this machine, behind a URL or in an open archive.

A path is a string, and `os.path.join`, `split` and `basename` serve both kinds. `Path`, `normpath` and `abspath`
would spoil a URL. As in `os`, what is absent raises `OSError`; a failure of the network raises `RemoteError`.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import PurePosixPath, PureWindowsPath
from typing import BinaryIO, Protocol, TypeVar

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import posix
from tfdebug.loaders.io.sources import File, LocalFile, Source, Status
from tfdebug.loaders.io.urls import is_url
from tfdebug.loaders.types import PathLike

T = TypeVar("T")


class FileSystem(Protocol):
    """What the local disk, the remote stores and archives offer. The functions of this module describe each method."""

    def is_folder(self, path: str) -> bool: ...
    def is_file(self, path: str) -> bool: ...
    def exists(self, path: str) -> bool: ...
    def status(self, path: str) -> Status: ...
    def names(self, folder: str) -> list[str]: ...
    def shows_all(self, folder: str) -> bool: ...
    def file(self, path: str) -> File: ...
    def open(self, path: str) -> BinaryIO: ...
    def forget(self) -> None: ...


class _Local:
    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def is_file(self, path: str) -> bool:
        return os.path.isfile(path)

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def status(self, path: str) -> Status:
        found = os.stat(path)  # the change time cannot be set back
        return Status(found.st_size, found.st_mtime_ns, f"{found.st_ino}:{found.st_ctime_ns}")

    def names(self, folder: str) -> list[str]:
        return os.listdir(folder or ".")

    def shows_all(self, folder: str) -> bool:
        return True

    def file(self, path: str) -> File:
        return LocalFile.at(path)

    def open(self, path: str) -> BinaryIO:
        return open(path, "rb", opener=posix.open_without_waiting)

    def forget(self) -> None:
        pass


_LOCAL = _Local()


_mounts: weakref.WeakValueDictionary[str, FileSystem] = weakref.WeakValueDictionary()
_mounts_lock = threading.Lock()


def mount(path: str, archive: FileSystem) -> None:
    """Makes an archive's path a folder. That lasts while the archive is held, as it is by each of its files."""
    with _mounts_lock:
        _mounts[absolute(path)] = archive


def unmount(path: str) -> None:
    with _mounts_lock:
        _mounts.pop(absolute(path), None)


def mount_of(path: PathLike) -> FileSystem | None:
    """Returns the innermost open archive that a path names or lies in."""
    if not _mounts:
        return None
    with _mounts_lock:
        mounts = dict(_mounts.items())
    whole = absolute(os.fspath(path))
    roots = [root for root in mounts if whole == root or whole.startswith((root + os.sep, f"{root}/"))]
    return mounts[max(roots, key=len)] if roots else None


def holder_of(path: str) -> FileSystem:
    """Returns the file system that holds a path's last part. There an open archive is still a file."""
    return mount_of(os.path.dirname(absolute(path))) or _store_of(path)


def _file_system(path: PathLike) -> FileSystem:
    return mount_of(path) or _store_of(path)


def _store_of(path: PathLike) -> FileSystem:
    if not is_url(path):
        return _LOCAL
    from tfdebug.loaders.io.remote.filesystem import REMOTE

    return REMOTE


def is_folder(path: PathLike) -> bool:
    return _file_system(path).is_folder(os.fspath(path))


def is_file(path: PathLike) -> bool:
    return _file_system(path).is_file(os.fspath(path))


def exists(path: PathLike) -> bool:
    return _file_system(path).exists(os.fspath(path))


def status(path: PathLike) -> Status:
    return _file_system(path).status(os.fspath(path))


def names(folder: str) -> list[str]:
    """Returns the sorted names in a folder."""
    return sorted(_file_system(folder).names(folder))


def shows_all(folder: str) -> bool:
    """Whether `names` lists all of a folder. On a web server without index pages it can only try the usual names."""
    return _file_system(folder).shows_all(folder)


def file(path: PathLike) -> File:
    """Returns a file as a source. Raises `TfdebugError` if it is absent, or no regular file."""
    return _file_system(path).file(os.fspath(path))


def open_binary(path: PathLike) -> BinaryIO:
    return _file_system(path).open(os.fspath(path))


def forget(path: str) -> None:
    """Drops the cached listings of remote folders, which are otherwise kept until the command ends."""
    _file_system(path).forget()


def normal(path: str) -> str:
    return path.rstrip("/") if is_url(path) else os.path.normpath(path)


def absolute(path: str) -> str:
    return normal(path) if is_url(path) else os.path.abspath(path)


def real(path: str) -> str:
    return normal(path) if is_url(path) else os.path.realpath(path)


def files_below(folder: str, depth: int) -> Iterator[str]:
    """Yields the files in a folder, and in its subfolders down to `depth` levels.

    Leaves out hidden names, links to folders, and folders that cannot be listed.
    """
    with suppress(OSError):
        for path in (os.path.join(folder, name) for name in names(folder) if not name.startswith(".")):
            if not is_folder(path):
                yield path
            elif depth and not os.path.islink(path):
                yield from files_below(path, depth - 1)


def for_each(read: Callable[[str], T], paths: Iterable[str]) -> Iterable[T]:
    """Maps `read` over the paths. Remote files are read several at a time, since each waits on the network."""
    paths = list(paths)
    if not any(map(is_url, paths)):
        return map(read, paths)
    from tfdebug.loaders.io.remote.retries import map_concurrently

    return map_concurrently(read, paths)


def expecting(source: Source, ranges: Iterable[tuple[int, int]]) -> AbstractContextManager[object]:
    """Prefetches the byte ranges, each a start and a stop, that the `with` block will read from a remote source."""
    if not is_url(source.path):
        return nullcontext()
    from tfdebug.loaders.io.remote.remote_file import Plan

    return Plan([[(source, start, stop) for start, stop in ranges]])


def list_folder(folder: str) -> list[str]:
    """Returns the sorted names in a folder, and raises `TfdebugError` if it cannot be listed."""
    try:
        return names(folder)
    except OSError as error:
        raise TfdebugError.from_os_error(folder, error) from error


def leaves_folder(shard: str) -> bool:
    """Whether a shard's name points outside its folder.

    Only the name is judged: in the Hugging Face cache every shard is a link to somewhere else.
    """
    paths = PurePosixPath(shard), PureWindowsPath(shard)
    return not shard or not shard.isprintable() or any(path.anchor or ".." in path.parts for path in paths)
