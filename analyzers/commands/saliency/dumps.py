"""Loads the weights and the dumps that go with them, and pairs each weight with its gradient."""

from collections.abc import Sequence

from msgspec import Struct

from tfdebug.analyzers.common.dump_steps import StepDump, how_to_record, load_step, recorded_steps, recording_at
from tfdebug.analyzers.model.matching import canonical_saved_name, match_names
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.training.recording_format import DumpKind
from tfdebug.loaders.types import Weights, label_of

NAME_THE_MODEL = "give the model as PATH, and the recording with --gradients"


class WeightsAndDumps(Struct):
    """A model's weights, with the dumps of gradients and input gradients that were given for it."""

    weights: Checkpoint
    gradients: StepDump | None
    input_gradients: StepDump | None
    why_no_gradients: str = "no gradients were given; pass them with --gradients"


def load_recording(source: Weights, input_gradients: Weights | None, step: int | None) -> WeightsAndDumps:
    """Loads a recording's latest step that has both weights and gradients or, failing that, input gradients alone."""
    paired_steps = recorded_steps(source, "weights", step) & recorded_steps(source, "gradients", step)
    chosen_step = max(paired_steps, default=step)
    if input_gradients is None:
        input_dump = _load_if_recorded(source, "input-gradients", chosen_step)
    else:
        input_dump = load_step(input_gradients, "input-gradients", step)
    if paired_steps:
        weights = load_step(source, "weights", chosen_step).checkpoints[0]
        return WeightsAndDumps(weights, load_step(source, "gradients", chosen_step), input_dump)
    which_step = "one step" if step is None else f"step {step}"
    lacking = f"weights and gradients of {which_step}; {NAME_THE_MODEL}"
    if input_dump is None:
        raise TfdebugError(f"{label_of(source)}: the recording holds neither input gradients, nor {lacking}")
    return WeightsAndDumps(Checkpoint(), None, input_dump, f"the recording holds no {lacking}")


def load_dumps_for(
    weights: Checkpoint, gradients: Weights | None, input_gradients: Weights | None, step: int | None
) -> WeightsAndDumps:
    """Loads the dumps that were named beside the weights.

    A recording that is given for the gradients supplies whichever of the two kinds it has.
    """
    if step is not None and gradients is None and input_gradients is None:
        raise TfdebugError("--step chooses among dumps; give them with --gradients or --input-gradients")
    input_dump = None if input_gradients is None else load_step(input_gradients, "input-gradients", step)
    if gradients is None:
        return WeightsAndDumps(weights, None, input_dump)
    input_dump = input_dump or _load_if_recorded(gradients, "input-gradients", step)
    if input_dump and recording_at(gradients) and not recorded_steps(gradients, "gradients", step):
        lacking = "gradients" if step is None else f"gradients of step {step}"
        return WeightsAndDumps(
            weights, None, input_dump, f"the recording holds no {lacking}; use {how_to_record('gradients')}"
        )
    return WeightsAndDumps(weights, load_step(gradients, "gradients", step), input_dump)


def _load_if_recorded(source: Weights, kind: DumpKind, step: int | None) -> StepDump | None:
    return load_step(source, kind, step) if recorded_steps(source, kind, step) else None


def gradients_of(weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> dict[int, Tensor]:
    """Returns each weight's gradient, by the weight's index.

    A pair that only llama.cpp's names make is left out, since its converter reorders rows.
    """
    matching = match_names(weights, gradients)
    matching.join(canonical_saved_name, canonical_saved_name, "prefix")
    return {
        index: gradients[other]
        for index, (other, how) in matching.pairs.items()
        if how != "rename" and gradients[other].shape == weights[index].shape
    }
