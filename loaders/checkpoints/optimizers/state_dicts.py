"""Reads the `state_dict()` of torch's optimizers, wherever it lies in a saved tree."""

from collections.abc import Iterator
from typing import Any

from tfdebug.loaders.checkpoints.optimizers import bitsandbytes
from tfdebug.loaders.checkpoints.optimizers.state import OptimizerState, ParameterState, StoredOptimizer
from tfdebug.loaders.tensors.nested import Tree
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

_MAX_DEPTH = 4


def dicts_with_groups(tree: Tree) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each dict in the tree that has `param_groups`, shallowest first, after the keys that lead to it."""
    level: list[tuple[str, Tree]] = [("", tree)]
    seen = set[int]()
    for _ in range(_MAX_DEPTH):
        below: list[tuple[str, Tree]] = []
        for path, node in level:
            if not isinstance(node, dict | list) or id(node) in seen:
                continue
            seen.add(id(node))
            if isinstance(node, dict) and isinstance(node.get("param_groups"), list):
                yield path, node
                if isinstance(node.get("state"), dict):
                    continue
            children = node.items() if isinstance(node, dict) else (("", child) for child in node)
            below += ((f"{path} {key}", child) for key, child in children if isinstance(child, dict | list))
        level = below


def add_state_dict(saved: dict[str, Any], optimizer: StoredOptimizer, state: OptimizerState, reader: Reader) -> None:
    """Fills in an optimizer's parameters, and adds it to `state`. Ids and groups go on from the optimizers before."""
    prefix = f"{len(state.optimizers)}:" if state.optimizers else ""
    last = next((each.parameters[-1].group for each in reversed(state.optimizers) if each.parameters), -1)
    remaining = dict(saved["state"])
    state.optimizers.append(optimizer)
    for place, group in enumerate(saved["param_groups"], start=last + 1):
        if not isinstance(group, dict) or not isinstance(ids := group.get("params"), list):
            continue
        settings = {key: _read_scalar(value, reader) for key, value in group.items() if not key.startswith("param")}
        if isinstance(betas := group.get("betas"), list):
            settings["betas"] = [_read_scalar(beta, reader) for beta in betas]
        names = group.get("param_names")
        names = names if isinstance(names, list) and len(names) == len(ids) else ids
        for id, name in zip(ids, names, strict=True):
            if isinstance(id, int | str):
                label = f"{prefix}{id}" if prefix else id
                parameter = ParameterState(label, name if isinstance(name, str) else None, place, settings)
                own = remaining.pop(str(id), None)
                _fill(parameter, own if isinstance(own, dict) else {}, reader)
                optimizer.parameters.append(parameter)
    state.orphans += [f"{prefix}{id}" for id, own in remaining.items() if isinstance(own, dict) and id.isdecimal()]


def _fill(parameter: ParameterState, own: dict[str, Any], reader: Reader) -> None:
    if bitsandbytes.is_bitsandbytes(own):
        parameter.library, own = "bitsandbytes", bitsandbytes.in_torch_names(own)
    step = _read_scalar(own.get("step", parameter.settings.get("step")), reader)
    parameter.step = int(step) if isinstance(step, int | float) and abs(step) < 2**53 else None
    parameter.step_is_tensor = isinstance(own.get("step"), Tensor)
    parameter.slots = {key: slot for key, slot in own.items() if isinstance(slot, Tensor) and key != "step"}
    if len(own) > len(parameter.slots) + ("step" in own):
        others = own.keys() - parameter.slots.keys() - {"step"}
        parameter.other_keys = frozenset(key for key in others if own[key] is not None)


def _read_scalar(value: Any, reader: Reader) -> Any:
    """Reads a tensor of one element, which a rate, a beta or a step may be. Returns anything else as it is."""
    if isinstance(value, Tensor) and value.count == 1 and not value.unreadable:
        return float(reader.values(value, 0, 1)[0])
    return value
