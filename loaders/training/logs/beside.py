"""Makes sure that the printed logs beside the one that is judged hide no failure."""

import io
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import read_bytes
from tfdebug.loaders.io.text import detect_encoding
from tfdebug.loaders.training.logs.column_names import is_loss
from tfdebug.loaders.training.logs.last_job import of_the_last_job
from tfdebug.loaders.training.logs.log import Log
from tfdebug.loaders.training.logs.printed.last_words import ends_not_finite
from tfdebug.loaders.training.logs.streams import HEAD_BYTES, open_log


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
    for path in of_the_last_job(paths, judged):
        with suppress(TfdebugError):
            if path != judged and ends_not_finite(start_and_end(path)[1]):
                yield f"{path}: ends on a loss of NaN or Inf, and was not judged"
