"""Names the command for an input that was given to the wrong one."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise

from msgspec import Struct

from tfdebug.loaders.checkpoints import folders
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats.probe import Probe
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.io.urls import is_url
from tfdebug.loaders.training.logs.tensorboard_events import is_event_file
from tfdebug.loaders.training.memory_snapshot import is_snapshot
from tfdebug.loaders.training.power.load import is_power_log
from tfdebug.loaders.training.recording import is_recording


class Kind(Struct, frozen=True):
    description: str
    command: str
    also_taken_by: tuple[str, ...] = ()
    """What these say of it stands without a suggestion."""


_OF_DUMPS = ("gradients", "attention", "activations", "saliency", "graph")
_OF_WEIGHTS = ("compare", "optimizer", "architecture", "spectrum", "browse", "memory")
_OF_RUNS = ("dynamics", "ranks", "browse", "energy", "profile")

_WEIGHTS = Kind("weights", "inspect", (*_OF_WEIGHTS, *_OF_DUMPS, "ranks"))
_MODEL = Kind("a model", "inspect", (*_OF_WEIGHTS, *_OF_DUMPS, "run"))
_RUN = Kind("a training run", "run", _OF_RUNS)
_RECORDING = Kind("a recording", "run", (*_OF_RUNS, *_OF_DUMPS))
_LOG = Kind("a training log", "dynamics", ("energy", "ranks"))
_TRACE = Kind("a profiler trace", "profile", ("memory",))


def _shows(pattern: bytes) -> Callable[[Probe], object]:
    return lambda probe: re.match(pattern, probe.head, re.DOTALL)


_FILE_KINDS: tuple[tuple[Callable[[Probe], object], Kind], ...] = (
    (lambda probe: is_snapshot("", probe.head), Kind("a memory snapshot", "memory")),
    (lambda probe: folders.split_name(probe.name), _WEIGHTS),
    (lambda probe: probe.name.endswith((".py", ".ipynb")), Kind("a script", "lint")),
    (_shows(rb'\s*\{\s*"command".*"schema_version"'), Kind("a saved report", "report")),
    (_shows(rb'\s*\{.*"(schemaVersion|traceEvents)"'), _TRACE),
    (lambda probe: probe.name.endswith("trace.json.gz"), _TRACE),
    (lambda probe: is_power_log(probe.file.path), Kind("a power log", "energy")),
    (lambda probe: is_event_file(probe.head) or probe.name == "trainer_state.json", _LOG),
    (lambda probe: probe.name.endswith((".csv", ".tsv", ".jsonl")) and b"loss" in probe.head.lower(), _LOG),
)


def redirected(message: str, arguments: Sequence[str]) -> str:
    """Adds a suggestion if the error is about an input of a kind that the command does not take."""
    for before, argument in pairwise(arguments):
        is_about_it = message.startswith((f"{argument}:", f"{argument.rstrip('/')}:"))
        # A flag's value may rightly be of another kind, as with --baseline.
        if not is_about_it or before.startswith("--") or before == "-o":
            continue
        if (kind := _kind_of(argument)) and arguments[0] not in (kind.command, *kind.also_taken_by):
            return f"{message}. It looks like {kind.description}: try `tfdebug {kind.command}`"
    return message


def _kind_of(path: str) -> Kind | None:
    if is_url(path):  # the error may be the network's, and asking again would double the wait
        return None
    with suppress(TfdebugError, UnreadableDataError, OSError):
        if fs.is_folder(path):
            return _kind_of_folder(path)
        probe = Probe(fs.file(path))
        return next((kind for recognises, kind in _FILE_KINDS if recognises(probe)), None)
    return None


def _kind_of_folder(folder: str) -> Kind | None:
    if is_recording(folder):
        return _RECORDING
    stems = {found.stem for found in folders.find_weight_sets(folder)}
    if stems & set(folders.KNOWN_STEMS):
        return _MODEL
    subfolders = (name for name in list_folder(folder) if fs.is_folder(os.path.join(folder, name)))
    numbered = [name for name in (*stems, *subfolders) if re.search(r"(step|checkpoint|epoch|iter)[_=-]?[0-9]", name)]
    return _RUN if numbered else None
