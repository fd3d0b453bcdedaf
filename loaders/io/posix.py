"""Every call that only POSIX has. All commands import this, so each function imports the slower modules itself."""

import math
import mmap
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, TYPE_CHECKING

from tfdebug.loaders.errors import NEEDS_POSIX, TfdebugError

if TYPE_CHECKING:
    from subprocess import Popen

if not hasattr(os, "preadv"):  # whatever reads or writes a file imports this module, and so stops here on Windows
    raise TfdebugError(NEEDS_POSIX)

read_at = os.preadv
"""Fills a list of buffers from an offset of a descriptor, without moving its position. Returns the bytes read."""

write_at = os.pwrite
"""Writes at an offset of a descriptor, without moving its position. Returns the bytes written."""


def start_writing_out(descriptor: int, offset: int, size: int) -> None:
    """Has the system start to write a range to the disk, so that a later `fsync` finds little left to wait for."""
    if hasattr(os, "posix_fadvise"):  # Linux writes the dirty pages of the range, and drops only the clean ones
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


def try_to_lock(descriptor: int) -> bool:
    """Locks a file until it is closed or this process ends. False if another holds it, or the disk has no locks."""
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def sparse_memory(size: int) -> mmap.mmap:
    """Returns zeroed memory of which only the touched pages are resident. NumPy's would come in pages of 2 MiB."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # a system without huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return memory


def open_without_waiting(path: str, flags: int) -> int:
    """Opens a file as `os.open` does, but does not wait for a FIFO's writer. Without one, it reads as empty."""
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    return descriptor


def open_descriptor(path: str) -> int | None:
    """Returns the descriptor of this process that a path stands for, as `/dev/stdout` does. None for any other path."""
    folder, name = os.path.split(os.path.abspath(path))
    if folder in ("/dev/fd", "/proc/self/fd") and name.isdecimal() and len(name) < 10:
        return int(name)
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(os.stat(path), os.fstat(descriptor)):
                return descriptor
    return None


def size_on_disk(status: os.stat_result) -> int:
    """Returns the bytes of the disk blocks that a file takes."""
    return 512 * status.st_blocks


def is_private_folder(folder: os.PathLike[str]) -> bool:
    """Whether this is a folder, and no link, that only this user and root can write to."""
    status = os.lstat(folder)
    is_owned = status.st_uid in (os.getuid(), 0)
    return stat.S_ISDIR(status.st_mode) and is_owned and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def user_temporary_path(name: str) -> str:
    """Returns a path in the temporary folder that differs for each user."""
    return os.path.join(os.environ.get("TMPDIR") or "/tmp", f"{name}-{os.getuid()}")


def usable_cores() -> int:
    """Returns the number of cores that this process may run on, or that a container's CPU quota amounts to."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *map(math.ceil, cpu_quotas())])


def cpu_quotas(root: str = "/") -> Iterator[float]:
    """Yields, in cores, the quota of each control group that this process is in or below, in either version."""
    for line in _text_of(f"{root}proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        parts = group.rstrip("/").split("/")
        for depth in range(len(parts)):  # a container sees its own group as the root
            folder = f"{root}sys/fs/cgroup/{controllers}{'/'.join(parts[: depth + 1])}"
            match " ".join(_text_of(f"{folder}/{name}") for name in files).split():
                case [quota, period] if quota.isdecimal() and period.isdecimal() and int(quota) and int(period):
                    yield int(quota) / int(period)


def _text_of(path: str) -> str:
    with suppress(OSError), open(path, errors="replace") as file:
        return file.read()
    return ""


def start_python(code: str, **environment: str) -> "Popen[bytes]":
    """Runs Python code in a process group of its own, with pipes for its standard input and output.

    Ctrl-C does not reach it: that is for this process, which then stops the other.
    """
    import subprocess

    search_path = os.pathsep.join(filter(os.path.isabs, sys.path))
    return subprocess.Popen(
        [sys.executable, "-P", "-c", code],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if os.environ.get("TFDEBUG_TRACEBACK") else subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": search_path, **environment},
        start_new_session=True,
    )


def wait_until_readable(pipe: IO[bytes], seconds: float | None) -> bool:
    """Waits until a pipe has data or is closed, and returns whether that came in time. None waits for ever."""
    import selectors

    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        return bool(selector.select(seconds))


def terminate_group(process: "Popen[bytes]") -> None:
    """Ends a process from `start_python`, and all the processes that it started."""
    import signal

    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)


def limit_own_memory(max_bytes: int) -> None:
    """Caps the memory of this process, and turns its core dumps off."""
    import resource

    for kind, limit in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, max_bytes)):
        with suppress(ValueError, OSError):  # a lower limit is already set
            resource.setrlimit(kind, (limit, limit))


def set_cpu_timer(seconds: float) -> None:
    """Ends this process after this much more processor time, even within C code. 0 turns the timer off."""
    import signal

    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)


def ended_by_cpu_timer(exit_status: int) -> bool:
    """Whether a process with this exit status was ended by `set_cpu_timer`."""
    import signal

    return exit_status == -signal.SIGVTALRM


def ended_by_crash(exit_status: int) -> bool:
    """Whether a process with this exit status crashed, as with a segmentation fault."""
    import signal

    return -exit_status in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
