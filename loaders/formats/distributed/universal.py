"""Loads DeepSpeed's universal checkpoints, which keep each parameter whole, in a folder of its own under `zero/`."""

import os
from contextlib import suppress
from math import prod

from msgspec import structs

from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.formats.distributed import ranks
from tfdebug.loaders.formats.distributed.partitions import PartitionError
from tfdebug.loaders.formats.distributed.zero import ZeroCheckpoint
from tfdebug.loaders.formats.probe import defect_from_error
from tfdebug.loaders.formats.registry import load_part
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.dtypes import DTYPES
from tfdebug.loaders.tensors.learned import floating
from tfdebug.loaders.tensors.nested import Tree, select_model
from tfdebug.loaders.tensors.tensor import DAMAGED, Shape, Tensor, checked_shape

FOLDER = "zero"
_SETTINGS_FILE = "optimizer_state.pt"
_MASTER = "fp32"
_MOMENTS = ("exp_avg", "exp_avg_sq")
_UNEXPECTED = (TypeError, ValueError, KeyError, IndexError, AttributeError, PartitionError)


def load(folder: str, model_files: dict[str, Checkpoint], zero: ZeroCheckpoint | None) -> Checkpoint:
    """Loads the parameters, with the `model_files` that the converter copied beside them.

    `zero` holds those files' states if the model was not sliced, and gives what has no folder, such as frozen weights.
    """
    model = next((part.tree for part in model_files.values() if isinstance(part.tree, dict)), {})
    shapes = _trained_shapes(model, folder)
    reader = _Parameters(os.path.join(folder, FOLDER), shapes, are_shapes_whole=zero is not None)
    states = reader.states()
    masters = {name: state.pop(_MASTER) for name, state in states.items()}
    weights = masters
    with suppress(*_UNEXPECTED):
        if zero and shapes:  # the folders of frozen and tied weights hold only widened copies
            weights = zero.state_dict({n: t for n, t in masters.items() if n in shapes or n not in model["module"]})
    tree = {key: value for key, value in model.items() if isinstance(value, int | str) or key == "lr_scheduler"}
    tree |= {"state_dict": weights, "optimizer": _optimizer(states, reader.settings())}
    checkpoint = select_model(tree, folder)

    # A resume loads the model's files too.
    copies = [structs.replace(t, name=f"{FOLDER}/{name}") for name, t in masters.items() if weights.get(name) is not t]
    own = {tensor.boxes for tensor in weights.values()}
    for prefix, part in model_files.items():
        stored = (tensor for tensor in floating(part.tensors) if tensor.count and tensor.boxes not in own)
        copies += [structs.replace(tensor, name=prefix + tensor.name) for tensor in stored]
    checkpoint.other_tensors += copies
    checkpoint.other_weights += copies
    for part in (*model_files.values(), reader.found):
        checkpoint.files += part.files
        checkpoint.checksums += part.checksums
        checkpoint.defects += [structs.replace(defect, tensors=()) for defect in part.defects]
    return checkpoint


def _trained_shapes(model: Tree, path: str) -> dict[str, Shape]:
    with suppress(*_UNEXPECTED):
        return {name: checked_shape(shape, path) for group in model["param_shapes"] for name, shape in group.items()}
    return {}


class _Parameters:
    """Reads the folder of each parameter."""

    def __init__(self, folder: str, shapes: dict[str, Shape], *, are_shapes_whole: bool) -> None:
        self._folder, self._shapes, self._are_shapes_whole = folder, shapes, are_shapes_whole
        self.found = Checkpoint()
        """The files that were read, and their defects."""

    def states(self) -> dict[str, dict[str, Tree]]:
        """Returns each parameter's files by their stems: `fp32`, the moments and `step`."""
        names = [name for name in list_folder(self._folder) if fs.is_folder(os.path.join(self._folder, name))]
        states: dict[str, dict[str, Tree]] = {name: {} for name in (*self._shapes, *names)}
        files = [(name, file) for name in names for file in self._list(name) if file.endswith(".pt")]
        parts = fs.for_each(load_part, (os.path.join(self._folder, *each) for each in files))
        for (name, file), part in zip(files, parts, strict=True):
            states[name][file.removesuffix(".pt")] = self._value(name, file, part)
        absent = []
        for name, state in states.items():
            for key in (_MASTER, *(_MOMENTS if state.keys() & _MOMENTS else ())):
                if key not in state:
                    absent.append(f"{name}/{key}.pt")
                    state[key] = self._lost(name, absent[-1])
        if absent:
            self.found.defects.append(ranks.missing_files_defect(self._folder, absent, "from a universal checkpoint"))
        return states

    def settings(self) -> Tree:
        """Returns what the optimizer saved for all parameters, or None."""
        if not fs.exists(path := os.path.join(self._folder, _SETTINGS_FILE)):
            return None
        part = load_part(path)
        self._keep(part, FOLDER)
        return part.tree

    def _list(self, name: str) -> list[str]:
        with suppress(TfdebugError):  # its files are then reported as missing
            return list_folder(os.path.join(self._folder, name))
        return []

    def _keep(self, part: Checkpoint, place: str) -> None:
        """Keeps a file's checksums and defects. These name its folder, since all parameters' files are alike."""
        self.found.files += part.files
        self.found.checksums += part.checksums
        self.found.defects += [structs.replace(each, detail=f"in {place}/, {each.detail}") for each in part.defects]

    def _value(self, name: str, file: str, part: Checkpoint) -> Tree:
        value = part.tree.get("param") if isinstance(part.tree, dict) else part.tree
        shape = self._shapes.get(name) if self._are_shapes_whole else None
        if file != "step.pt":
            is_flat = isinstance(part.tree, Tensor)  # as stage 3 leaves it
            if not isinstance(value, Tensor) or (is_flat and shape is not None and value.count != prod(shape)):
                error = DamagedFileError("it does not hold the parameter that its folder names")
                part.defects += [] if part.is_damaged else [defect_from_error(part.files[0].file.path, error)]
                value = self._lost(name, f"{name}/{file}")
            elif is_flat and shape is not None:
                value = structs.replace(value, shape=shape) if value.unreadable else views.reshaped(value, shape)
        self._keep(part, f"{FOLDER}/{name}")
        return value

    def _lost(self, name: str, file: str) -> Tensor:
        return Tensor("", DTYPES["float32"], self._shapes.get(name, ()), (), os.path.join(self._folder, file), DAMAGED)


def _optimizer(states: dict[str, dict[str, Tree]], saved: Tree) -> dict[str, Tree]:
    """Returns the optimizer as a torch `state_dict()`. Parameters of no known group get one without settings."""
    states = {name: state for name, state in states.items() if state}
    groups: list[dict[str, Tree]] = []
    with suppress(*_UNEXPECTED):
        groups = _groups(saved, states)
    grouped = {name for group in groups for name in group["params"]}
    if rest := [name for name in states if name not in grouped]:
        groups.append({"params": rest})
    scaling = {key: saved[key] for key in ("loss_scaler", "overflow") if isinstance(saved, dict) and key in saved}
    return {"state": states, "param_groups": groups} | scaling


def _groups(saved: Tree, states: dict[str, dict[str, Tree]]) -> list[dict[str, Tree]]:
    """Returns the saved groups with their parameters' names, and gives `states` the steps that stage 3 keeps here."""
    settings = saved["param_groups"]
    if (names := saved.get("param_group_param_names")) is None and (subgroups := saved.get("zero3_sub_group_params")):
        names = [[name for index in group["params"] for name in subgroups[str(index)]] for group in settings]
        for index, own in saved["optimizer_state_dict"]["state"].items():
            for name in subgroups[index] if "step" in own else ():
                states.get(name, {}).setdefault("step", own["step"])
    if names is None and len(settings) == 1:  # an older converter kept no names
        names = [list(states)]
    return [
        group | {"params": [name for name in own if name in states]} for group, own in zip(settings, names, strict=True)
    ]
