"""What each tensor is for, from its name, shape, dtype and content, and the config beside it.

Words in a name are hints that many frameworks share, and shapes decide where the words are unknown. Nothing here
knows a model's name.
"""

import math
import re
from collections.abc import Container, Iterator
from enum import StrEnum

from tfdebug.loaders.tensors.dtypes import Record
from tfdebug.loaders.tensors.parameter_names import PARAMETER_LEAVES, RUNNING_MEAN_LEAF, RUNNING_VARIANCE_LEAF
from tfdebug.loaders.tensors.tensor import Tensor


class Role(StrEnum):
    MATRIX = "matrix"
    """A linear layer's weight, a convolution's kernel, or a stack of experts."""
    EMBEDDING = "embedding"
    HEAD = "head"
    """The matrix that maps back to the vocabulary."""
    NORM_GAIN = "norm-gain"
    BIAS = "bias"
    VECTOR = "vector"
    """Any other learned vector: a class token, a layer scale, a decay rate."""
    ADAPTER_A = "adapter-a"
    ADAPTER_B = "adapter-b"
    """The LoRA factor that starts at zero."""
    RUNNING_MEAN = "running-mean"
    RUNNING_VARIANCE = "running-variance"
    MASK = "mask"
    INDEX = "index"
    """Integers that count or point."""
    CONSTANT = "constant"
    """A scalar, or a table that is computed and not learned."""
    QUANTIZED = "quantized"
    """Codes that mean nothing without their scales."""
    SCALE = "scale"
    MOMENT = "moment"
    """An optimizer's moment, in a file that holds nothing else."""


MATRICES = frozenset({Role.MATRIX, Role.EMBEDDING, Role.HEAD})
VECTORS = frozenset({Role.NORM_GAIN, Role.BIAS, Role.VECTOR})
ADAPTER_FACTORS = frozenset({Role.ADAPTER_A, Role.ADAPTER_B})
RUNNING_STATS = frozenset({Role.RUNNING_MEAN, Role.RUNNING_VARIANCE})
LEARNED = MATRICES | VECTORS | ADAPTER_FACTORS

_LEAF = re.compile(r"(?:^|[./])([^./]*?)(?::(?:\d+|\*))?$")
_GENERIC_LEAVES = ("weight", "kernel", "w")
"""The leaves that say nothing of the layer that they belong to."""
_WEIGHT_LEAVES = (*_GENERIC_LEAVES, "embeddings", "embedding")
_PARAMETER_LEAVES = frozenset({*PARAMETER_LEAVES, *_WEIGHT_LEAVES})
_PARAMETER_WORD = re.compile("|".join((*PARAMETER_LEAVES, "scale", "emb", "token", "lora", "param")))
_UNLEARNED_LEAVES = ("alpha", "final_logits_bias", "e_score_correction_bias")
"""Buffers that look like parameters: a LoRA's scale, the BART family's row of zeros, and a router's balancing term."""

_BY_LEAF = [
    (role, re.compile(pattern))
    for role, pattern in [
        (Role.RUNNING_VARIANCE, rf"{RUNNING_VARIANCE_LEAF}|_?var(iance)?"),
        (Role.MOMENT, r"(max_)?exp_avg(_sq(_row|_col)?)?|exp_inf|momentum_buffer|(square|grad)_avg|(row|col)_var"),
        (Role.RUNNING_MEAN, rf"{RUNNING_MEAN_LEAF}|_?mean"),
        (Role.INDEX, r".*(_ids|_idx|_index|_indices|_tracked)|(global_)?step|version"),
        (Role.MASK, r"(.*_)?mask|masked_bias|tril"),
        (Role.CONSTANT, r"inv_freqs?|freqs(_cis|_cos|_sin)?|(cos|sin)_cached|.*_?window|mel_filters|pe|.*coords_table"),
        (Role.CONSTANT, r"(weight|bias)_integer"),  # I-BERT fills these only once it is quantized
        (Role.QUANTIZED, r"qweight|qzeros|weight_packed|.*zero_point|bitsandbytes__.*|weight_format"),
        (Role.QUANTIZED, r"_?weight_qdata"),
        (Role.SCALE, r"qscale_(weight|act)"),
        (Role.SCALE, r"_weight_(\w+_)?scale(_and_zero)?|.*_scale_inv"),
        (
            Role.SCALE,
            r".*_scales|scales|scale_(weight|input)|(weight|input|output|[kvq])_(global_)?scale(_inv|_\S+)?|scb|.*absmax|.*quant_map",
        ),
    ]
]
_ADAPTER_A = re.compile(r"lora[._](linear_layer\.)?(a|down)(?![a-z])|lora_embedding_b")
_ADAPTER_B = re.compile(r"lora[._](linear_layer\.)?(b|up)(?![a-z])|lora_embedding_a")
_EMBEDDING = re.compile(
    r"emb|^w[tp]e$|^shared$|^pos|positions?$|relative_\w*bias|^rel_pos|codebook|_tokens?$|quer(y|ies)_feat"
)
_NOT_A_TABLE = re.compile(r"proj|linear|dense|mlp|conv|^fc|patch|norm|time|_(in|out)put|embedder|mapping|^emb_layers")
_GAIN_LEAF = re.compile(r"weight|gamma|scale|g|.*norm(_weight|_scale)?")
_BIAS_LEAF = re.compile(r"(.*_)?bias(_.*)?|beta|b|offset")

_TOKEN_TABLE = re.compile(r"embed_tokens|wte|word_emb.*|tok(en)?_emb.*|shared|embed_in|emb(ed|eddings?)?|text_emb.*")
_VOCABULARY_HEAD = re.compile(
    r"lm_head|embed_out|output(_projection|_layer)?|proj_out|vocab_projector|decoder|head|unembed"
)
_LINEAR = re.compile(r"(.*_)?(proj|dense|linear|fc|conv)[0-9]?|query|key|value|c_attn|qkv|to_[qkv]|w[qkvo123]")
_ATTENTION = re.compile(r"attn|attention")
_FEED_FORWARD = re.compile(r"mlp|ffn|feed_?forward|intermediate|fc[12]|relu|\*\.output\.|\.ff\.|moe|expert|pwconv")
_TASK_HEAD = re.compile(r"^[^*]*(head|classifier|predictions|predictor|\bscore\b|\bfc\b|vocab_|qa_outputs)")
_EXPERT = re.compile(r"experts?[._/]|switch_mlp")
_TOWER = re.compile(r"vis|vit|image|audio|speech|clip")
_PREDICTION_HEAD = re.compile(r"mtp|nextn|eh_proj")
_OPTIONAL_PART = re.compile(r"(^|\.)(pooler|seq_relationship|sop_classifier|masked_spec_embed|mask_token)(\.|$)")

_LOCAL_STATE = re.compile(r"running_|queue|cache|amax|observer|fake_quant|(min|max)_val|_extra_state|weight_[uv]$")
_SLICED_NORM = re.compile(r"mixer\.norm|ssm|group_?norm|sub_?(ln|norm)|(^|\.)[qk]_?(layer)?_?norm")
_UNSLICED = re.compile(
    r"(o_proj|down_proj|4h_to_h|fc2|linear_proj|(attention|output)\.dense|(attn|attention)\.out_proj|c_proj|wo|w2)\.bias$"
    r"|(position_embeddings|wpe|router)\.weight$"
)

_OBSERVER = re.compile(r"(activation_post_process(_[0-9*]+)?|fake_quant)\.\w+$")
"""What torch.ao adds to a model to find its scales."""

_SCALE_LEAVES = ("weight_scale", "weight_scale_inv", "scale_weight", "qscale_weight", "scale", "scales")

_SCALE_ENDINGS = ("_scale", "_scale_inv", "_scales")
_PACKED_ENDINGS = (".absmax", ".quant_map", ".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
_CODE_LEAVES = ("w_q", "q_weight", "trellis", "_data", "blocks")
"""What schemes that are not decoded call their codes."""
_ONNX_CODES = re.compile(r".*_(quantized|q[248]|bnb4)")
"""The suffixes that ONNX Runtime's quantizers add to a weight's name."""

_MIN_CODES = 1024
_MASKED_OUT = -1e4
"""The mildest constant that models add to a logit to mask it."""


def leaf_of(name: str) -> str:
    """Returns the last part of a name, in lower case and without Keras's `:0`."""
    found = _LEAF.search(name)
    return found[1].lower() if found else ""


def sibling(name: str, leaf: str) -> str:
    """Returns the name of another tensor of the same module: from `fc.weight` and `bias`, `fc.bias`."""
    return re.sub(r"[^./:]*(?=(:[0-9]+)?$)", leaf, name, count=1)


def weights_beside(bias: str) -> Iterator[str]:
    """Yields the names that the weight of this bias's layer may have."""
    return (sibling(bias, leaf) for leaf in ("weight", "kernel", "gamma", "scale"))


def is_parameter(name: str) -> bool:
    """Whether the name is a layer's weight or bias, as opposed to a buffer that may hold anything."""
    return leaf_of(name) in _PARAMETER_LEAVES


def may_name_a_parameter(name: str) -> bool:
    """Whether the leaf holds any word for a parameter, as `cls_token` does. This is looser than `is_parameter`."""
    return bool(_PARAMETER_WORD.search(leaf_of(name)))


def names_an_unlearned_value(name: str) -> bool:
    """Whether the name is that of a known buffer which has the shape of a parameter."""
    return leaf_of(name) in _UNLEARNED_LEAVES


def names_frequencies(name: str) -> bool:
    """Whether the name is that of a table of frequencies, such as a rotary embedding's."""
    return "freq" in leaf_of(name)


def names_a_running_statistic(name: str) -> bool:
    """Whether the name is that of a running average, such as a batch norm's mean."""
    return leaf_of(name).startswith(("running_", "moving_"))


def names_local_state(name: str) -> bool:
    """Whether each rank updates this tensor from its own batches, as with a cache or an observer."""
    return bool(_LOCAL_STATE.search(name))


def names_an_expert(name: str) -> bool:
    """Whether the tensor belongs to an expert, routed or shared."""
    return bool(_EXPERT.search(name))


def names_a_sliced_norm(name: str) -> bool:
    """Whether this is a norm within a layer, which tensor parallelism may slice along with the layer."""
    return bool(_SLICED_NORM.search(name))


def names_an_unsliced_weight(name: str) -> bool:
    """Whether tensor parallelism copies this weight or bias to every rank.

    A row-parallel layer adds its bias after the ranks' sum. Positions and routers are too small to slice.
    """
    return bool(_UNSLICED.search(name))


def names_a_token_table(module: str) -> bool:
    """Whether a result of `module_of` is a usual name for the token embedding."""
    return bool(_TOKEN_TABLE.fullmatch(module)) and "norm" not in module


def names_a_vocabulary_head(module: str) -> bool:
    """Whether a result of `module_of` is a usual name for the layer that maps back to the vocabulary."""
    return bool(_VOCABULARY_HEAD.fullmatch(module))


def names_a_linear_layer(module: str) -> bool:
    """Whether a result of `module_of` is a usual name for a linear layer or a convolution."""
    return bool(_LINEAR.fullmatch(module)) and not module.startswith("norm_")


def names_attention(pattern: str) -> bool:
    """Whether a pattern, in lower case, lies within an attention layer."""
    return bool(_ATTENTION.search(pattern))


def names_feed_forward(pattern: str) -> bool:
    """Whether a pattern, in lower case, lies within a feed-forward layer."""
    return bool(_FEED_FORWARD.search(pattern))


def names_a_task_head(pattern: str) -> bool:
    """Whether a pattern, in lower case, lies within a head outside the blocks, such as a classifier."""
    return bool(_TASK_HEAD.search(pattern))


def names_a_tower(name: str) -> bool:
    """Whether the tensor belongs to the encoder of images or sound in a multimodal model."""
    return bool(_TOWER.search(name.lower()))


def names_a_prediction_head(name: str) -> bool:
    """Whether the tensor belongs to the layers for multi-token prediction."""
    return bool(_PREDICTION_HEAD.search(name.lower()))


def names_an_optional_part(name: str) -> bool:
    """Whether working models come both with and without it: a pooler, a mask embedding or a next-sentence head."""
    return bool(_OPTIONAL_PART.search(name))


def may_name_a_convolution(pattern: str) -> bool:
    """Whether a tensor of three axes under this pattern, in lower case, would be a convolution's kernel."""
    return leaf_of(pattern) in ("weight", "weight_v", "original1") or "conv" in pattern


def unobserved_bound(name: str) -> float | None:
    """Returns the infinity that a quantization observer's bound holds until it has seen data; else None."""
    return {"min_val": math.inf, "max_val": -math.inf}.get(leaf_of(name))


def names_quantized_codes(pattern: str, patterns: Container[str], tensor: Tensor) -> bool:
    """Whether the tensor holds quantized codes that were not decoded.

    A float dtype does not prove real values: a scale beside the tensor says that they are codes.
    """
    if tensor.encoding:
        return False
    if any(pattern + ending in patterns for ending in _PACKED_ENDINGS):
        return True
    leaf = leaf_of(pattern)
    is_narrow = tensor.dtype.bits <= 8
    may_be_codes = is_narrow or tensor.dtype.kind == "int"
    if (leaf in _CODE_LEAVES or leaf.endswith("_blocks")) and may_be_codes:
        return len(tensor.shape) > 1
    return (
        may_be_codes
        and tensor.count > 1
        and (
            any(pattern + ending in patterns for ending in _SCALE_ENDINGS)
            or (is_parameter(pattern) and any(sibling(pattern, leaf) in patterns for leaf in _SCALE_LEAVES))
        )
    )


def names_a_payload(name: str) -> bool:
    """Whether a tensor with the role of codes stands for a layer's weight.

    A model in training may hold a zero point or a note beside plain weights, and an array named `w` is of no layer.
    """
    leaf = leaf_of(name)
    is_a_note = leaf.endswith("zero_point") or leaf.startswith(("bitsandbytes__", "weight_format"))
    return not is_a_note and name not in _WEIGHT_LEAVES


def role_if_quantized(role: Role, pattern: str, tensor: Tensor) -> Role:
    """Corrects a role for a model that is known to be quantized, where undecoded codes may go by any name."""
    leaf = leaf_of(pattern)
    is_named = leaf == "bias" or any(words.fullmatch(leaf) for _, words in _BY_LEAF)
    if tensor.encoding or len(tensor.shape) < 2 or is_named:
        return role
    if leaf in ("scale", "zero", "zeros", "biases", "_scale", "_shift") and role is Role.MATRIX:
        return Role.SCALE
    is_packed_column = leaf == "weight" and tensor.shape[1:] == (1,) and tensor.count >= _MIN_CODES
    is_codes = tensor.dtype.kind == "int" or (tensor.dtype.kind == "float" and tensor.dtype.bits <= 8)
    return Role.QUANTIZED if is_codes or is_packed_column else role


def module_of(name: str) -> str:
    """Returns the last part that says what a tensor belongs to: `q_proj` of `attn.q_proj.weight`, or `cls_token`."""
    parts = [part for part in re.split(r"[./]", name.lower()) if not part.isdigit() and part != "*"] or [""]
    return parts[-2] if len(parts) > 1 and leaf_of(name) in _GENERIC_LEAVES else parts[-1]


def role_from_header(pattern: str, tensor: Tensor) -> Role:
    """Returns a tensor's role by its name, shape and dtype. `pattern` is its name with block numbers starred."""
    leaf = leaf_of(pattern)
    axes = [size for size in tensor.shape if size != 1]
    if _OBSERVER.search(pattern) or (leaf.endswith("zero_point") and not axes):
        return Role.SCALE
    if role := next((role for role, words in _BY_LEAF if words.fullmatch(leaf)), None):
        return role
    if tensor.dtype.kind == "bool":
        return Role.MASK
    if tensor.dtype.kind == "int":
        is_weight = leaf in _WEIGHT_LEAVES and tensor.count >= _MIN_CODES
        return Role.QUANTIZED if is_weight or (axes and _ONNX_CODES.fullmatch(leaf)) else Role.INDEX
    if len(tensor.shape) > 0 and (_ADAPTER_A.search(pattern.lower()) or _ADAPTER_B.search(pattern.lower())):
        if _BIAS_LEAF.fullmatch(leaf) and len(tensor.shape) == 1:
            return Role.BIAS
        return Role.ADAPTER_A if _ADAPTER_A.search(pattern.lower()) else Role.ADAPTER_B
    module = module_of(pattern)
    if len(tensor.shape) >= 2 and tensor.count != 1 and len(tensor.shape) < 4 and _names_a_table(module):
        return Role.EMBEDDING if len(axes) > 1 or len(tensor.shape) == 2 else Role.VECTOR
    if len(axes) > 1:
        return Role.MATRIX
    if _BIAS_LEAF.fullmatch(leaf) and tensor.shape:
        return Role.BIAS
    if not axes:
        return Role.CONSTANT
    return Role.NORM_GAIN if len(tensor.shape) == 1 and _GAIN_LEAF.fullmatch(leaf) else Role.VECTOR


def _names_a_table(module: str) -> bool:
    return bool(_EMBEDDING.search(module)) and not _NOT_A_TABLE.search(module)


def holds_a_mask(pattern: str, stats: Record) -> bool:
    """Whether the values are only 0 and 1, or 0 and a very negative number, under a name that is not a weight's.

    A causal mask is often stored as `attn.bias`, so its content has to tell it from `c_attn.bias`.
    """
    if leaf_of(pattern) in _WEIGHT_LEAVES or stats["distinct"] > 2 or stats["zeros"] == 0 or stats["count"] < 4:
        return False
    additive = stats["max"] == 0 and (stats["min"] <= _MASKED_OUT or stats["inf"] > 0)
    return bool(additive or (stats["min"], stats["max"]) == (0, 1))


def is_shaped_like_a_mask(tensor: Tensor) -> bool:
    """Whether this is a `bias` of shape [1, 1, n, n], and so a causal mask. For when no value is read."""
    shape = tensor.shape
    return len(shape) == 4 and shape[:3] == (1, 1, shape[3]) and leaf_of(tensor.name) == "bias"
