"""Where a report goes: standard output, or a file that appears whole or not at all."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from tfdebug.loaders.checkpoints.configs import SIDECAR_NAMES
from tfdebug.loaders.checkpoints.folders import split_name
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io.atomic import atomic_text_file


@contextmanager
def open_destination(path: str | None) -> Iterator[TextIO]:
    """Opens a file for writing, or standard output if `path` is None or `-`.

    A reader that has gone away is no error: `tfdebug ... | head` keeps its verdict.
    """
    try:
        if path is None or path == "-":
            with _standard_output() as stream:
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


def reject_overwriting_inputs(path: str | None, inputs: Iterable[str]) -> None:
    """Raises `TfdebugError` if writing to `path` would replace an input or a checkpoint.

    The configs and tokenizers beside an input are read-only too.
    """
    if path is None or not os.path.isfile(path):
        return
    name = os.path.basename(path)
    if split_name(name):
        raise TfdebugError(f"{path}: is named like a checkpoint, so the report will not replace it")
    for each in inputs:
        candidates = [each]
        if name in SIDECAR_NAMES:
            candidates.append(os.path.join(os.path.dirname(each), name))
        for candidate in candidates:
            with suppress(OSError):
                if os.path.samefile(candidate, path):
                    raise TfdebugError(f"{path}: is one of the inputs, so the report will not replace it")
