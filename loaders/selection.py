"""Picks the model out of a nested checkpoint, from among its optimizer state, EMA copy and the rest."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import structs

from tfdebug.loaders import limits
from tfdebug.loaders.checkpoint import Checkpoint
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensor import Tensor

Tree = Any
"""Dicts with string keys, lists, plain values and `Tensor` descriptors, nested without cycles."""
Leaf = tuple[tuple[str, ...], Tensor]

_MODEL_KEYS = (
    "state_dict",
    "model_state_dict",
    "model_state",
    "model",
    "module",
    "net",
    "network",
    "params",
    "weights",
)
_EMA = re.compile(r"(?<![a-z])(ema|swa|averaged?)(?![a-z])", re.IGNORECASE)
_BOOKKEEPING = re.compile(
    r"(.*_)?(opt|optim\w*|(lr_)?schedulers?|scaler|amp|rng|random)(_?(state|dict|[a-z0-9]\b)s?)*|.*(rng|random)_state.*"
    r"|param_groups|callbacks|loops|hyper_parameters|hparams|(train_)?args|config|cfg|metrics|history|dataloader",
    re.IGNORECASE,
)

BESIDE_MODULE = "_attributes"
"""The key under which a saved module's other tensors lie: those that its state dict would leave out."""


def select_model(tree: Tree, path: str) -> Checkpoint:
    """Tensors get their names here: the model's without its wrapper keys, and the others in full."""
    leaves = list(_leaves(tree, path))
    beside = [_is_bookkeeping(tree, keys) for keys, _ in leaves]
    is_ema = [any(map(_EMA.search, keys[:-1])) for keys, _ in leaves]
    weights = [leaf for leaf, *flags in zip(leaves, beside, is_ema, strict=True) if not any(flags)]
    weights = weights or [leaf for leaf, ema in zip(leaves, is_ema, strict=True) if ema] or leaves
    wrapper = _wrapper(weights)
    chosen = {id(leaf) for leaf in weights if leaf[0][: len(wrapper)] == wrapper}

    checkpoint, taken = Checkpoint(wrapper="".join(f"{key}." for key in wrapper), tree=tree), set[str]()
    for leaf, is_beside, ema in zip(leaves, beside, is_ema, strict=True):
        keys, tensor = leaf
        name = ".".join(keys[len(wrapper) :] if id(leaf) in chosen else keys) or "tensor"
        while id(leaf) in chosen and name in taken:  # {"a.b": x} and {"a": {"b": y}} spell the same
            name += "'"
        if id(leaf) in chosen:
            taken.add(name)
            checkpoint.tensors.append(structs.replace(tensor, name=name))
        else:
            checkpoint.other_tensors.append(named := structs.replace(tensor, name=name))
            if (ema or (not is_beside and len(keys) > 1)) and tensor.dtype.kind == "float" and tensor.count > 1:
                checkpoint.other_weights.append(named)
    return checkpoint


def _leaves(tree: Tree, path: str) -> Iterator[Leaf]:
    """In the order saved, which is the order of a model's parameters."""
    pending: list[tuple[tuple[str, ...], Tree]] = [((), tree)]
    visits = tensors = 0
    while pending:
        keys, node = pending.pop()
        if isinstance(node, Tensor):
            tensors += 1
            if tensors > limits.MAX_TENSORS or sum(map(len, keys)) > limits.MAX_NAME_LENGTH:
                raise TfdebugError(
                    f"{path}: past the limit on tensors ({limits.MAX_TENSORS:,}) or on the length of a name"
                )
            yield keys, node
        elif isinstance(node, dict | list):
            children = list(node.items() if isinstance(node, dict) else enumerate(node))
            visits += len(children)  # one container may be shared many times over
            if visits > limits.MAX_NODES:
                raise TfdebugError(f"{path}: past the limit of {limits.MAX_NODES:,} nested values")
            pending += [
                ((*keys, str(k)), child) for k, child in reversed(children) if isinstance(child, Tensor | dict | list)
            ]


def _is_bookkeeping(tree: Tree, keys: Sequence[str]) -> bool:
    """By a key near the top, or by lying within a torch optimizer's state under any key."""
    node = tree
    for depth, key in enumerate(keys):
        if key == BESIDE_MODULE or (isinstance(node, dict) and "param_groups" in node):
            return True
        if depth < 2 and "." not in key and _BOOKKEEPING.fullmatch(key) and (depth == 0 or len(keys) > 2):
            return True
        node = node[key if isinstance(node, dict) else int(key)]
    return False


def _wrapper(leaves: Sequence[Leaf]) -> tuple[str, ...]:
    """The keys that lead to the model, such as `state_dict`."""
    wrapper: tuple[str, ...] = ()
    while True:
        depth = len(wrapper)
        below: dict[str, list[tuple[str, ...]]] = {}
        for keys, _ in leaves:
            if keys[:depth] == wrapper and len(keys) > depth + 1:
                below.setdefault(keys[depth], []).append(keys[depth + 1 :])
        has_loose_weights = any(keys[:-1] == wrapper and len(tensor.shape) > 1 for keys, tensor in leaves)
        key = next((key for key in _MODEL_KEYS if key in below), None)
        if key is not None:
            # In a nested tree of parameters, `model` beside `lm_head` is a module and no wrapper.
            is_state_dict = any(len(rest) == 1 and "." in rest[0] for rest in below[key])
            if key in ("model", "module", "net") and len(below) > 1 and not is_state_dict:
                key = key if any(rest[0] in _MODEL_KEYS or len(rest) == 1 for rest in below[key]) else None
        elif len(below) == 1 and not has_loose_weights:
            ((only, rests),) = below.items()
            key = only if any("." in rest[0] or (rest[0] in _MODEL_KEYS and len(rest) > 1) for rest in rests) else None
        if key is None:
            return wrapper
        wrapper += (key,)


def apply_key(checkpoint: Checkpoint, key: str) -> bool:
    """`--key`: makes the tensors under this prefix the model. False, and no change, if there are none."""
    everything = [
        structs.replace(t, name=checkpoint.wrapper + t.name) for t in checkpoint.tensors
    ] + checkpoint.other_tensors
    prefixes = tuple(key.rstrip("./") + separator for separator in "./")
    if not (chosen := [tensor for tensor in everything if tensor.name.startswith(prefixes) or tensor.name == key]):
        return False
    names = {tensor.name for tensor in chosen}
    inner = [(tuple(t.name[len(prefixes[0]) :].split(".", 1)), t) for t in chosen]
    wrapped = next(
        (f"{k}." for k in (*_MODEL_KEYS[:3], "module") if all(keys[0] == k and len(keys) > 1 for keys, _ in inner)), ""
    )
    checkpoint.wrapper = prefixes[0] + wrapped
    checkpoint.tensors = [structs.replace(t, name=t.name[len(checkpoint.wrapper) :] or t.name) for t in chosen]
    checkpoint.other_tensors = [tensor for tensor in everything if tensor.name not in names]
    checkpoint.other_weights, checkpoint.shadowed = [], []
    return True


def top_keys(checkpoint: Checkpoint) -> list[str]:
    names = [checkpoint.wrapper + t.name for t in checkpoint.tensors] + [t.name for t in checkpoint.other_tensors]
    return list(dict.fromkeys(re.split(r"[./]", name, maxsplit=1)[0] for name in names))


def names_an_average(name: str) -> bool:
    return bool(_EMA.search(name))
