"""What a caller may give as an input. This imports nothing slow, since `--help` needs it."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

PathLike = str | os.PathLike[str]


IN_MEMORY = "<memory>"


Weights = str | os.PathLike[str] | Mapping[str, Any]
"""A path, or names mapped to NumPy arrays or torch tensors."""

LogSource = PathLike | Iterable[Mapping[str, object]]

ROWS = "<rows>"


def label_of(source: Weights) -> str:
    return IN_MEMORY if isinstance(source, Mapping) else os.fspath(source)


def label_of_log(source: LogSource) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else ROWS
