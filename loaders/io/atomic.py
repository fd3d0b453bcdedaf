"""A file that appears whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO


@contextmanager
def atomic_text_file(path: str) -> Iterator[TextIO]:
    draft = os.path.join(os.path.dirname(path), f".tfdebug-{os.urandom(6).hex()}.tmp")
    try:
        with open(draft, "x", encoding="utf-8") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        with suppress(FileNotFoundError):
            os.chmod(draft, os.stat(path).st_mode)
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            os.unlink(draft)
