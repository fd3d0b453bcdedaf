"""The limit: reads files on every core, and does nothing with the bytes."""

import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor

BLOCK = 2**19
THREADS = os.cpu_count() or 1


def read_share(share: int) -> None:
    buffer = mmap.mmap(-1, BLOCK)  # aligned to a page, as the fastest copy needs
    for path in sys.argv[1:]:
        with open(path, "rb", buffering=0) as file:
            size = os.path.getsize(path)
            for offset in range(share * BLOCK, size, THREADS * BLOCK):
                os.preadv(file.fileno(), [buffer], offset)


if __name__ == "__main__":
    list(ThreadPoolExecutor(THREADS).map(read_share, range(THREADS)))
