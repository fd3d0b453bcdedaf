"""Runs a library in a process of its own, so that a file on which it crashes or hangs does not end the program.

One worker of each profile serves the whole program, a call at a time. This contains accidents, and is no sandbox: the
worker has the user's rights.
"""

import os
import pickle
import threading
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from tfdebug.loaders.errors import DamagedFileError, DefectKind, RemoteError, TfdebugError
from tfdebug.loaders.io import posix
from tfdebug.loaders.io.isolation_worker import FILE_READER, Profile, Worker, receive, send, workers

T = TypeVar("T")

MAX_STEP_SECONDS = 5.0
"""The processor time allowed between two calls of `step`, which is normally milliseconds.

A slow disk or a busy machine does not count.
"""


class _Reply(Struct):
    value: Raw = Raw(b"\xc0")  # msgpack's nil
    error: str | None = None
    kind: DefectKind | None = None
    """Set if the error is damage."""
    is_remote: bool = False


_lock = threading.Lock()


def call(
    function: str, *arguments: Any, returns: type[T], library: str, path: str, profile: Profile = FILE_READER
) -> T:
    """Calls `module:function` of this package in the worker. `library` and `path` are for messages.

    Raises `DamagedFileError` if the library hangs or crashes.
    """
    request = pickle.dumps((function, arguments, os.getcwd(), profile.max_call_seconds or MAX_STEP_SECONDS))
    with _lock:
        was_used = (os.getpid(), profile) in workers
        try:
            answer = _ask(request, path, profile)
            if isinstance(answer, int) and was_used and not posix.ended_by_cpu_timer(answer):
                answer = _ask(request, path, profile)  # an earlier file may have corrupted its memory
        except TimeoutError:
            raise DamagedFileError(f"{library} hangs on it") from None
    if isinstance(answer, bytes):
        reply = msgspec.msgpack.decode(answer, type=_Reply)
        if reply.error is None:
            return msgspec.msgpack.decode(reply.value, type=returns)
        if reply.is_remote:
            raise RemoteError(reply.error)
        if reply.kind:
            raise DamagedFileError(reply.error, reply.kind)
        raise TfdebugError(reply.error)
    if posix.ended_by_cpu_timer(answer):
        raise DamagedFileError(f"{library} hangs on it")
    if posix.ended_by_crash(answer):
        raise DamagedFileError(f"{library} crashes on it")
    raise TfdebugError(f"{path}: the process that runs {library} ended with status {answer}")


def _ask(request: bytes, path: str, profile: Profile) -> bytes | int:
    """Returns the worker's reply, or else its exit status. Starts a worker if there is none."""
    owner = os.getpid(), profile
    try:
        worker = workers.pop(owner, None) or Worker(profile)
    except OSError as error:
        raise TfdebugError(f"{path}: could not start a process to read it ({error.strerror})") from error
    try:
        if isinstance(answer := worker.ask(request), bytes):
            workers[owner] = worker
        return answer
    finally:
        if owner not in workers:
            worker.stop()


_step_seconds = 0.0


def step() -> None:
    """Tells the worker that its call is making progress. The timer's signal ends it even within C code."""
    posix.set_cpu_timer(_step_seconds)


def serve(max_bytes: int) -> None:
    """Answers requests in the worker. They are pickles that `call` made; replies, which a file shapes, are data."""
    global _step_seconds
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a library's question must not wait for an answer
    os.dup2(2, 1)  # whatever a library prints must not pass for a reply
    posix.limit_own_memory(max_bytes)
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments, folder, _step_seconds = pickle.loads(receive(requests))
            os.chdir(folder)
            send(replies, msgspec.msgpack.encode(_run(function, arguments)))


def _run(function: str, arguments: tuple[Any, ...]) -> _Reply:
    module, _, name = function.partition(":")
    try:
        value = getattr(import_module(f"tfdebug.loaders.{module}"), name)(*arguments)
    except (DamagedFileError, TfdebugError, RemoteError) as error:
        text = str(error).encode(errors="replace").decode()
        kind = error.kind if isinstance(error, DamagedFileError) else None
        return _Reply(error=text, kind=kind, is_remote=isinstance(error, RemoteError))
    finally:
        posix.set_cpu_timer(0)
    return _Reply(Raw(msgspec.msgpack.encode(value)))
