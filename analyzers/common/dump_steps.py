"""One step's tensors of one kind, from a named dump or from a recording."""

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
    label: str
    step: int | None
    tensors: list[Tensor]
    checkpoints: list[Checkpoint]


def recording_at(source: Weights) -> RankRecording | None:
    if isinstance(source, Mapping) or not is_recording(os.fspath(source)):
        return None
    return open_recording(os.fspath(source)).most_relevant_rank


def recorded_steps(source: Weights, kind: DumpKind, only: int | None) -> set[int]:
    """Empty if the source is no recording."""
    recording = recording_at(source)
    return {dump.step for dump in recording.dumps(kind) if only in (None, dump.step)} if recording else set()


def how_to_record(kind: DumpKind) -> str:
    return f'tfdebug.record(..., dumps={{"{kind}": tfdebug.Trigger(every=100)}})'


def load_step(source: Weights, kind: DumpKind, step: int | None) -> StepDump:
    """The latest step, unless one is asked for."""
    label = label_of(source)
    if recording := recording_at(source):
        paths = {dump.step: dump.path for dump in recording.dumps(kind)}
        if not paths:
            gaps = "".join(f"; the recorder noted: {gap}" for gap in recording.gaps)
            raise TfdebugError(f"{label}: the recording holds no {kind} dump; use {how_to_record(kind)}{gaps}")
        step = max(paths) if step is None else step
        if step not in paths:
            raise TfdebugError(f"{label}: no {kind} dump of step {step}; there are steps {ranges(sorted(paths))}")
        (*_, dump), checkpoints = load_dumps([paths[step]], None, None)
        return StepDump(dump.label, step, dump.tensors, checkpoints)
    dumps, checkpoints = load_dumps([source], None, None)
    if not (wanted := [dump for dump in dumps if step is None or dump.step == step]):
        steps = ranges([dump.step for dump in dumps if dump.step is not None])
        raise TfdebugError(f"{label}: no dump of step {step}; {f'there are steps {steps}' if steps else 'drop --step'}")
    return StepDump(wanted[-1].label, wanted[-1].step, wanted[-1].tensors, checkpoints)
