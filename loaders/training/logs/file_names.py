"""Tells from a file's name whether it may be a log, for a search through a folder."""

import re
from collections.abc import Iterable
from os.path import basename

from tfdebug.loaders.io import fs
from tfdebug.loaders.io.natural_order import natural_key
from tfdebug.loaders.training.logs.column_names import is_held_out

LOG_WORD = re.compile(r"log|metric|histor|train|result|loss|progress|slurm|nohup|std(out|err)|output", re.IGNORECASE)

_TABLE = re.compile(r".*\.(csv|tsv|jsonl|ndjson)(\.gz)?", re.IGNORECASE)
_PRINTED = re.compile(r".*\.(log|out|err|[oe]\d+)(\.\d+)?(\.gz)?|(log|std(out|err))(\.gz)?", re.IGNORECASE)
"""With the `.o1234` of PBS and Grid Engine, and the `.1` of a rotated log."""
_TEXT = re.compile(r".*\.(txt|json)(\.gz)?", re.IGNORECASE)


def is_event_name(path: str) -> bool:
    return "tfevents" in basename(path) and ".profile-empty" not in path


def is_table_name(path: str) -> bool:
    return bool(_TABLE.fullmatch(basename(path)))


def has_log_suffix(path: str) -> bool:
    """Whether it is named as a table, or as what a job printed."""
    return is_table_name(path) or bool(_PRINTED.fullmatch(basename(path)))


def is_printed_name(path: str) -> bool:
    """Whether it is named as what a job printed, or is a text with a word such as `log` in its name."""
    name = basename(path)
    return bool(_PRINTED.fullmatch(name) or (_TEXT.fullmatch(name) and LOG_WORD.search(name)))


def modified_seconds(path: str) -> int:
    return getattr(fs.file(path), "modified_ns", 0) // 10**9 if fs.is_file(path) else 0


def newest_first(paths: Iterable[str]) -> list[str]:
    """Sorts files by their last change. A copy may have given all one time, so within a second their names decide."""
    return sorted(paths, key=lambda path: (modified_seconds(path), natural_key(path)), reverse=True)


def likeliest_printed(paths: Iterable[str]) -> list[str]:
    """Returns those named as printed logs: the newest first, but those named for an evaluation last."""
    return sorted(newest_first(filter(is_printed_name, paths)), key=lambda path: is_held_out(basename(path)))
