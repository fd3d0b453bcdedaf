"""Writes a file so that it appears whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a hidden path to write text or bytes to. That file replaces `path` if the block ends without an error."""
    draft = Path(os.path.dirname(path), f".tfdebug-{os.urandom(8).hex()}.tmp")
    try:
        yield draft
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def atomic_text_file(path: str) -> Iterator[TextIO]:
    """Opens `atomic_path` as UTF-8 text. The file is flushed to the disk, and keeps the mode of one it replaces."""
    with atomic_path(path) as draft:
        with open(draft, "x", encoding="utf-8") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        with suppress(FileNotFoundError):
            os.chmod(draft, os.stat(path).st_mode)
