"""The routed experts of a mixture: numbered modules, or one tensor that stacks them along its first axis."""

import re

from tfdebug.analyzers.model.anatomy import Anatomy, Group
from tfdebug.analyzers.model.config import ModelConfig
from tfdebug.loaders.tensors.tensor import Tensor

_NUMBERED = re.compile(r"(?<!shared_)(?<!shared\.)experts[./_](?:[a-z_]*[./_])?\*")
_STACKED = re.compile(r"(?<!shared_)experts[./]|_exps\.")


def is_expert_stack(group: Group, tensor: Tensor) -> bool:
    """Whether the tensor holds all of a layer's experts, along its first axis."""
    if len(tensor.shape) < 2 or _NUMBERED.search(group.pattern):
        return False
    if len(tensor.shape) == 3 and tensor.shape[0] == ModelConfig(group.component.config).experts:
        return "conv" not in group.pattern
    return bool(_STACKED.search(group.pattern)) and (len(tensor.shape) > 2 or "bias" in group.pattern)


def expert_count(anatomy: Anatomy, index: int) -> int | None:
    """Returns how many experts the layer has, if this tensor belongs to one or to all of them."""
    group, tensor = anatomy.group_of(index), anatomy.tensors[index]
    if (found := _NUMBERED.search(group.pattern)) and "*" not in group.pattern[found.end() :]:
        return anatomy.family_size(group, anatomy.numbers[index][:-1])
    return tensor.shape[0] if is_expert_stack(group, tensor) else None
