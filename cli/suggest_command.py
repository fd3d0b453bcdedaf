"""Names the command for an input that was given to the wrong one."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise

from tfdebug.analyzers.core.command import InputKind, all_commands
from tfdebug.loaders.checkpoints import folders
from tfdebug.loaders.checkpoints.stated_steps import TRAINER_STATE
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats.probe import Probe
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.file_names import parse_name
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.io.urls import is_url
from tfdebug.loaders.training.logs.tensorboard_events import is_event_file
from tfdebug.loaders.training.memory_snapshot import is_snapshot
from tfdebug.loaders.training.power.load import is_power_log
from tfdebug.loaders.training.recording import is_recording


def _shows(pattern: bytes) -> Callable[[Probe], object]:
    return lambda probe: re.match(pattern, probe.head, re.DOTALL)


_FILE_KINDS: tuple[tuple[Callable[[Probe], object], InputKind], ...] = (
    (lambda probe: is_snapshot("", probe.head), InputKind.MEMORY_SNAPSHOT),
    (
        lambda probe: folders.split_name(probe.name.removesuffix(".gz")) or probe.name.endswith(".nemo"),
        InputKind.WEIGHTS,
    ),
    (lambda probe: probe.name.endswith((".py", ".ipynb")), InputKind.SCRIPT),
    (_shows(rb'\s*\{\s*"command".*"schema_version"'), InputKind.REPORT),
    (_shows(rb'\s*\{.*"(schemaVersion|traceEvents)"'), InputKind.TRACE),
    (lambda probe: probe.name.endswith("trace.json.gz"), InputKind.TRACE),
    (lambda probe: is_power_log(probe.file.path), InputKind.POWER_LOG),
    (lambda probe: is_event_file(probe.head) or probe.name == TRAINER_STATE, InputKind.LOG),
    (lambda probe: probe.name.endswith((".csv", ".tsv", ".jsonl")) and b"loss" in probe.head.lower(), InputKind.LOG),
)


def with_suggested_command(message: str, arguments: Sequence[str]) -> str:
    """Adds a suggestion if the error is about an input of a kind that the command does not take."""
    for before, argument in pairwise(arguments):
        is_about_it = message.startswith((f"{argument}:", f"{argument.rstrip('/')}:"))
        # A flag's value may rightly be of another kind, as with --baseline.
        if not is_about_it or before.startswith("--") or before == "-o":
            continue
        if (kind := _kind_of(argument)) and arguments[0] not in (readers := _readers_of(kind)):
            return f"{message}. It looks like {kind.value}: try `tfdebug {readers[0]}`"
    return message


def _readers_of(kind: InputKind) -> list[str]:
    """Lists the commands that read this kind of input, the one to suggest first."""
    if kind is InputKind.REPORT:
        return ["report"]
    suggested = [command.name for command in all_commands() if kind in command.suggested_for]
    return suggested + [command.name for command in all_commands() if kind in command.also_reads]


def _kind_of(path: str) -> InputKind | None:
    if is_url(path):  # the error may be the network's, and asking again would double the wait
        return None
    with suppress(TfdebugError, UnreadableDataError, OSError):
        if fs.is_folder(path):
            return _kind_of_folder(path)
        probe = Probe(fs.file(path))
        return next((kind for recognises, kind in _FILE_KINDS if recognises(probe)), None)
    return None


def _kind_of_folder(folder: str) -> InputKind | None:
    if is_recording(folder):
        return InputKind.RECORDING
    stems = {found.stem for found in folders.find_weight_sets(folder)}
    if stems & set(folders.KNOWN_STEMS):
        return InputKind.MODEL
    subfolders = (name for name in list_folder(folder) if fs.is_folder(os.path.join(folder, name)))
    numbered = [name for name in (*stems, *subfolders) if _names_a_checkpoint(name)]
    return InputKind.RUN if numbered else None


def _names_a_checkpoint(stem: str) -> bool:
    name = parse_name(stem)
    return name.is_labelled or name.checkpoint_number is not None
