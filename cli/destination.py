"""Where a report goes: standard output, or a file that appears whole or not at all."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io.atomic import atomic_text_file
from tfdebug.loaders.io.posix import open_descriptor


@contextmanager
def open_destination(path: str | None) -> Iterator[TextIO]:
    """Opens a file for writing, or standard output if `path` is None or `-`.

    A reader that has gone away is no error: `tfdebug ... | head` keeps its verdict.
    """
    try:
        if path is None or path == "-":
            with _standard_output() as stream:
                yield stream
        elif (descriptor := open_descriptor(path)) is not None:  # opening its name anew would empty the file behind it
            with open(descriptor, "w", encoding="utf-8", closefd=False) as stream:
                yield stream
        elif os.path.exists(path) and not os.path.isfile(path):  # a device or a pipe cannot be replaced
            with open(path, "w", encoding="utf-8") as stream:
                yield stream
        else:
            with atomic_text_file(os.path.realpath(path)) as stream:
                yield stream
    except BrokenPipeError:
        pass
    except OSError as error:
        raise TfdebugError.from_os_error(f"cannot write {path or 'the report'}", error) from error


@contextmanager
def _standard_output() -> Iterator[TextIO]:
    if sys.stdout is None:
        raise BrokenPipeError
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    yield sys.stdout
    sys.stdout.flush()
