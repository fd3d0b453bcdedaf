"""Compiled kernels on disk. A missing, damaged or read-only cache costs a compilation and nothing else."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

_DIGEST_BYTES = sha256().digest_size


def read(key: object) -> bytes | None:
    for folder in _folders():
        with suppress(OSError):
            if _is_private(folder):
                entry = (folder / _file_name(key)).read_bytes()
                digest, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
                if sha256(code).digest() == digest:
                    return code
    return None


def write(key: object, code: bytes) -> None:
    """Renames a finished file into place, so that two first runs at once cannot mix their bytes."""
    for folder in _folders():
        draft = folder / f"{os.urandom(8).hex()}.tmp"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if _is_private(folder):
                draft.write_bytes(sha256(code).digest() + code)
                draft.replace(folder / _file_name(key))
                return
        except OSError:
            with suppress(OSError):
                draft.unlink()


def _folders() -> Iterator[Path]:
    """The user's cache folder, then a temporary one for a home that cannot be written."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("TFDEBUG_CACHE_DIR") or Path(user_cache, "tfdebug"), "kernels")
    if folder.is_absolute() or "TFDEBUG_CACHE_DIR" in os.environ:  # "~" stays as it is for a user without a home
        yield folder
    yield Path(os.environ.get("TMPDIR") or "/tmp", f"tfdebug-kernels-{os.getuid()}")


def _is_private(folder: Path) -> bool:
    """The files are machine code, so nobody else may be able to put one there."""
    status = folder.lstat()
    owned = status.st_uid in (os.getuid(), 0)
    return stat.S_ISDIR(status.st_mode) and owned and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _file_name(key: object) -> str:
    return sha256(_sources_digest() + repr(key).encode()).hexdigest()[:32] + ".o"


@cache
def _sources_digest() -> bytes:
    return sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))).digest()
