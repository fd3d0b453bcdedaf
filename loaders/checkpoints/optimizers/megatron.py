"""Restates the optimizer of Megatron's `torch_dist` saves as a torch optimizer's `state_dict()`.

Its tensors lie among the model's, as `optimizer.state.SLOT.NAME`, and its groups are in `common.pt`.
"""

import os
import re
from collections import defaultdict
from typing import Any

from tfdebug.loaders.checkpoints.optimizers.state import OptimizerState, StoredOptimizer
from tfdebug.loaders.checkpoints.optimizers.state_dicts import add_state_dict, dicts_with_groups
from tfdebug.loaders.checkpoints.stated_steps import count_in
from tfdebug.loaders.formats.registry import load_part
from tfdebug.loaders.io import fs
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.nested import Tree
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

_SLOT = re.compile(
    r"(?:chained_[0-9]+\.)?optimizer\.state\.(?P<slot>(fp32_|master_)?param|(max_)?exp_avg(_sq)?|momentum_buffer)\.(?P<name>.+)"
)
_COMMON = "common.pt"


def holds_megatron_state(checkpoint: Checkpoint) -> bool:
    return bool(_slots_by_name(checkpoint))


def _slots_by_name(checkpoint: Checkpoint) -> dict[str, dict[str, Tensor]]:
    slots: dict[str, dict[str, Tensor]] = defaultdict(dict)
    if any(each.format == "torch distributed" for each in checkpoint.files):
        for tensor in checkpoint.other_tensors:
            if (found := _SLOT.fullmatch(tensor.name)) and "/" not in tensor.name:
                slots[found["name"]][found["slot"]] = tensor
    return slots


def add_megatron_state(checkpoint: Checkpoint, state: OptimizerState, reader: Reader) -> None:
    """Adds the checkpoint's optimizer to `state`, if it is Megatron's."""
    if not (slots := _slots_by_name(checkpoint)):
        return
    common: Tree = {}
    folder = os.path.dirname(next(each.file.path for each in checkpoint.files if each.format == "torch distributed"))
    if fs.exists(path := os.path.join(folder, _COMMON)):
        state.checkpoints.append(part := load_part(path))
        common = part.tree if isinstance(part.tree, dict) else {}
    optimizer = StoredOptimizer(frozenset())
    group = _shared_settings(common.get("optimizer")) | {"params": list(slots)}
    add_state_dict({"state": slots, "param_groups": [group]}, optimizer, state, reader)
    shapes = {tensor.name: tensor.shape for tensor in checkpoint.tensors}
    for each in optimizer.parameters:
        each.is_flattened = any(slot.shape != shapes.get(each.name or "") for slot in each.slots.values())
    state.trainer_step = count_in(common, "iteration")
    state.has_scaler = isinstance(arguments := common.get("args"), dict) and arguments.get("fp16") is True
    state.has_scaler |= isinstance(own := common.get("optimizer"), dict) and "grad_scaler" in own


def _shared_settings(saved: Tree) -> dict[str, Any]:
    """Returns the settings on which all groups agree, since nothing says which group a tensor is in."""
    values: dict[str, list[Any]] = defaultdict(list)
    for _, inner in dicts_with_groups(saved):
        if isinstance(counters := inner.get("state"), dict) and "common_step" in counters:
            values["step"] = [counters["common_step"]]
        for group in (group for group in inner["param_groups"] if isinstance(group, dict)):
            for key, value in group.items():
                values[key].append(value)
    return {
        key: first if _is_flat(first) and all(each == first for each in rest) else None
        for key, (first, *rest) in values.items()
    }


def _is_flat(value: Tree) -> bool:
    """Whether comparing with a value takes little time, however the file nests others."""
    return not any(isinstance(each, dict | list) for each in (value if isinstance(value, list) else [value]))
