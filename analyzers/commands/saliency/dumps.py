"""Loads the weights and the dumps that go with them, and pairs each weight with its gradient."""

import re
from collections.abc import Sequence

from msgspec import Struct

from tfdebug.analyzers.common.dump_steps import StepDump, how_to_record, load_step, recorded_steps, recording_at
from tfdebug.analyzers.model.matching import canonical_name, match_names
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.training.recording_format import DumpKind
from tfdebug.loaders.types import Weights, label_of

NAME_THE_MODEL = "name the model, and give the recording to --gradients"

_ADAPTER_NAME = re.compile(r"(?:(\.lora_(?:embedding_)?[AB])|\.modules_to_save)\.(?!weight$|bias$)[^.]+")
"""PEFT has an adapter's name, such as `default`, in those of its live parameters, and saves them without it."""


class WeightsAndDumps(Struct):
    weights: Checkpoint
    gradients: StepDump | None
    inputs: StepDump | None
    why_no_gradients: str = "no gradients were given; --gradients takes them"


def from_recording(source: Weights, inputs: Weights | None, step: int | None) -> WeightsAndDumps:
    """The latest step that has both weights and gradients or, failing that, input gradients alone."""
    paired = recorded_steps(source, "weights", step) & recorded_steps(source, "gradients", step)
    chosen = max(paired, default=step)
    if inputs is None:
        of_inputs = _if_recorded(source, "input-gradients", chosen)
    else:
        of_inputs = load_step(inputs, "input-gradients", step)
    if paired:
        weights = load_step(source, "weights", chosen).checkpoints[0]
        return WeightsAndDumps(weights, load_step(source, "gradients", chosen), of_inputs)
    lacking = f"weights and gradients of {'one step' if step is None else f'step {step}'}; {NAME_THE_MODEL}"
    if of_inputs is None:
        raise TfdebugError(f"{label_of(source)}: the recording holds neither input gradients, nor {lacking}")
    return WeightsAndDumps(Checkpoint(), None, of_inputs, f"the recording holds no {lacking}")


def with_dumps(
    weights: Checkpoint, gradients: Weights | None, inputs: Weights | None, step: int | None
) -> WeightsAndDumps:
    """A recording that is given for the gradients serves for whichever of the two kinds it has."""
    if step is not None and gradients is None and inputs is None:
        raise TfdebugError("--step chooses among dumps; give them with --gradients or --input-gradients")
    of_inputs = None if inputs is None else load_step(inputs, "input-gradients", step)
    if gradients is None:
        return WeightsAndDumps(weights, None, of_inputs)
    of_inputs = of_inputs or _if_recorded(gradients, "input-gradients", step)
    if of_inputs and recording_at(gradients) and not recorded_steps(gradients, "gradients", step):
        lacking = "gradients" if step is None else f"gradients of step {step}"
        return WeightsAndDumps(
            weights, None, of_inputs, f"the recording holds no {lacking}; use {how_to_record('gradients')}"
        )
    return WeightsAndDumps(weights, load_step(gradients, "gradients", step), of_inputs)


def _if_recorded(source: Weights, kind: DumpKind, step: int | None) -> StepDump | None:
    return load_step(source, kind, step) if recorded_steps(source, kind, step) else None


def gradients_of(weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> dict[int, Tensor]:
    """By the weight's index. A pair that only llama.cpp's names make is left out, since its converter reorders rows."""
    matching = match_names(weights, gradients)
    matching.join(_as_saved, _as_saved, "prefix")
    return {
        index: gradients[other]
        for index, (other, how) in matching.pairs.items()
        if how != "rename" and gradients[other].shape == weights[index].shape
    }


def _as_saved(name: str) -> str:
    return canonical_name(_ADAPTER_NAME.sub(r"\1", name))
