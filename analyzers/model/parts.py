"""Which part of a model a group of tensors belongs to, by its role and the words in its name."""

from enum import StrEnum

from tfdebug.analyzers.model.anatomy import Anatomy, Group
from tfdebug.analyzers.model.experts import expert_count, is_expert_stack
from tfdebug.analyzers.model.roles import (
    ADAPTER_FACTORS,
    LEARNED,
    Role,
    is_shaped_like_a_mask,
    may_name_a_convolution,
    names_a_task_head,
    names_an_unlearned_value,
    names_attention,
    names_feed_forward,
    weights_beside,
)


class Part(StrEnum):
    EMBEDDING = "embedding"
    ATTENTION = "attention"
    FEED_FORWARD = "feed-forward"
    EXPERTS = "experts"
    CONVOLUTION = "convolution"
    NORM = "norm"
    HEAD = "head"
    ADAPTER = "adapter"
    OTHER = "other"
    BUFFERS = "buffers"
    """What is stored and not learned: masks, positions, running statistics, scales."""
    UNDECODED = "undecoded"
    """Quantized codes of an unknown layout."""


def part_of(anatomy: Anatomy, group: Group) -> Part:
    """Returns the part of the model that a group belongs to. A bias goes with its layer's weight."""
    index = group.members[0]
    tensor = anatomy.tensors[index]
    name = group.pattern.lower()
    if group.role is Role.QUANTIZED:
        return Part.UNDECODED
    is_learned = group.role in LEARNED or (group.role is Role.CONSTANT and tensor.count == 1)
    is_unlearned = names_an_unlearned_value(name) and (tensor.count == 1 or group.role is Role.BIAS)
    if not is_learned or is_unlearned or is_shaped_like_a_mask(tensor):
        return Part.BUFFERS
    if group.role in ADAPTER_FACTORS or "lora_" in name:
        return Part.ADAPTER
    if expert_count(anatomy, index):
        return Part.EXPERTS
    if group.role is Role.BIAS:  # it goes with its layer's weight
        weights = map(anatomy.index_of.get, weights_beside(tensor.name))
        index = next((weight for weight in weights if weight is not None), index)
    return _part_of_layer(anatomy, index, name)


def _part_of_layer(anatomy: Anatomy, index: int, name: str) -> Part:
    group, tensor = anatomy.group_of(index), anatomy.tensors[index]
    by_role = {Role.EMBEDDING: Part.EMBEDDING, Role.HEAD: Part.HEAD, Role.NORM_GAIN: Part.NORM}
    if group.role in by_role:
        return by_role[group.role]
    is_kernel = may_name_a_convolution(name) or len(tensor.shape) > 3
    if group.role is Role.MATRIX and len(tensor.shape) > 2 and is_kernel and not is_expert_stack(group, tensor):
        return Part.CONVOLUTION
    if names_attention(name):
        return Part.ATTENTION
    if names_feed_forward(name):
        return Part.FEED_FORWARD
    return Part.HEAD if names_a_task_head(name) else Part.OTHER
