"""Picks out the tensors that training changes, which must be finite whatever else is known of them."""

import re
from collections.abc import Iterable

from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.state_keys import Kind, StateKeys
from tfdebug.loaders.tensors.tensor import Tensor

_OPTIMIZER_TENSOR = re.compile(r"(?<![a-z])opt(im(i[sz]er)?)?s?(?![a-z])|exp_avg|momentum_buffer|square_avg", re.I)


def floating(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Returns the tensors whose type can hold NaN, or is not known."""
    return [tensor for tensor in tensors if tensor.dtype.kind in ("float", "complex", "unknown")]


def names_an_optimizer_tensor(name: str) -> bool:
    return bool(_OPTIMIZER_TENSOR.search(name))


def optimizer_tensors(checkpoint: Checkpoint) -> list[Tensor]:
    """Returns the optimizer's state among the tensors beside the model, in any layout, without master weights."""
    weights = {tensor.name for tensor in checkpoint.other_weights}
    key = checkpoint.optimizer and checkpoint.optimizer.key
    return [
        tensor
        for tensor in floating(checkpoint.other_tensors)
        if tensor.name not in weights
        and (names_an_optimizer_tensor(tensor.name) or (key and tensor.name.startswith(key)))
    ]


def learned_tensors(checkpoint: Checkpoint) -> list[Tensor]:
    """Returns all the weights of a file that may hold no model. Its loader then takes metrics or settings for one."""
    leaves = [(tuple(re.split(r"[./]", tensor.name)), tensor) for tensor in floating(checkpoint.tensors)]
    kinds = StateKeys(leaves)
    learned = [leaf[1] for leaf in leaves if kinds.kind_of(*leaf)[0] in (Kind.WEIGHT, Kind.OPTIMIZER)]
    return learned + checkpoint.other_weights
