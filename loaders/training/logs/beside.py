"""Makes sure that the printed logs beside the one that is judged hide no failure."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from os.path import basename

import numpy as np

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import read_bytes
from tfdebug.loaders.io.text import detect_encoding
from tfdebug.loaders.training.logs.column_names import is_loss
from tfdebug.loaders.training.logs.file_names import modified_seconds, newest_first
from tfdebug.loaders.training.logs.log import Log
from tfdebug.loaders.training.logs.printed.last_words import ends_not_finite
from tfdebug.loaders.training.logs.streams import HEAD_BYTES, open_log

_SAME_JOB_SECONDS = 3600
"""How much older than the newest a file may be, and still be of the same job."""
_OF_A_RANK = re.compile(r"rank|node|worker|gpu|proc", re.IGNORECASE)
_MAX_FILES = 1024


def start_and_end(path: str) -> tuple[str, str]:
    """Returns the first and the last part of a text. Of a gzipped one, both are its first."""
    file = fs.file(path)
    size = min(file.size, HEAD_BYTES)
    head, tail = read_bytes(file, 0, size), read_bytes(file, file.size - size, size)
    if path.lower().endswith(".gz"):
        head = tail = open_log(io.BytesIO(head), []).head
    encoding = detect_encoding(head)
    return head.decode(encoding, "replace"), tail.decode(encoding, "replace")


def non_finite_loss(log: Log) -> str | None:
    """Returns the name of a loss that ends on NaN or Inf, or of the training loss if it holds one anywhere."""
    for each in log.metrics:
        values = each.values if each is log.loss else each.values[-1:]
        if is_loss(each.name) and not np.isfinite(values).all():
            return each.name
    return None


def failures_in_printed_logs(paths: Iterable[str], judged: str) -> Iterator[str]:
    """Yields a reason for each printed log of the last job, other than the judged one, that ends on NaN or Inf."""
    for path in _of_the_last_job(newest_first(paths)[:_MAX_FILES], judged):
        with suppress(TfdebugError):
            if path != judged and ends_not_finite(start_and_end(path)[1]):
                yield f"{path}: ends on a loss of NaN or Inf, and was not judged"


def _of_the_last_job(paths: list[str], judged: str) -> Iterator[str]:
    """Leaves out earlier attempts, which may have failed and been resumed: old files, and lower job numbers."""
    newest = max(map(modified_seconds, [*paths[:1], judged]))
    latest_stems: dict[str, str] = {}
    for path in paths:
        stem = re.sub(r"(\.[a-z]+)+$", "", basename(path))
        is_latest = latest_stems.setdefault(re.sub(r"\d+", "", stem), stem) == stem or _OF_A_RANK.search(stem)
        if is_latest and (path == paths[0] or newest - modified_seconds(path) < _SAME_JOB_SECONDS):
            yield path
