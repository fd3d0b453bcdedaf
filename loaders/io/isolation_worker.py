"""The process behind `isolation`, and its pipes. This imports nothing slow, so that it can be started early."""

import atexit
import os
from contextlib import suppress
from typing import IO, NamedTuple

from tfdebug.loaders.io import posix

_LENGTH_BYTES = 8


class Profile(NamedTuple):
    """The limits and the environment of one kind of worker."""

    max_bytes: int
    environment: tuple[tuple[str, str], ...] = ()
    max_call_seconds: float | None = None
    """The time on the clock that a call may take. Without it, each of its steps has a limit of processor time."""


FILE_READER = Profile(max_bytes=2**31)
"""The worker that reads files with a C library. Listing a million tensors takes about half of its memory."""


class Worker:
    """The subprocess in which isolated calls run."""

    def __init__(self, profile: Profile, *preloaded: str) -> None:
        """Starts the process, which at once imports the `preloaded` modules of `tfdebug.loaders`."""
        imports = "".join(f"import tfdebug.loaders.{module}; " for module in preloaded)
        code = f"{imports}from tfdebug.loaders.io.isolation import serve; serve({profile.max_bytes})"
        self._process = posix.start_python(code, OPENBLAS_NUM_THREADS="1", **dict(profile.environment))
        self._max_call_seconds = profile.max_call_seconds
        atexit.register(self.stop)

    def ask(self, request: bytes) -> bytes | int:
        """Sends a request, and returns the reply, or else the status with which the worker ended.

        Raises `TimeoutError` if no reply begins within the profile's time.
        """
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError, EOFError):
            send(self._process.stdin, request)
            if not posix.wait_until_readable(self._process.stdout, self._max_call_seconds):
                raise TimeoutError
            return receive(self._process.stdout)
        return self._process.wait()

    def stop(self) -> None:
        atexit.unregister(self.stop)
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


workers: dict[tuple[int, Profile], Worker] = {}
"""The idle workers, by profile and by process id, since a fork must not share its parent's."""


def start_for_hdf5() -> None:
    """Starts the HDF5 worker early. It takes as long to start as the program does, so the two start side by side."""
    if (key := (os.getpid(), FILE_READER)) not in workers:
        with suppress(OSError):  # the first call tries again, and reports it
            workers[key] = Worker(FILE_READER, "formats.hdf5.library")


def send(pipe: IO[bytes], message: bytes) -> None:
    """Writes one message, after its length."""
    pipe.write(len(message).to_bytes(_LENGTH_BYTES, "little"))
    pipe.write(message)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes:
    """Reads one message. Raises `EOFError` if the pipe closes first."""
    length = int.from_bytes(pipe.read(_LENGTH_BYTES), "little")
    if not length or len(message := pipe.read(length)) < length:
        raise EOFError
    return message
