"""Runs a C library in a process of its own, so that a file on which it crashes or hangs is only a damaged file.

One worker serves the whole program, a call at a time. This contains accidents, and is no sandbox: the worker has the
user's rights.
"""

import atexit
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from importlib import import_module
from typing import IO, Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from tfdebug.loaders.checkpoint import DamagedFileError, Flaw
from tfdebug.loaders.errors import TfdebugError

T = TypeVar("T")

MAX_STEP_SECONDS = 5.0
"""Of processor time between two calls of `step`, so a slow disk or a busy machine does not count. A step takes
milliseconds."""

MAX_WORKER_BYTES = 2**31
"""Listing a million tensors takes about half of this."""

_LENGTH_BYTES = 8
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)


class _Reply(Struct):
    value: Raw = Raw(b"\xc0")  # msgpack's nil
    error: str | None = None
    flaw: Flaw | None = None
    """Set if the error is damage."""


class _Worker:
    def __init__(self) -> None:
        search_path = os.pathsep.join(entry for entry in sys.path if os.path.isabs(entry))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as module; module.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if os.environ.get("TFDEBUG_TRACEBACK") else subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": search_path, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the program, which then stops the worker
        )
        atexit.register(self.stop)

    def ask(self, request: bytes) -> bytes | int:
        """The reply, or else the status with which the worker ended."""
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError, EOFError):
            _send(self._process.stdin, request)
            return _receive(self._process.stdout)
        return self._process.wait()

    def stop(self) -> None:
        atexit.unregister(self.stop)
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


_workers: dict[int, _Worker] = {}
"""By the process that started each, since a fork must not share its parent's."""
_lock = threading.Lock()


def call(function: str, *arguments: Any, returns: type[T], library: str, path: str) -> T:
    """Calls `module:function` of this package in the worker. `library` and `path` are for messages."""
    request = pickle.dumps((function, arguments, os.getcwd(), MAX_STEP_SECONDS))
    with _lock:
        was_used = os.getpid() in _workers
        answer = _ask(request, path)
        if isinstance(answer, int) and was_used and answer != -signal.SIGVTALRM:
            answer = _ask(request, path)  # an earlier file may have corrupted its memory
    if isinstance(answer, bytes):
        reply = msgspec.msgpack.decode(answer, type=_Reply)
        if reply.error is None:
            return msgspec.msgpack.decode(reply.value, type=returns)
        raise DamagedFileError(reply.error, reply.flaw) if reply.flaw else TfdebugError(reply.error)
    if answer == -signal.SIGVTALRM:
        raise DamagedFileError(f"{library} hangs on it")
    if -answer in _CRASHES:
        raise DamagedFileError(f"{library} crashes on it")
    raise TfdebugError(f"{path}: the process that runs {library} ended with status {answer}")


def _ask(request: bytes, path: str) -> bytes | int:
    owner = os.getpid()
    try:
        worker = _workers.pop(owner, None) or _Worker()
    except OSError as error:
        raise TfdebugError(f"{path}: could not start a process to read it ({error.strerror})") from error
    try:
        if isinstance(answer := worker.ask(request), bytes):
            _workers[owner] = worker
        return answer
    finally:
        if owner not in _workers:
            worker.stop()


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(_LENGTH_BYTES, "little"))
    pipe.write(message)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    length = int.from_bytes(pipe.read(_LENGTH_BYTES), "little")
    if not length or len(message := pipe.read(length)) < length:
        raise EOFError
    return message


_step_seconds = 0.0


def step() -> None:
    """Tells the worker that its call is making progress. The timer's signal ends it even within C code."""
    signal.setitimer(signal.ITIMER_VIRTUAL, _step_seconds)


def serve() -> None:
    """The worker's main loop. Requests are pickles that `call` made; replies, which a file shapes, are plain data."""
    global _step_seconds
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not pass for a reply
    for kind, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, MAX_WORKER_BYTES)):
        with suppress(ValueError, OSError):  # a lower limit is already set
            resource.setrlimit(kind, (most, most))
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments, folder, _step_seconds = pickle.loads(_receive(sys.stdin.buffer))
            os.chdir(folder)
            _send(replies, msgspec.msgpack.encode(_run(function, arguments)))


def _run(function: str, arguments: tuple[Any, ...]) -> _Reply:
    module, _, name = function.partition(":")
    try:
        value = getattr(import_module(f"tfdebug.loaders.{module}"), name)(*arguments)
    except (DamagedFileError, TfdebugError) as error:
        return _Reply(error=str(error).encode(errors="replace").decode(), flaw=getattr(error, "flaw", None))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return _Reply(Raw(msgspec.msgpack.encode(value)))
