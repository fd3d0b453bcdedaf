"""Which part of a model a group of tensors belongs to, by its role and the words in its name."""

import re
from enum import StrEnum

from tfdebug.analyzers.model.anatomy import Anatomy, Group
from tfdebug.analyzers.model.experts import expert_count, is_expert_stack
from tfdebug.analyzers.model.roles import ADAPTER_FACTORS, LEARNED, Role, is_shaped_like_a_mask, leaf_of, sibling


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


_BY_WORDS = [
    (Part.ATTENTION, re.compile(r"attn|attention")),
    (
        Part.FEED_FORWARD,
        re.compile(r"mlp|ffn|feed_?forward|intermediate|fc[12]|relu|\*\.output\.|\.ff\.|moe|expert|pwconv"),
    ),
    (Part.HEAD, re.compile(r"^[^*]*(head|classifier|predictions|predictor|\bscore\b|\bfc\b|vocab_|qa_outputs)")),
]
_UNLEARNED = ("alpha", "final_logits_bias", "e_score_correction_bias")
"""A LoRA's scale, the BART family's row of zeros, and a router's balancing term."""


def part_of(anatomy: Anatomy, group: Group) -> Part:
    index = group.members[0]
    tensor, name = anatomy.tensors[index], group.pattern.lower()
    if group.role is Role.QUANTIZED:
        return Part.UNDECODED
    is_learned = group.role in LEARNED or (group.role is Role.CONSTANT and tensor.count == 1)
    is_unlearned = leaf_of(name) in _UNLEARNED and (tensor.count == 1 or group.role is Role.BIAS)
    if not is_learned or is_unlearned or is_shaped_like_a_mask(tensor):
        return Part.BUFFERS
    if group.role in ADAPTER_FACTORS or "lora_" in name:
        return Part.ADAPTER
    if expert_count(anatomy, index):
        return Part.EXPERTS
    if group.role is Role.BIAS:  # it goes with its layer's weight
        weights = (anatomy.index_of.get(sibling(tensor.name, leaf)) for leaf in ("weight", "kernel", "gamma", "scale"))
        index = next((weight for weight in weights if weight is not None), index)
    return _part_of_layer(anatomy, index, name)


def _part_of_layer(anatomy: Anatomy, index: int, name: str) -> Part:
    group, tensor = anatomy.group_of(index), anatomy.tensors[index]
    by_role = {Role.EMBEDDING: Part.EMBEDDING, Role.HEAD: Part.HEAD, Role.NORM_GAIN: Part.NORM}
    if group.role in by_role:
        return by_role[group.role]
    is_kernel = leaf_of(name) in ("weight", "weight_v", "original1") or "conv" in name or len(tensor.shape) > 3
    if group.role is Role.MATRIX and len(tensor.shape) > 2 and is_kernel and not is_expert_stack(group, tensor):
        return Part.CONVOLUTION
    return next((part for part, words in _BY_WORDS if words.search(name)), Part.OTHER)
