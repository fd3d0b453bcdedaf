"""Opens named activations, in the order in which they were computed."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct

from tfdebug.analyzers.common.dump_steps import how_to_record
from tfdebug.analyzers.model.roles import is_parameter
from tfdebug.loaders.checkpoints.load import load_checkpoint, reject_optimizer_state
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io.natural_order import natural_key
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.training.recording import FirstFault, is_recording, open_recording
from tfdebug.loaders.training.recording_format import ORDER_KEY, TensorSummary
from tfdebug.loaders.types import Weights, label_of

HOW_TO_DUMP = f"use {how_to_record('activations')}, or save the outputs by module name"


class Dump(Struct):
    """The activations of one forward pass."""

    label: str
    checkpoint: Checkpoint
    order: Literal["execution", "file", "name"]
    """How the checkpoint's tensors are ordered."""
    step: int | None = None
    summaries: list[TensorSummary] | None = None
    """The recorder's statistics, which take the place of tensors at a recorded step without a dump."""
    fault: FirstFault | None = None
    """A NaN in a forward pass that the recorder saw, at a step of which it kept no activations."""


def open_dump(source: Weights, step: int | None, variant: str | None, key: str | None) -> Dump:
    """Opens a file of activations or one step of a recording, and raises if it holds something else."""
    label = label_of(source)
    if not isinstance(source, Mapping) and is_recording(os.fspath(source)):
        return _open_recorded_step(label, step)
    checkpoint = load_checkpoint(source, variant, key)
    reject_optimizer_state(checkpoint, label, "activations")
    is_mostly_weights = 2 * sum(is_parameter(tensor.name) for tensor in checkpoint.tensors) > len(checkpoint.tensors)
    if checkpoint.is_empty or is_mostly_weights:
        content = "weights" if checkpoint.tensors else "no tensors"
        raise TfdebugError(f"{label}: holds {content}, not activations; {HOW_TO_DUMP}")
    return Dump(label, checkpoint, order=_sort_tensors(checkpoint))


def _open_recorded_step(folder: str, step: int | None) -> Dump:
    """Opens one step of a recording.

    By default it is the step of the first fault, else of the latest dump, else of the latest summaries.
    """
    rank = open_recording(folder).most_relevant_rank
    paths = {dump.step: dump.path for dump in rank.dumps("activations")}
    summarised = [row.step for row in rank.summaries("activations")]
    if not paths and not summarised:
        raise TfdebugError(f"{folder}: the recording holds no activations; {HOW_TO_DUMP}")
    fault = rank.first_fault if step is None else None
    if step is None:
        step = fault.step if fault and fault.step in (*paths, *summarised) else max(paths or summarised)
    is_fault_elsewhere = fault and fault.step != step and fault.kind in ("weight", "input", "output")
    other_fault = fault if is_fault_elsewhere else None
    if step in paths:
        checkpoint = load_checkpoint(paths[step])
        return Dump(folder, checkpoint, order=_sort_tensors(checkpoint), step=step, fault=other_fault)
    for row in rank.summaries("activations"):
        if row.step == step:
            return Dump(folder, Checkpoint(), order="execution", step=step, summaries=row.tensors, fault=other_fault)
    nearest = min((*paths, *summarised), key=lambda each: abs(each - step))
    raise TfdebugError(f"{folder}: holds no activations of step {step:,}; the nearest is {nearest:,}")


def _sort_tensors(checkpoint: Checkpoint) -> Literal["execution", "file", "name"]:
    """Sorts the checkpoint's tensors into the order of execution as far as that is known, and names the order."""
    with suppress(KeyError, msgspec.DecodeError):
        names = msgspec.json.decode(checkpoint.metadata[ORDER_KEY], type=list[str])
        positions = {name: position for position, name in enumerate(names)}
        checkpoint.tensors.sort(key=lambda tensor: positions.get(tensor.name, len(positions)))
        return "execution"
    if all(each.format in ("torch", "npz") for each in checkpoint.files):  # the other writers sort
        return "file"
    checkpoint.tensors.sort(key=lambda tensor: natural_key(tensor.name))
    return "name"
