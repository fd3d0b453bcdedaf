"""Pickles tasks for a worker: with paths that hold in any working directory, and never with values."""

import copyreg
import io
import os
import pickle
from collections.abc import Sequence
from typing import Any, NoReturn

from msgspec import structs

from tfdebug.analyzers.compute.tasks import Task
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats.orbax.zarr import Store
from tfdebug.loaders.io.sources import LocalFile, Memory, Stream


class FileNotSharedError(Exception):
    """A worker does not find what the client found. The arguments are the cause, and the file if it is one."""


class _InMemoryError(Exception):
    pass


def pack(tasks: Sequence[Task[Any]]) -> bytes | None:
    """Pickles the tasks. Returns None if they read this process's memory, which is scanned sooner than it is sent."""
    payload = io.BytesIO()
    pickler = pickle.Pickler(payload, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {
        **copyreg.dispatch_table,
        LocalFile: _send_file,
        Store: _send_store,
        Memory: _reject_memory,
    }
    try:
        pickler.dump(tasks)
    except _InMemoryError:
        return None
    return payload.getvalue()


def unpack(payload: bytes) -> Sequence[Task[Any]]:
    """Unpickles tasks on a worker, and checks that it sees their files.

    Raises `FileNotSharedError` before anything is read, so that a missing mount never passes for damage.
    """
    tasks: Sequence[Task[Any]] = pickle.loads(payload)
    return tasks


class _SharedFile(LocalFile, frozen=True, kw_only=True):
    """A file as a worker found it. It keeps the path that the user gave, since findings quote it."""

    found: LocalFile

    def open(self) -> Stream:
        return self.found.open()


def _send_file(file: LocalFile) -> tuple[Any, ...]:
    return _find_file, (_absolute(file.path), structs.astuple(file))


def _find_file(location: str, fields: tuple[Any, ...]) -> LocalFile:
    file = LocalFile(*fields)
    try:
        found = LocalFile.at(location)
    except TfdebugError as error:
        raise FileNotSharedError(f"cannot see {error}", file) from error
    if (found.size, found.modified_ns // 10**9) != (file.size, file.modified_ns // 10**9):  # some mounts keep seconds
        raise FileNotSharedError(f"sees another file at {location}: its size or its time of change differs", file)
    return _SharedFile(*fields, found=found)


def _send_store(store: Store) -> tuple[Any, ...]:
    return _find_store, (structs.asdict(store) | {"location": _absolute(store.folder)},)


def _find_store(fields: dict[str, Any]) -> Store:
    if not os.path.isdir(location := fields["location"]):
        raise FileNotSharedError(f"cannot see {location}: no such folder", None)
    return Store(**fields)


def _reject_memory(_: Memory) -> NoReturn:
    raise _InMemoryError


def _absolute(path: str) -> str:
    """Makes a path absolute. `abspath` would take `link/..` for the folder that holds the link."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
