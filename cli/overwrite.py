"""Keeps a report from replacing a file that belongs to a checkpoint, a run or a log."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tfdebug.loaders.checkpoints import file_kinds
from tfdebug.loaders.checkpoints.configs import PIPELINE_INDEX
from tfdebug.loaders.checkpoints.folders import split_name
from tfdebug.loaders.checkpoints.stated_steps import TRAINER_STATE
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io.file_names import parse_name
from tfdebug.loaders.io.posix import open_descriptor

_REPORT_START = re.compile(
    rb"""(\x1b\[[0-9;]*m)*(\#\#\ )?(PASS|WARN|FAIL|INCOMPLETE)(:|\ \ )  # the terminal's, and Markdown
    | \{.{0,200}"tfdebug_version"
    | <\?xml.{0,100}<testsuites\ name="tfdebug"
    | \s*<!DOCTYPE\ html>.{0,600}<title>tfdebug:
    | tfdebug:\ | ::(error|warning|notice)\ file=  # GitHub's annotations
    | digraph\ (computation|gradients)\ \{ | <svg\ [^>]*font-family="monospace"\ font-size="12">  # a diagram
    """,
    re.DOTALL | re.VERBOSE,
)
_HEAD_BYTES = 1024
_TRAINING_RECORD = re.compile(r"(all|train|eval|test|predict)_results\.json|\.metadata|.*(\.distcp|tfevents.*)")


def reject_overwriting_inputs(path: str | None, inputs: Iterable[str]) -> None:
    """Raises `TfdebugError` if writing to `path` would replace an input, or a file that belongs with one.

    Within a folder that is an input, every file belongs to it except an earlier report. Beside an input, logs do.
    """
    if path is None or not os.path.isfile(path):
        return
    from tfdebug.loaders.training.logs.file_names import has_log_suffix

    names = (path, os.path.realpath(path))
    inputs = list(inputs)
    if any(_is_same_file(each, path) for each in inputs):
        problem = "is one of the inputs"
    elif open_descriptor(path) is not None:  # it is added to, and not replaced
        return
    elif any(split_name(os.path.basename(each)) for each in names):
        problem = "is named like a checkpoint"
    elif _is_a_report(path):
        return
    elif any(_is_named_for_training(os.path.basename(each)) for each in names):
        problem = "is named like a file of a checkpoint or a run"
    elif any(has_log_suffix(name) and _lies_beside(name, each) for name in names for each in inputs):
        problem = "is named like a log of the same run"
    elif not os.path.getsize(path):  # what -q leaves of a pass
        return
    elif folder := next((each for each in inputs if _lies_within(path, each)), None):
        problem = f"belongs to {folder}"
    else:
        return
    raise TfdebugError(f"{path}: {problem}, so the report will not replace it")


def _is_same_file(one: str, other: str) -> bool:
    with suppress(OSError):
        return os.path.samefile(one, other)
    return False


def _is_a_report(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return bool(_REPORT_START.match(file.read(_HEAD_BYTES)))
    return False


def _is_named_for_training(name: str) -> bool:
    marks = (file_kinds.names_settings, file_kinds.names_a_pointer, file_kinds.has_tensor_suffix)
    is_known = name in (TRAINER_STATE, PIPELINE_INDEX, "metrics.csv") or _TRAINING_RECORD.fullmatch(name)
    return bool(is_known) or any(mark(name) for mark in marks)


def _lies_beside(path: str, other: str) -> bool:
    """Whether a file that holds something lies in the folder of another, or in the one above a checkpoint's."""
    parents = Path(os.path.abspath(other)).parents
    places = parents[: 2 if parents and parse_name(parents[0].name).is_standard else 1]
    return Path(os.path.abspath(path)).parent in places and os.path.getsize(path) > 0


def _lies_within(path: str, folder: str) -> bool:
    """Whether a path, or what it links to, lies below a folder."""
    spellings = (os.path.abspath, os.path.realpath)
    return os.path.isdir(folder) and any(Path(spell(path)).is_relative_to(spell(folder)) for spell in spellings)
