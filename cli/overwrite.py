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
from tfdebug.loaders.io.posix import open_descriptor

_REPORT_NAME = re.compile(r"(report|tfdebug.*)\.\w+", re.IGNORECASE)
_REPORT_START = re.compile(
    rb"""(\x1b\[[0-9;]*m)*(\#\#\ )?(PASS|WARN|FAIL|INCOMPLETE)(:|\ \ )  # the terminal's, and Markdown
    | \{.{0,200}"tfdebug_version"
    | <\?xml.{0,100}<testsuites\ name="tfdebug"
    | \s*<!DOCTYPE\ html>.{0,600}<title>tfdebug:
    | tfdebug:\ | ::(error|warning|notice)\ file=  # GitHub's annotations
    | digraph | <svg  # a diagram
    | \Z  # what -q leaves of a pass
    """,
    re.DOTALL | re.VERBOSE,
)
_HEAD_BYTES = 1024


def reject_overwriting_inputs(path: str | None, inputs: Iterable[str]) -> None:
    """Raises `TfdebugError` if writing to `path` would replace an input, or a file that belongs with one.

    Within a folder that is an input, every file belongs to it except an earlier report.
    """
    if path is None or not os.path.isfile(path):
        return
    inputs = list(inputs)
    if any(_is_same_file(each, path) for each in inputs):
        problem = "is one of the inputs"
    elif open_descriptor(path) is not None:  # it is added to, and not replaced
        return
    elif any(split_name(os.path.basename(each)) for each in (path, os.path.realpath(path))):
        problem = "is named like a checkpoint"
    elif _is_a_report(path):
        return
    elif any(_is_named_for_training(os.path.basename(each)) for each in (path, os.path.realpath(path))):
        problem = "is named like a file of a checkpoint or a run"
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
        return bool(_REPORT_NAME.fullmatch(os.path.basename(path)) or _REPORT_START.match(file.read(_HEAD_BYTES)))
    return False


def _is_named_for_training(name: str) -> bool:
    marks = (file_kinds.names_settings, file_kinds.names_a_pointer, file_kinds.has_tensor_suffix)
    is_known = name in (TRAINER_STATE, PIPELINE_INDEX, "metrics.csv", ".metadata") or name.endswith(".distcp")
    return is_known or "tfevents" in name or any(mark(name) for mark in marks)


def _lies_within(path: str, folder: str) -> bool:
    """Whether a path, or what it links to, lies below a folder."""
    spellings = (os.path.abspath, os.path.realpath)
    return os.path.isdir(folder) and any(Path(spell(path)).is_relative_to(spell(folder)) for spell in spellings)
