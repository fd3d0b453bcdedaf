"""Finds the tensors that hold one weight of every layer, as Megatron and Flax's `scan` save them.

`inspect` and `spectrum` treat each layer's slice as a tensor of its own. `compare` takes the stack as a whole.
"""

import re
from collections import defaultdict
from collections.abc import Mapping

from msgspec import structs

from tfdebug.analyzers.model.roles import Role, role_from_header
from tfdebug.loaders.tensors.tensor import Tensor

_ALL_LAYERS = re.compile(r"(?<![^./])(\w*(layers?|blocks?)|h|\w*scan\w*)[./](?![0-9*])", re.IGNORECASE)
"""Matches a list of layers that no number follows."""
_VECTOR_WORD = re.compile(r"norm|bias|scale|gamma|(?<![a-z])ln(?![a-z])", re.IGNORECASE)
_MEGATRON_LINEAR = re.compile(r"\.linear_(qkv|proj|fc[12])\.weight$")
_AXES = (0, 1)
"""Where the layers may lie. MaxText and T5X put them second."""


def find_layer_axes(first_of_pattern: Mapping[str, Tensor]) -> dict[str, int]:
    """Returns the axis of the layers for each pattern of names that stacks them.

    All the tensors of such a module have that axis in common. A norm or a bias must be among them, with two axes where
    it would have one, since the filters of plain convolutions may be as many by chance. Megatron's names for its linear
    layers rule those out as well.
    """
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for pattern, tensor in first_of_pattern.items():
        if tensor.dtype.kind == "float" and "*" not in pattern and (found := _ALL_LAYERS.search(pattern)):
            modules[pattern[: found.end()]][pattern] = tensor
    axes: dict[str, int] = {}
    for prefix, members in modules.items():
        # A module may keep a final norm beside its layers.
        stacked = {pattern: tensor for pattern, tensor in members.items() if len(tensor.shape) > 1}
        vectors = [name for name, each in stacked.items() if len(each.shape) == 2 and _is_vector(name, prefix, each)]
        shared = [axis for axis in _AXES if len({tensor.shape[axis] for tensor in stacked.values()}) == 1]
        has_matrices = any(len(tensor.shape) > 2 for tensor in stacked.values())
        if vectors and shared and has_matrices and len(members) - len(stacked) <= min(2, len(vectors)):
            sizes = stacked[vectors[0]].shape
            if sizes[axis := min(shared, key=sizes.__getitem__)] > 1:  # a model is wider than it is deep
                axes |= dict.fromkeys(stacked, axis)
        elif 0 in shared and any(len(t.shape) > 2 and _MEGATRON_LINEAR.search(name) for name, t in stacked.items()):
            axes |= {name: 0 for name, tensor in stacked.items() if tensor.shape[0] > 1}
    return axes


def _is_vector(pattern: str, prefix: str, tensor: Tensor) -> bool:
    is_named = _VECTOR_WORD.search(pattern.removeprefix(prefix)) is not None
    return is_named and role_of_layer(pattern, tensor, 0) in (Role.NORM_GAIN, Role.BIAS)


def role_of_layer(pattern: str, tensor: Tensor, axis: int) -> Role:
    """Returns the role that one layer's part of a stacked tensor has."""
    return role_from_header(pattern, structs.replace(tensor, shape=tensor.shape[:axis] + tensor.shape[axis + 1 :]))
