"""Loads one step's tensors of one kind, from a dump or from a recording."""

import os
from collections.abc import Mapping

from msgspec import Struct

from tfdebug.analyzers.core.wording import ranges
from tfdebug.loaders.checkpoints.dumps import load_dumps
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.training.recording import RankRecording, is_recording, open_recording
from tfdebug.loaders.training.recording_format import DumpKind
from tfdebug.loaders.types import Weights, label_of


class StepDump(Struct):
    """The tensors dumped at one step, with the checkpoints that they were loaded from."""

    label: str
    step: int | None
    tensors: list[Tensor]
    checkpoints: list[Checkpoint]


def recording_at(source: Weights) -> RankRecording | None:
    """Opens the most relevant rank of the recording at `source`. Returns None if it is not a recording."""
    if isinstance(source, Mapping) or not is_recording(os.fspath(source)):
        return None
    return open_recording(os.fspath(source)).most_relevant_rank


def recorded_steps(source: Weights, kind: DumpKind, only: int | None) -> set[int]:
    """Returns the steps at which a recording holds a dump of this kind.

    With `only`, no other step is returned. The set is empty if the source is not a recording.
    """
    recording = recording_at(source)
    if not recording:
        return set()
    return {dump.step for dump in recording.dumps(kind) if only is None or dump.step == only}


def how_to_record(kind: DumpKind) -> str:
    """Returns the call that records dumps of this kind, to quote in a message."""
    return f'tfdebug.record(..., dumps={{"{kind}": tfdebug.Trigger(every=100)}})'


def load_step(source: Weights, kind: DumpKind, step: int | None) -> StepDump:
    """Loads the dump of `step`, or of the latest step if that is None."""
    label = label_of(source)
    if recording := recording_at(source):
        paths = {dump.step: dump.path for dump in recording.dumps(kind)}
        if not paths:
            gaps = "".join(f"; the recorder noted: {gap}" for gap in recording.gaps)
            raise TfdebugError(f"{label}: the recording holds no {kind} dump; use {how_to_record(kind)}{gaps}")
        step = max(paths) if step is None else step
        if step not in paths:
            raise TfdebugError(f"{label}: no {kind} dump of step {step}; there are steps {ranges(sorted(paths))}")
        dumps, checkpoints = load_dumps([paths[step]], None, None)
        return StepDump(dumps[-1].label, step, dumps[-1].tensors, checkpoints)
    dumps, checkpoints = load_dumps([source], None, None)
    wanted = [dump for dump in dumps if step is None or dump.step == step]
    if not wanted:
        steps = ranges([dump.step for dump in dumps if dump.step is not None])
        hint = f"there are steps {steps}" if steps else "drop --step"
        raise TfdebugError(f"{label}: no dump of step {step}; {hint}")
    return StepDump(wanted[-1].label, wanted[-1].step, wanted[-1].tensors, checkpoints)
