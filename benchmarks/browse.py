"""Times `tfdebug browse` on a pseudo-terminal: to its tree, to its verdict, a key while it measures, and quitting.

    .venv/bin/python benchmarks/browse.py [PATH]

Without a path it opens 100,000 small tensors.
"""

import os
import pty
import re
import select
import subprocess
import sys
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

RUNS = 5
TREE, VERDICT = rb"\d tensors", rb"PASS|WARN|FAIL"


@contextmanager
def browsing(path: str) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (50, 160))
    command = [sys.executable, "-m", "tfdebug", "browse", path]
    environment = os.environ | {"TERM": "xterm-256color"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        try:
            yield process, ours
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def wait_for(terminal: int, pattern: bytes) -> None:
    seen = b""
    while not re.search(pattern, seen):
        if not select.select([terminal], [], [], 60)[0]:
            raise TimeoutError(f"the screen never showed {pattern!r}")
        seen += os.read(terminal, 2**16)


def once(path: str) -> dict[str, float]:
    times, start = {}, time.perf_counter()
    with browsing(path) as (_, terminal):
        wait_for(terminal, TREE)
        times["The tree is shown"] = time.perf_counter() - start
        wait_for(terminal, VERDICT)
        times["The verdict is shown"] = time.perf_counter() - start
    with browsing(path) as (process, terminal):
        wait_for(terminal, TREE)
        start = time.perf_counter()
        os.write(terminal, b"g")
        wait_for(terminal, rb"Values at")
        times["A key is answered while it measures"] = time.perf_counter() - start
        start = time.perf_counter()
        os.write(terminal, b"\x03")
        while process.poll() is None:
            if select.select([terminal], [], [], 0.005)[0]:
                os.read(terminal, 2**16)
        times["It quits while it measures"] = time.perf_counter() - start
    return times


if __name__ == "__main__":
    if len(sys.argv) == 1:
        import inputs

        sys.argv.append(str(inputs.experts(100_000)))
    runs = [once(sys.argv[1]) for _ in range(RUNS)]
    for event in runs[0]:
        print(f"| {event} | {median(run[event] for run in runs):.2f} s |")
