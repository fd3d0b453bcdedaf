"""Loads the optimizers of a save, with its models and its counts of steps."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct

from tfdebug.loaders.checkpoints.file_kinds import names_optimizer_state
from tfdebug.loaders.checkpoints.load import archive_as_folder, load_checkpoint
from tfdebug.loaders.checkpoints.optimizers import files
from tfdebug.loaders.checkpoints.optimizers.files import tag_of
from tfdebug.loaders.checkpoints.optimizers.megatron import add_megatron_state
from tfdebug.loaders.checkpoints.optimizers.models import are_alike, has_first_model, models_beside, models_within
from tfdebug.loaders.checkpoints.optimizers.state import OptimizerState, StoredModel, StoredOptimizer, Tag
from tfdebug.loaders.checkpoints.optimizers.state_dicts import add_state_dict, dicts_with_groups
from tfdebug.loaders.checkpoints.stated_steps import TRAINER_STATE
from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.formats.json_files import read_json_object
from tfdebug.loaders.formats.keras.optimizers import keras_state
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.extents import expecting_all_of
from tfdebug.loaders.tensors.in_memory import describe_live
from tfdebug.loaders.tensors.learned import floating, optimizer_tensors
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.types import Weights, label_of

_SCHEDULER = re.compile(r"scheduler(\.pt|(_[0-9]{1,2})?\.bin)")


class NoStateError(TfdebugError):
    """The files are sound, and hold no optimizer state."""


class _Holder(Struct):
    """A file or folder that holds optimizer state."""

    checkpoint: Checkpoint
    tag: Tag = frozenset()
    is_apart: bool = False
    """Whether it holds nothing else."""
    scheduler_step: int | None = None


def load_optimizer(source: Weights, weights: Weights | None, variant: str | None = None) -> OptimizerState:
    """Finds every optimizer in a source, and the models that go with them. `weights` stand for the first model.

    `source` is a state file, a checkpoint that holds the state, a folder with either, or a live `state_dict()`.
    """
    state = OptimizerState()
    if weights is not None:
        state.models.append(StoredModel(frozenset(), load_checkpoint(weights, variant)))
    if isinstance(source, Mapping):
        holders = [_Holder(Checkpoint(tree=describe_live(source)))]
    else:
        with archive_as_folder(source):
            holders = _open(os.fspath(source), variant, state)
    known = set(map(id, state.checkpoints))
    state.checkpoints += [each.checkpoint for each in state.models if id(each.checkpoint) not in known]
    for holder in holders:
        _add_optimizers(holder, state)
    if not any(each.slots for each in state.parameters) and not any(each.is_damaged for each in state.checkpoints):
        if isinstance(source, Mapping) and state.optimizers:
            raise NoStateError(
                "the optimizer has no state yet; check it after optimizer.step(). SGD without momentum keeps no state"
            )
        raise NoStateError(f"{label_of(source)}: {_why_no_state(state)}")
    if isinstance(tree := holders[0].checkpoint.tree, dict) and len(state.optimizers) == 1:
        _add_own_counter(tree, state)
    state.loose_tensors = _loose_tensors(holders, state)
    if state.models:
        first = state.models[0].checkpoint
        opened = {stored.file.path for each in state.checkpoints for stored in each.files}
        first.passed_over = [path for path in first.passed_over if path not in opened]
        state.models += models_within(first)
    return state


def _open(path: str, variant: str | None, state: OptimizerState) -> list[_Holder]:
    """Loads the files or folders that hold the state. The models and counters beside them go into `state`."""
    is_save = fs.is_folder(path) and not files.names_the_first_optimizer(_name_of(path))
    paths = (files.optimizer_paths(path) if is_save else None) or [path]
    if fs.is_folder(paths[0]) and files.holds_optimizer_ranks(paths[0], list_folder(paths[0])):
        return [_open_ranks(each, state, is_first=each == paths[0]) for each in paths]
    folder = os.path.dirname(paths[0].rstrip("/"))
    names = list_folder(folder) if fs.exists(path) else []
    apart = files.state_names(folder, names)
    has_weights = bool(state.models)
    holders = [_open_one(each, apart, state) for each in paths]
    if any(each.is_apart for each in holders):
        if not state.models and has_first_model(folder):
            state.models.append(StoredModel(frozenset(), load_checkpoint(folder or ".", variant)))
        if has_weights and len(holders) == 1:
            state.models[0].tag = holders[0].tag
        else:
            _add_models_beside(folder, [each.tag for each in holders], state)
        _add_counters(folder, names, holders, len(apart), state)
    return holders


def _name_of(path: str) -> str:
    return os.path.basename(path.rstrip("/"))


def _open_one(path: str, apart: Sequence[str], state: OptimizerState) -> _Holder:
    """Loads a file or folder. `apart` are the names beside it that suggest an optimizer without its model."""
    state.checkpoints.append(checkpoint := load_checkpoint(path))
    name = _name_of(path)
    if files.names_the_first_optimizer(name) or (name in apart and not checkpoint.other_tensors):
        return _Holder(checkpoint, tag_of(name), is_apart=True)
    if checkpoint.other_tensors and not state.models:
        state.models.append(StoredModel(frozenset(), checkpoint))
    return _Holder(checkpoint)


def _open_ranks(folder: str, state: OptimizerState, *, is_first: bool) -> _Holder:
    """Loads the rank files of an optimizer, and the model in the same folder."""
    from tfdebug.loaders.formats.distributed.rank_files import load_optimizer_ranks

    state.checkpoints.append(checkpoint := load_optimizer_ranks(folder) or Checkpoint())
    tag = frozenset() if is_first else tag_of(_name_of(folder))
    if not (is_first and state.models):
        with suppress(TfdebugError):  # a save may leave the model out
            model = load_checkpoint(folder)
            if not all(names_optimizer_state(os.path.basename(each.file.path)) for each in model.files):
                state.models.append(StoredModel(tag, model, "" if is_first else f"{_name_of(folder)}/"))
    return _Holder(checkpoint, tag, is_apart=True)


def _add_models_beside(folder: str, tags: Sequence[Tag], state: OptimizerState) -> None:
    opened = {fs.normal(stored.file.path) for each in state.models for stored in each.checkpoint.files}
    for model in models_beside(folder, tags):
        if opened.isdisjoint(fs.normal(stored.file.path) for stored in model.checkpoint.files):
            state.models.append(model)
    if state.models and not (state.models[0].tag and len(state.models) > 1):
        state.models[0].prefix = ""


def _add_counters(
    folder: str, names: Sequence[str], holders: Sequence[_Holder], optimizers: int, state: OptimizerState
) -> None:
    """Records the steps that the Trainer and the schedulers have counted, in a folder with that many optimizers."""
    state.has_scaler = "scaler.pt" in names
    with suppress(DamagedFileError):
        trainer = read_json_object(os.path.join(folder, TRAINER_STATE)) if TRAINER_STATE in names else {}
        if type(step := trainer.get("global_step")) is int:
            state.trainer_step = step
    schedulers = {tag_of(name): name for name in names if _SCHEDULER.fullmatch(name)}
    if len(schedulers) != optimizers and TRAINER_STATE not in names:
        return  # accelerate numbers each kind by itself, so nothing says whose they are
    for holder in (each for each in holders if each.tag in schedulers):
        state.checkpoints.append(scheduler := load_checkpoint(os.path.join(folder, schedulers[holder.tag])))
        match scheduler.tree:
            case {"patience": _}:  # ReduceLROnPlateau counts evaluations
                pass
            case {"last_epoch": int(step)}:
                holder.scheduler_step = step


def _add_optimizers(holder: _Holder, state: OptimizerState) -> None:
    checkpoint, before = holder.checkpoint, len(state.optimizers)
    has_own_model = any(are_alike(holder.tag, each.tag) for each in state.models)
    counters = [tensor for tensor in (*checkpoint.tensors, *checkpoint.other_tensors) if not tensor.shape]
    with Reader() as reader, expecting_all_of(counters):
        for keys, saved in dicts_with_groups(checkpoint.tree):
            if isinstance(saved.get("state"), dict):
                optimizer = StoredOptimizer(
                    holder.tag | tag_of(keys),
                    scheduler_step=holder.scheduler_step,
                    is_partition=checkpoint.is_partition,
                    may_lack_model=bool(holder.tag) and not has_own_model,
                )
                add_state_dict(saved, optimizer, state, reader)
        if len(state.optimizers) == before:
            add_megatron_state(checkpoint, state, reader)
        if len(state.optimizers) == before and (keras := keras_state(checkpoint, reader)):
            add_state_dict(keras, optimizer := StoredOptimizer(holder.tag), state, reader)
            for each in optimizer.parameters:
                each.library = "keras"


def _why_no_state(state: OptimizerState) -> str:
    if state.optimizers:
        return "its optimizer keeps no state, or has taken no step"
    if any(".bucket_idx_" in tensor.name for each in state.checkpoints for tensor in each.other_tensors):
        return (
            "Megatron saved its optimizer as padded buckets, which are not read; save it in the fully reshardable "
            "format"
        )
    return "holds no optimizer state"


def _loose_tensors(holders: Sequence[_Holder], state: OptimizerState) -> list[Tensor]:
    slots = {slot.storage_key for each in state.parameters for slot in each.slots.values()}
    stored: list[Tensor] = []
    for holder in holders:
        checkpoint = holder.checkpoint
        is_named = any(names_optimizer_state(os.path.basename(each.file.path)) for each in checkpoint.files[:1])
        is_all_state = is_named or holder.is_apart
        stored += (
            floating(checkpoint.tensors + checkpoint.other_tensors) if is_all_state else optimizer_tensors(checkpoint)
        )
    return [tensor for tensor in stored if tensor.count > 1 and tensor.storage_key not in slots]


def _add_own_counter(tree: dict[str, Any], state: OptimizerState) -> None:
    """Records the step counter and the loss scaler that lie in the same file as the state."""
    state.has_scaler |= any(re.search(r"scaler|precision|skipped", key, re.IGNORECASE) for key in tree)
    key = next((key for key in ("global_step", "global_steps", "iteration") if type(tree.get(key)) is int), None)
    if key is None or state.trainer_step is not None:
        return
    # Lightning and DeepSpeed count the optimizer's steps. A script may count batches, of which a step takes several.
    steps = state.optimizers[0].step or 0
    may_count_batches = key != "global_steps" and "pytorch-lightning_version" not in tree
    if not (may_count_batches and 0 < steps < tree[key] and tree[key] % steps == 0):
        state.trainer_step = tree[key]
