"""Finds optimizer state within a checkpoint, and says what each of its tensors is."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from msgspec import Struct, field, structs

from tfdebug.loaders.checkpoints import folders
from tfdebug.loaders.checkpoints.file_kinds import names_optimizer_state
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.checkpoints.stated_steps import TRAINER_STATE
from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.formats.json_files import read_json_object
from tfdebug.loaders.formats.keras.optimizers import keras_state
from tfdebug.loaders.formats.registry import SUFFIXES
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.file_names import names_a_zero_folder
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.decoded import Decode, decoded_tensor
from tfdebug.loaders.tensors.extents import expecting_all_of
from tfdebug.loaders.tensors.in_memory import describe
from tfdebug.loaders.tensors.learned import floating, optimizer_tensors
from tfdebug.loaders.tensors.nested import Tree
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.types import Weights, label_of

_MAX_DEPTH = 4
_STATE_FILE = re.compile(r"optim(izer)?(_state|_0)?")
_ASSUMED = "this Keras file states no betas or epsilon; Adam's defaults were assumed"


class NoStateError(TfdebugError):
    """The files are sound, and hold no optimizer state."""


class ParameterState(Struct):
    """What an optimizer keeps for one parameter."""

    id: int | str
    name: str | None
    group: int
    settings: Mapping[str, Any]
    """The settings of its parameter group: lr, betas and so on."""
    step: int | None = None
    slots: dict[str, Tensor] = field(default_factory=dict)
    """Its state tensors, under torch's names, such as `exp_avg`."""


class OptimizerState(Struct):
    """The state of all optimizers in a checkpoint, with the weights and step counters that were saved with it."""

    parameters: list[ParameterState] = field(default_factory=list)
    orphans: list[str] = field(default_factory=list)
    """Ids that have state and belong to no group."""
    loose_tensors: list[Tensor] = field(default_factory=list)
    """The state that is no parameter's slot: master weights, preconditioners in lists, or another optimizer's."""
    optimizers: int = 0
    """How many optimizers were found."""
    checkpoints: list[Checkpoint] = field(default_factory=list)
    """All that was loaded, starting with the file or folder that holds the state."""
    weights: Checkpoint | None = None
    counters: dict[Literal["trainer", "scheduler"], int] = field(default_factory=dict)
    has_scaler: bool = False
    assumptions: list[str] = field(default_factory=list)


def load_optimizer(source: Weights, weights: Weights | None, variant: str | None = None) -> OptimizerState:
    """Finds the optimizer state in a source, and the weights that go with it.

    `source` is a state file, a checkpoint that holds the state, a folder with either, or a live `state_dict()`.
    """
    state = OptimizerState()
    if isinstance(source, Mapping):
        tree: Tree = _describe_live(source)
    else:
        tree = _load_state(os.fspath(source), variant, state)
    if weights is not None:
        state.weights = load_checkpoint(weights, variant)
    if state.weights is not None and all(state.weights is not each for each in state.checkpoints):
        state.checkpoints.append(state.weights)
    counters = [t for each in state.checkpoints[:1] for t in (*each.tensors, *each.other_tensors) if not t.shape]
    with Reader() as reader, expecting_all_of(counters):
        for saved in _torch_states(tree):
            _add_torch_state(saved, state, reader)
        may_be_keras = not state.optimizers and state.checkpoints
        if may_be_keras and (keras := keras_state(state.checkpoints[0], reader)):
            _add_torch_state(keras, state, reader)
    if any(each.settings.get("is_assumed") for each in state.parameters):
        state.assumptions.append(_ASSUMED)
    if not any(each.slots for each in state.parameters) and not any(each.is_damaged for each in state.checkpoints):
        why = "its optimizer keeps no state, or has taken no step" if state.optimizers else "holds no optimizer state"
        raise NoStateError(f"{label_of(source)}: {why}")
    if isinstance(tree, dict) and state.optimizers == 1:
        _add_own_counter(tree, state)
    if state.checkpoints:
        state.loose_tensors = _loose_tensors(state.checkpoints[0], state.parameters)
    return state


def _loose_tensors(checkpoint: Checkpoint, parameters: Sequence[ParameterState]) -> list[Tensor]:
    slots = {slot.storage_key for each in parameters for slot in each.slots.values()}
    is_all_state = any(names_optimizer_state(os.path.basename(each.file.path)) for each in checkpoint.files[:1])
    stored = floating(checkpoint.tensors + checkpoint.other_tensors) if is_all_state else optimizer_tensors(checkpoint)
    return [tensor for tensor in stored if tensor.count > 1 and tensor.storage_key not in slots]


def _add_own_counter(tree: dict[str, Any], state: OptimizerState) -> None:
    """Records the step counter and the loss scaler that lie in the same file as the state."""
    state.has_scaler |= any(re.search(r"scaler|precision|skipped", key, re.IGNORECASE) for key in tree)
    key = next((key for key in ("global_step", "global_steps", "iteration") if type(tree.get(key)) is int), None)
    if key is None:
        return
    # Lightning and DeepSpeed count the optimizer's steps. A script may count batches, of which a step takes several.
    steps = max((each.step or 0 for each in state.parameters), default=0)
    may_count_batches = key != "global_steps" and "pytorch-lightning_version" not in tree
    if not (may_count_batches and 0 < steps < tree[key] and tree[key] % steps == 0):
        state.counters.setdefault("trainer", tree[key])


def _load_state(path: str, variant: str | None, state: OptimizerState) -> Tree:
    """Loads the file or folder that holds the state and returns its tree. What lies beside it goes into `state`."""
    folder = path if fs.is_folder(path) else os.path.dirname(path)
    names = list_folder(folder) if fs.exists(path) else []
    if fs.is_folder(path):
        path = _state_within(path, names)
    checkpoint = load_checkpoint(path)
    state.checkpoints.append(checkpoint)
    if not _is_state_file(os.path.basename(path)):
        state.weights = checkpoint if checkpoint.other_tensors else None
        return checkpoint.tree
    if any(found.stem in folders.KNOWN_STEMS for found in folders.find_weight_sets(folder)):
        state.weights = load_checkpoint(folder or ".", variant)
    state.has_scaler = "scaler.pt" in names
    with suppress(DamagedFileError):
        trainer = read_json_object(os.path.join(folder, TRAINER_STATE)) if TRAINER_STATE in names else {}
        if type(step := trainer.get("global_step")) is int:
            state.counters["trainer"] = step
    if "scheduler.pt" in names:
        scheduler = load_checkpoint(os.path.join(folder, "scheduler.pt"))
        state.checkpoints.append(scheduler)
        match scheduler.tree:
            case {"patience": _}:  # ReduceLROnPlateau counts evaluations
                pass
            case {"last_epoch": int(step)}:
                state.counters["scheduler"] = step
    return checkpoint.tree


def _is_state_file(name: str) -> bool:
    return bool(_STATE_FILE.fullmatch(os.path.splitext(name)[0]))


def _state_within(folder: str, names: Sequence[str]) -> str:
    """Returns the path of the optimizer state in a folder, or else the folder itself.

    The Trainer saves its weights beside the state, which is a file, or a folder of DCP's or DeepSpeed's.
    """
    own = [name for name in names if _is_state_file(name) and (name.endswith(SUFFIXES) or "." not in name)]
    deepspeed = [name for name in names if names_a_zero_folder(name)]
    if len(deepspeed) == 1:
        own += deepspeed
    return os.path.join(folder, own[0]) if own else folder


def _describe_live(value: Any, depth: int = 0) -> Tree:
    """Replaces the arrays of a live `state_dict()` with tensor descriptors."""
    if isinstance(value, Mapping) and depth <= 2 * _MAX_DEPTH:
        return {str(key): _describe_live(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth <= 2 * _MAX_DEPTH:
        return [_describe_live(item, depth + 1) for item in value]
    return describe("", value) if hasattr(value, "shape") else value


def _torch_states(tree: Tree) -> Iterator[dict[str, Any]]:
    """Yields each dict in the tree that is a torch optimizer's `state_dict()`, shallowest first."""
    level, seen = [tree], set[int]()
    for _ in range(_MAX_DEPTH):
        below: list[Tree] = []
        for node in (each for each in level if isinstance(each, dict | list) and id(each) not in seen):
            seen.add(id(node))
            if (
                isinstance(node, dict)
                and isinstance(node.get("state"), dict)
                and isinstance(node.get("param_groups"), list)
            ):
                yield node
            else:
                below += node.values() if isinstance(node, dict) else node
        level = below


def _read_scalar(value: Any, reader: Reader) -> Any:
    """Reads a tensor of one element, which a rate, a beta or a step may be. Returns anything else as it is."""
    if isinstance(value, Tensor) and value.count == 1 and not value.unreadable:
        return float(reader.values(value, 0, 1)[0])
    return value


def _add_torch_state(saved: dict[str, Any], state: OptimizerState, reader: Reader) -> None:
    prefix = f"{state.optimizers}:" if state.optimizers else ""
    remaining = dict(saved["state"])
    first_group = state.parameters[-1].group + 1 if state.parameters else 0
    state.optimizers += 1
    for place, group in enumerate(saved["param_groups"], start=first_group):
        if not isinstance(group, dict) or not isinstance(ids := group.get("params"), list):
            continue
        settings = {key: _read_scalar(value, reader) for key, value in group.items() if not key.startswith("param")}
        if isinstance(betas := group.get("betas"), list):
            settings["betas"] = [_read_scalar(beta, reader) for beta in betas]
        names = group.get("param_names")
        names = names if isinstance(names, list) and len(names) == len(ids) else ids
        for id, name in zip(ids, names, strict=True):
            if not isinstance(id, int | str):
                continue
            own = remaining.pop(str(id), None)
            own = _dequantize(own) if isinstance(own, dict) else {}
            step = _read_scalar(own.pop("step", settings.get("step")), reader)
            slots = {key: slot for key, slot in own.items() if isinstance(slot, Tensor)}
            known_step = int(step) if isinstance(step, int | float) and abs(step) < 2**53 else None
            label = f"{prefix}{id}" if prefix else id
            state.parameters.append(
                ParameterState(label, name if isinstance(name, str) else None, place, settings, known_step, slots)
            )
    state.orphans += [f"{prefix}{id}" for id, own in remaining.items() if isinstance(own, dict) and id.isdecimal()]


class _QuantizedState(Struct, frozen=True):
    """Decodes bitsandbytes' 8-bit state: each byte picks from a table, scaled by its block's largest magnitude."""

    codes: Tensor
    table: Tensor
    scales: Tensor
    unit: int

    def open(self, reader: Reader) -> Decode:
        table = reader.values(self.table, 0, self.table.count)

        def decode(first: int, last: int) -> Any:
            codes = reader.read(self.codes, first * self.unit, min(last * self.unit, self.codes.count))
            return table[codes] * np.repeat(reader.values(self.scales, first, last), self.unit)[: len(codes)]

        return decode


def _dequantize(own: dict[str, Any]) -> dict[str, Any]:
    """Gives bitsandbytes' states torch's names, and a decoder to those in 8 bits."""
    nested = own.get("__bnb_optimizer_quant_state__")
    own = own | (nested if isinstance(nested, dict) else {})
    for number, name in ((1, "exp_avg"), (2, "exp_avg_sq")):
        if not isinstance(stored := own.pop(f"state{number}", None), Tensor):
            continue
        table, scales = own.pop(f"qmap{number}", None), own.pop(f"absmax{number}", None)
        own[name] = stored
        if stored.dtype.name == "uint8":
            own[name] = structs.replace(stored, boxes=(), unreadable="8-bit state in a layout that is not decoded")
            if (
                isinstance(table, Tensor)
                and isinstance(scales, Tensor)
                and table.count == 256
                and not (stored.unreadable or table.unreadable or scales.unreadable)
            ):
                for block in (size for size in (256, 2048) if scales.count == -(-stored.count // size)):
                    own[name] = decoded_tensor(
                        "", stored.shape, _QuantizedState(stored, table, scales, block), stored.path, "8-bit"
                    )
    return own
