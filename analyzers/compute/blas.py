"""Holds NumPy's BLAS to one thread while tasks run, here or on a worker."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy  # noqa: F401 - only a BLAS that is loaded can be limited
from threadpoolctl import ThreadpoolController

_limit = ExitStack()
_holders = 0
_lock = threading.Lock()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limits BLAS to one thread within the block.

    The limit is the whole process's, so it lasts until the last of the blocks that overlap has ended.
    """
    global _holders
    with _lock:
        if not _holders:
            _limit.enter_context(_libraries().limit(limits=1, user_api="blas"))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limit.close()


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()
