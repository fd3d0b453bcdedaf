"""Picks the model out of a nested checkpoint, from among its optimizer state, EMA copy and the rest."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import structs

from tfdebug.loaders import limits
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.checkpoint import Checkpoint, SavedOptimizer
from tfdebug.loaders.tensors.parameter_names import DATA_PARALLEL
from tfdebug.loaders.tensors.state_keys import (
    MODEL_KEYS,
    STATE_DICT_KEYS,
    Keys,
    Kind,
    Leaf,
    StateKeys,
    names_a_parameter,
)
from tfdebug.loaders.tensors.tensor import Tensor

Tree = Any
"""Dicts with string keys, lists, plain values and `Tensor` descriptors, nested without cycles."""

_BRANCHES = (Tensor, dict, list)
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|averaged?)(?![a-z])", re.IGNORECASE)
_STEP = re.compile(r"((global_)?(step|iter|iteration|epoch|batch)s?[_\-= ]?)?[0-9]*", re.IGNORECASE)

MODULE_ATTRIBUTES_KEY = "_attributes"
"""The key under which a saved module's other tensors lie: those that its state dict would leave out."""


def names_an_average(name: str) -> bool:
    """Whether a key or a tensor's name is that of an EMA or SWA copy."""
    return bool(_AVERAGE.search(name))


def select_model(tree: Tree, path: str) -> Checkpoint:
    """Splits a nested checkpoint into the model's tensors and the rest, and names them.

    The model's names lack the keys that lead to it, such as `state_dict`. The others are named in full.
    """
    leaves = list(_leaves(tree, path))
    state_keys = StateKeys(leaves)
    known = [_kind_by_layout(tree, keys) for keys, _ in leaves]
    kinds = [own or state_keys.kind_of(*leaf) for own, leaf in zip(known, leaves, strict=True)]
    is_average = [
        kind is not Kind.METRIC and any(map(names_an_average, keys[:-1]))
        for (keys, _), (kind, _) in zip(leaves, kinds, strict=True)
    ]
    weights = [
        leaf for leaf, (kind, _), ema in zip(leaves, kinds, is_average, strict=True) if kind is Kind.WEIGHT and not ema
    ]
    weights = weights or [leaf for leaf, ema in zip(leaves, is_average, strict=True) if ema] or leaves
    wrapper = _keys_to_model(weights)
    chosen = {id(leaf) for leaf in weights if leaf[0][: len(wrapper)] == wrapper}

    checkpoint = Checkpoint(wrapper="".join(f"{key}." for key in wrapper), tree=tree)
    taken: set[str] = set()
    for leaf, (kind, under), is_known in zip(leaves, kinds, known, strict=True):
        keys, tensor = leaf
        name = ".".join(keys[len(wrapper) :] if id(leaf) in chosen else keys) or "tensor"
        while id(leaf) in chosen and name in taken:  # {"a.b": x} and {"a": {"b": y}} spell the same
            name += "'"
        if id(leaf) in chosen:
            taken.add(name)
            checkpoint.tensors.append(structs.replace(tensor, name=name))
            continue
        named = structs.replace(tensor, name=name)
        checkpoint.other_tensors.append(named)
        if _is_other_weight(leaf, kind, state_keys):
            checkpoint.other_weights.append(named)
        elif kind is Kind.OPTIMIZER and (is_known or checkpoint.optimizer is None):
            checkpoint.optimizer = SavedOptimizer(None if is_known else ".".join(under))
    return checkpoint


def set_aside_training_state(checkpoint: Checkpoint) -> Checkpoint:
    """Moves optimizer state, metrics and the like out of the weights, in a file of arrays under paths.

    The paths stay their names. A file with a group for each step is a dump, and is left whole.
    """
    leaves = [(tuple(tensor.name.split("/")), tensor) for tensor in checkpoint.tensors]
    state_keys = StateKeys(leaves)
    weights: list[Tensor] = []
    others: list[Tensor] = []
    optimizer = None
    for keys, tensor in leaves:
        kind, under = state_keys.kind_of(keys, tensor)
        is_kept = kind is Kind.WEIGHT or (len(keys) > 1 and _STEP.fullmatch(keys[0]))
        (weights if is_kept else others).append(tensor)
        if kind is Kind.OPTIMIZER and not is_kept:
            optimizer = optimizer or SavedOptimizer("/".join(under))
    if weights:
        checkpoint.tensors, checkpoint.optimizer = weights, optimizer
        checkpoint.other_tensors += others
    return checkpoint


def _is_other_weight(leaf: Leaf, kind: Kind, state_keys: StateKeys) -> bool:
    """Whether a tensor outside the model is a weight too, such as an EMA copy's.

    A lone number is a counter or a metric, unless it is named as a parameter is, or lies in a state dict.
    """
    keys, tensor = leaf
    is_weight = kind is Kind.WEIGHT or (kind is not Kind.METRIC and any(map(names_an_average, keys)))
    is_number = tensor.count <= 1 and "." not in keys[-1] and not names_a_parameter(keys[-1])
    is_number &= not (len(keys) > 1 and state_keys.holds_parameters(keys[:-1]))
    return is_weight and not is_number and tensor.dtype.kind in ("float", "complex")


class _Size(NamedTuple):
    nodes: int
    tensors: int


def _size_of(tree: Tree, sizes: dict[int, _Size]) -> _Size:
    """Counts the values and the tensors in a tree, and fills in `sizes` by the id of each container.

    A shared container counts each time and is entered once, so a few bytes that stand for billions take no time.
    """
    if not isinstance(tree, dict | list):
        return _Size(0, isinstance(tree, Tensor))
    pending = [tree]
    while pending:
        node = pending[-1]
        children = [c for c in (node.values() if isinstance(node, dict) else node) if isinstance(c, _BRANCHES)]
        if unsized := {id(c): c for c in children if not isinstance(c, Tensor) and id(c) not in sizes}:
            pending += unsized.values()
            continue
        below = [sizes[id(child)] for child in children if not isinstance(child, Tensor)]
        tensors = len(children) - len(below) + sum(size.tensors for size in below)
        sizes[id(pending.pop())] = _Size(len(node) + sum(size.nodes for size in below), tensors)
    return sizes[id(tree)]


def _leaves(tree: Tree, path: str) -> Iterator[Leaf]:
    """Yields each tensor with its keys in the order saved, which is the order of a model's parameters."""
    sizes: dict[int, _Size] = {}
    size = _size_of(tree, sizes)
    if size.nodes > limits.MAX_NODES:
        raise TfdebugError(f"{path}: past the limit of {limits.MAX_NODES:,} nested values")
    if size.tensors > limits.MAX_TENSORS:
        raise TfdebugError(f"{path}: past the limit on tensors ({limits.MAX_TENSORS:,})")
    pending: list[tuple[tuple[str, ...], Tree]] = [((), tree)]
    while pending:
        keys, node = pending.pop()
        if isinstance(node, Tensor):
            if sum(map(len, keys)) > limits.MAX_NAME_LENGTH:
                raise TfdebugError(f"{path}: past the limit of {limits.MAX_NAME_LENGTH:,} on the length of a name")
            yield keys, node
        elif isinstance(node, dict | list):
            children = list(node.items() if isinstance(node, dict) else enumerate(node))
            pending += [
                ((*keys, str(key)), child)
                for key, child in reversed(children)
                if isinstance(child, Tensor) or (id(child) in sizes and sizes[id(child)].tensors)
            ]


def _kind_by_layout(tree: Tree, keys: Keys) -> tuple[Kind, Keys] | None:
    """Returns the kind that the tree's structure proves, with the keys that lead to it; else None.

    A torch optimizer's state is known by its `param_groups`, under any key.
    """
    node = tree
    for depth, key in enumerate(keys):
        if key == MODULE_ATTRIBUTES_KEY:
            return Kind.BOOKKEEPING, keys[: depth + 1]
        if isinstance(node, dict) and "param_groups" in node:
            return Kind.OPTIMIZER, keys[:depth]
        node = node[key if isinstance(node, dict) else int(key)]
    return None


def _keys_to_model(leaves: Sequence[Leaf]) -> tuple[str, ...]:
    """Returns the keys that lead to the model, such as `state_dict`."""
    wrapper: tuple[str, ...] = ()
    while True:
        depth = len(wrapper)
        below: dict[str, list[tuple[str, ...]]] = {}
        for keys, _ in leaves:
            if keys[:depth] == wrapper and len(keys) > depth + 1:
                below.setdefault(keys[depth], []).append(keys[depth + 1 :])
        has_loose_weights = any(keys[:-1] == wrapper and len(tensor.shape) > 1 for keys, tensor in leaves)
        key = next((key for key in MODEL_KEYS if key in below), None)
        if key is not None:
            # In a nested tree of parameters, `model` beside `lm_head` is a module and no wrapper.
            is_state_dict = any(len(rest) == 1 and "." in rest[0] for rest in below[key])
            if key in ("model", DATA_PARALLEL.attribute, "net") and len(below) > 1 and not is_state_dict:
                key = key if any(rest[0] in MODEL_KEYS or len(rest) == 1 for rest in below[key]) else None
        elif len(below) == 1 and not has_loose_weights:
            ((only, rests),) = below.items()
            key = only if any("." in rest[0] or (rest[0] in MODEL_KEYS and len(rest) > 1) for rest in rests) else None
        if key is None:
            return wrapper
        wrapper += (key,)


def apply_key(checkpoint: Checkpoint, key: str) -> bool:
    """Makes the tensors under this prefix the model, for `--key`. Returns False, with no change, if there are none."""
    everything = [structs.replace(tensor, name=checkpoint.wrapper + tensor.name) for tensor in checkpoint.tensors]
    everything += checkpoint.other_tensors
    prefixes = tuple(key.rstrip("./") + separator for separator in "./")
    if not (chosen := [tensor for tensor in everything if tensor.name.startswith(prefixes) or tensor.name == key]):
        return False
    names = {tensor.name for tensor in chosen}
    inner = [(tuple(t.name[len(prefixes[0]) :].split(".", 1)), t) for t in chosen]
    wrapped = ""
    for inner_key in (*STATE_DICT_KEYS, DATA_PARALLEL.attribute):
        if all(keys[0] == inner_key and len(keys) > 1 for keys, _ in inner):
            wrapped = f"{inner_key}."
            break
    checkpoint.wrapper = prefixes[0] + wrapped
    checkpoint.tensors = [structs.replace(t, name=t.name[len(checkpoint.wrapper) :] or t.name) for t in chosen]
    checkpoint.other_tensors = [tensor for tensor in everything if tensor.name not in names]
    checkpoint.other_weights = []
    checkpoint.shadowed = []
    checkpoint.optimizer = None
    return True


def top_keys(checkpoint: Checkpoint) -> list[str]:
    """Returns the distinct first parts of the tensors' full names, which `--key` can choose among."""
    names = [checkpoint.wrapper + t.name for t in checkpoint.tensors] + [t.name for t in checkpoint.other_tensors]
    return list(dict.fromkeys(re.split(r"[./]", name, maxsplit=1)[0] for name in names))
