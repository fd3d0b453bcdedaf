"""The one way to files and folders, on this machine or behind a URL.

A path is a string, and `os.path.join`, `split` and `basename` serve both kinds. `Path`, `normpath` and `abspath`
would spoil a URL. As in `os`, what is absent raises `OSError`; a failure of the network raises `RemoteError`.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import BinaryIO, NamedTuple, Protocol, TypeVar

from tfdebug.loaders.sources import File, LocalFile, Source
from tfdebug.loaders.tensor import Tensor
from tfdebug.loaders.urls import is_url

T = TypeVar("T")
PathLike = str | os.PathLike[str]


class Status(NamedTuple):
    size: int
    modified_ns: int
    version: str
    """Differs once the file is rewritten, even under its old date."""


class FileSystem(Protocol):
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
        return open(path, "rb")

    def forget(self) -> None:
        pass


_LOCAL = _Local()


def _holder(path: PathLike) -> FileSystem:
    if not is_url(path):
        return _LOCAL
    from tfdebug.loaders.remote.filesystem import REMOTE

    return REMOTE


def is_folder(path: PathLike) -> bool:
    return _holder(path).is_folder(os.fspath(path))


def is_file(path: PathLike) -> bool:
    return _holder(path).is_file(os.fspath(path))


def exists(path: PathLike) -> bool:
    return _holder(path).exists(os.fspath(path))


def status(path: PathLike) -> Status:
    return _holder(path).status(os.fspath(path))


def names(folder: str) -> list[str]:
    return sorted(_holder(folder).names(folder))


def shows_all(folder: str) -> bool:
    """False where `names` can only try the usual ones, as on a web server without index pages."""
    return _holder(folder).shows_all(folder)


def file(path: PathLike) -> File:
    """Raises `TfdebugError` if it is absent, or no regular file."""
    return _holder(path).file(os.fspath(path))


def open_binary(path: PathLike) -> BinaryIO:
    return _holder(path).open(os.fspath(path))


def forget(path: str) -> None:
    """What a store said of its folders is kept until the command ends, or until this call."""
    _holder(path).forget()


def normal(path: str) -> str:
    return path.rstrip("/") if is_url(path) else os.path.normpath(path)


def absolute(path: str) -> str:
    return normal(path) if is_url(path) else os.path.abspath(path)


def real(path: str) -> str:
    return normal(path) if is_url(path) else os.path.realpath(path)


def files_below(folder: str, depth: int) -> Iterator[str]:
    """Leaves out hidden names, links to folders, and folders that cannot be listed."""
    with suppress(OSError):
        for path in (os.path.join(folder, name) for name in names(folder) if not name.startswith(".")):
            if not is_folder(path):
                yield path
            elif depth and not os.path.islink(path):
                yield from files_below(path, depth - 1)


def for_each(read: Callable[[str], T], paths: Iterable[str]) -> Iterable[T]:
    """`map`, but with several remote files at a time, since each waits on the network."""
    if not any(map(is_url, paths := list(paths))):
        return map(read, paths)
    from tfdebug.loaders.remote.faults import side_by_side

    return side_by_side(read, paths)


def expecting(source: Source, ranges: Iterable[tuple[int, int]]) -> AbstractContextManager[object]:
    """Says which bytes the block will read, each range as a start and a stop, so that a store is asked for all."""
    if not is_url(source.path):
        return nullcontext()
    from tfdebug.loaders.remote.ahead import Plan

    return Plan([[(source, start, stop) for start, stop in ranges]])


def expecting_all_of(tensors: Sequence[Tensor]) -> AbstractContextManager[object]:
    """As `expecting`, for a block that reads many small tensors in turn."""
    if not tensors or not is_url(tensors[0].path):
        return nullcontext()
    from tfdebug.loaders.remote.ahead import Plan
    from tfdebug.loaders.remote.extents import extents_of

    return Plan(extents_of(tensor, 0, tensor.count) for tensor in tensors)
