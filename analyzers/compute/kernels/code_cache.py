"""Compiled kernels on disk, under a key that changes with any kernel's source."""

from functools import cache
from hashlib import sha256
from pathlib import Path

from tfdebug.loaders.io.disk_cache import DiskCache

_CACHE = DiskCache("kernels")


def read(key: object) -> bytes | None:
    return _CACHE.read(_sources_digest() + repr(key).encode())


def write(key: object, code: bytes) -> None:
    _CACHE.write(_sources_digest() + repr(key).encode(), code)


@cache
def _sources_digest() -> bytes:
    return sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))).digest()
