"""Opens named activations, in the order in which they were computed."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct

from tfdebug.analyzers.common.dump_steps import how_to_record
from tfdebug.analyzers.model.anatomy import natural_key
from tfdebug.analyzers.model.roles import is_parameter
from tfdebug.loaders.checkpoints.load import load_checkpoint, reject_optimizer_state
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.training.recording import FirstFault, is_recording, open_recording
from tfdebug.loaders.training.recording_format import ORDER_KEY, TensorSummary
from tfdebug.loaders.types import Weights, label_of

HOW_TO_DUMP = f"use {how_to_record('activations')}, or save the outputs by module name"


class Dump(Struct):
    label: str
    checkpoint: Checkpoint
    order: Literal["execution", "file", "name"]
    step: int | None = None
    summaries: list[TensorSummary] | None = None
    """In place of tensors, for a recorded step without a dump."""
    fault: FirstFault | None = None
    """A NaN in a forward pass that the recorder saw, at a step of which it kept no activations."""


def open_dump(source: Weights, step: int | None, variant: str | None, key: str | None) -> Dump:
    label = label_of(source)
    if not isinstance(source, Mapping) and is_recording(os.fspath(source)):
        return _recorded(label, step)
    checkpoint = load_checkpoint(source, variant, key)
    reject_optimizer_state(checkpoint, label, "activations")
    if checkpoint.is_empty or 2 * sum(is_parameter(t.name) for t in checkpoint.tensors) > len(checkpoint.tensors):
        raise TfdebugError(
            f"{label}: holds {'weights' if checkpoint.tensors else 'no tensors'}, not activations; {HOW_TO_DUMP}"
        )
    return Dump(label, checkpoint, _put_in_order(checkpoint))


def _recorded(folder: str, step: int | None) -> Dump:
    """By default the step of the first fault, else the latest dump, else the latest summaries."""
    rank = open_recording(folder).most_relevant_rank
    paths = {dump.step: dump.path for dump in rank.dumps("activations")}
    summarised = [row.step for row in rank.summaries("activations")]
    if not paths and not summarised:
        raise TfdebugError(f"{folder}: the recording holds no activations; {HOW_TO_DUMP}")
    fault = rank.first_fault if step is None else None
    if step is None:
        step = fault.step if fault and fault.step in (*paths, *summarised) else max(paths or summarised)
    elsewhere = fault if fault and fault.step != step and fault.kind in ("weight", "input", "output") else None
    if step in paths:
        checkpoint = load_checkpoint(paths[step])
        return Dump(folder, checkpoint, _put_in_order(checkpoint), step, fault=elsewhere)
    for row in rank.summaries("activations"):
        if row.step == step:
            return Dump(folder, Checkpoint(), "execution", step, row.tensors, elsewhere)
    nearest = min((*paths, *summarised), key=lambda each: abs(each - step))
    raise TfdebugError(f"{folder}: holds no activations of step {step:,}; the nearest is {nearest:,}")


def _put_in_order(checkpoint: Checkpoint) -> Literal["execution", "file", "name"]:
    with suppress(KeyError, msgspec.DecodeError):
        names = msgspec.json.decode(checkpoint.metadata[ORDER_KEY], type=list[str])
        places = {name: place for place, name in enumerate(names)}
        checkpoint.tensors.sort(key=lambda tensor: places.get(tensor.name, len(places)))
        return "execution"
    if all(each.format in ("torch", "npz") for each in checkpoint.files):  # the other writers sort
        return "file"
    checkpoint.tensors.sort(key=lambda tensor: natural_key(tensor.name))
    return "name"
