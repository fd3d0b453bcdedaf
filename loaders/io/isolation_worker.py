"""The process behind `isolation`, and its pipes. This imports nothing slow, so that it can be started early."""

import atexit
import os
from contextlib import suppress
from typing import IO

from tfdebug.loaders.io import posix

_LENGTH_BYTES = 8


class Worker:
    """The subprocess in which isolated calls run."""

    def __init__(self, *preloaded: str) -> None:
        """Starts the process, which at once imports the `preloaded` modules of `tfdebug.loaders`."""
        imports = "".join(f"import tfdebug.loaders.{module}; " for module in preloaded)
        code = f"{imports}from tfdebug.loaders.io.isolation import serve; serve()"
        self._process = posix.start_python(code, OPENBLAS_NUM_THREADS="1")
        atexit.register(self.stop)

    def ask(self, request: bytes) -> bytes | int:
        """Sends a request, and returns the reply, or else the status with which the worker ended."""
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError, EOFError):
            send(self._process.stdin, request)
            return receive(self._process.stdout)
        return self._process.wait()

    def stop(self) -> None:
        atexit.unregister(self.stop)
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


workers: dict[int, Worker] = {}
"""The idle worker of each process id, since a fork must not share its parent's."""


def start_for_hdf5() -> None:
    """Starts the HDF5 worker early. It takes as long to start as the program does, so the two start side by side."""
    if os.getpid() not in workers:
        with suppress(OSError):  # the first call tries again, and reports it
            workers[os.getpid()] = Worker("formats.hdf5.library")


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
