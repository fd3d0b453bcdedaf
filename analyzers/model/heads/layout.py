"""Finds the attention layers, and where each head's rows lie in their matrices.

The words in a tensor's name say which projection it is. Shapes and the config say how it is cut, and must agree.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from tfdebug.analyzers.core.options import FusedOrder
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.config import config_of
from tfdebug.analyzers.model.heads.head_config import (
    DeclaredHeads,
    declared_heads,
    is_cross_attention,
    may_offset_gains,
    stack_of,
)
from tfdebug.analyzers.model.matching import canonical_name
from tfdebug.analyzers.model.roles import Role
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

_WORDS = {
    "q": "q|q_proj|query|q_lin|wq|to_q|attn_q|q_attn|query_proj|linear_q|query_dense",
    "k": "k|k_proj|key|k_lin|wk|to_k|attn_k|key_proj|linear_k|key_dense",
    "v": "v|v_proj|value|v_lin|wv|to_v|attn_v|value_proj|linear_v|value_dense",
    "qkv": "w?qkv|qkv_proj|query_key_value|c_attn|in_proj|w_pack|attn_qkv|to_qkv|linear_qkv|att_proj",
    "o": r"o|o_proj|out_proj|out_lin|wo|to_out(\.0)?|attn_output|c_proj|proj|projection|dense|out|output(\.dense)?"
    "|linear_out|linear_proj|attention_output|output_dense|output_proj",
}
_PROJECTION = re.compile(
    r"(?:(?P<module>.*?)\.)??(?:"
    + "|".join(f"(?P<{part}>{words})" for part, words in _WORDS.items())
    + r")(?P<leaf>[._]weight|\.kernel)(?::0)?",
    re.IGNORECASE,
)
_ATTENTION = re.compile(r"att(n|ention)(\.self)?$", re.IGNORECASE)
_QK_NORMS = ("q_norm", "q_layernorm", "query_layernorm", "norm_q", "q_ln", "attn_q_norm", "query_norm")
_PRE_NORMS = ("input_layernorm", "layernorm_before", "attention_norm", "attn_norm", "ln_attn", "norm1")
"""Names that mean the norm before attention. Others, such as `self_attn_layer_norm`, may come before or after."""
_SUBLAYER = re.compile(r".*\.\d+\.layer\.\d+")
"""A block's part that holds only its attention and the `layer_norm` before it."""
_MAX_HEADS = 1024
_MAX_HEAD_SIZE = 2048
_CHUNK = 2**21


class Projection(Struct, frozen=True):
    """The heads of Q, K, V or O within a matrix."""

    tensor: Tensor
    """The matrix, seen as two-dimensional."""
    axis: int
    """The axis along which the heads lie."""
    starts: tuple[int, ...]
    """Each head's first index along that axis."""
    size: int

    @property
    def width(self) -> int:
        return self.tensor.shape[1 - self.axis]

    @property
    def lines(self) -> NDArray[np.intp]:
        """For each head, its indices along the axis."""
        return np.add.outer(np.array(self.starts, np.intp), np.arange(self.size))

    def chunks(self, reader: Reader) -> Iterator[tuple[int, NDArray[np.float64]]]:
        """Reads the heads in arrays of heads × size × a slice of the width, each with where its slice starts."""
        low = min(self.starts)
        span = max(self.starts) + self.size - low
        step = max(_CHUNK // span, 1)
        for at in range(0, self.width, step):
            shape = (span, min(step, self.width - at))
            origin = (low, at)
            if self.axis:
                shape, origin = shape[::-1], origin[::-1]
            part = views.window(self.tensor, shape, origin)
            values = reader.values(part, 0, part.count).reshape(part.shape)
            yield at, (values.T if self.axis else values)[self.lines - low]


class Layer(Struct, frozen=True):
    """An attention layer, with its four projections split into heads."""

    name: str
    stack: str
    """Its name with a star for its block."""
    q: Projection
    k: Projection
    v: Projection
    o: Projection
    layout: Literal["separate", "contiguous", "interleaved"] | None
    """How Q, K and V are stored; None while the order within a fused matrix is unknown."""
    gain: Tensor | None
    """The gain of the norm that feeds it, where that is plain from its name."""
    normalises_qk: bool

    @property
    def heads(self) -> int:
        return len(self.q.starts)

    @property
    def kv_of(self) -> NDArray[np.intp]:
        """For each head, the key and value head that it uses."""
        return np.arange(self.heads) // (self.heads // len(self.k.starts))

    @property
    def tensors(self) -> list[Tensor]:
        return list({each.tensor.name: each.tensor for each in (self.q, self.k, self.v, self.o)}.values())

    def in_order(self, order: FusedOrder) -> "Layer":
        """Returns the same fused layer, split in the given order."""
        q, k, v = _split_fused(self.q.tensor, self.q.axis, self.heads, len(self.k.starts), self.q.size, order)
        return structs.replace(self, q=q, k=k, v=v, layout=order)


class UnknownLayer(Struct, frozen=True):
    """An attention layer that could not be split into heads, and why."""

    name: str
    tensors: list[Tensor]
    reason: str


class _Matrix(Struct):
    """A projection's tensor, with the word (`q_proj`) and the ending (`.weight`) that its name matched."""

    tensor: Tensor
    index: int
    word: str
    leaf: str


class _UnknownLayoutError(Exception):
    """A layer cannot be split into heads. The message says why."""


def find_layers(checkpoint: Checkpoint, anatomy: Anatomy, heads: int | None = None) -> Iterator[Layer | UnknownLayer]:
    """Finds the attention layers from the headers alone, in natural order. `heads` overrides the config."""
    by_name = {_dotted(tensor.name): tensor for tensor in anatomy.tensors}
    either_way = {each.file.path for each in checkpoint.files if each.format == "onnx"}
    modules: dict[str, dict[str, _Matrix]] = defaultdict(dict)
    for index, tensor in enumerate(anatomy.tensors):
        if len(tensor.shape) > 1 and tensor.count and (found := _PROJECTION.fullmatch(_dotted(tensor.name))):
            part = next(part for part in _WORDS if found[part])
            modules[found["module"] or ""].setdefault(part, _Matrix(tensor, index, found[part], found["leaf"]))
    parents = {_parent(name) for name, parts in modules.items() if parts.keys() != {"o"}}
    # Without `ln_f` at the end, a block's `ln_1` comes after its attention.
    has_final_norm = any(name.endswith("ln_f.weight") for name in by_name)
    pre_norms = (*_PRE_NORMS, "ln_1") if has_final_norm else _PRE_NORMS
    for name, parts in modules.items():
        if not _is_attention(name, parts, parents):
            continue
        lead = parts.get("q") or parts.get("qkv") or parts["o"]
        if "o" not in parts and (outer := modules.get(_parent(name), {})).keys() == {"o"}:
            parts = parts | outer
        group = anatomy.group_of(lead.index)
        try:
            if any(anatomy.group_of(each.index).role is Role.QUANTIZED for each in parts.values()):
                raise _UnknownLayoutError("its weights are quantized codes that were not decoded")
            if "qkv" not in parts and lead.tensor.path in either_way:
                raise _UnknownLayoutError(
                    "ONNX stores a matrix either way round; give the weights that it was exported from"
                )
            config = config_of(group.component, checkpoint)
            q, k, v, o, layout = _split_heads(name, parts, config, heads)
        except _UnknownLayoutError as error:
            yield UnknownLayer(name, [each.tensor for each in parts.values()], str(error))
            continue
        has_plain_gain = lead.leaf != "_weight" and not is_cross_attention(name) and not may_offset_gains(config)
        gain = _pre_norm_gain(name, by_name, pre_norms, q.width) if has_plain_gain and q.width == k.width else None
        normalises = any(f"{name}.{norm}.weight" in by_name for norm in _QK_NORMS) or f"{name}.logit_scale" in by_name
        normalises |= config.get("use_qk_norm") is True
        yield Layer(
            name=name or "(model)",
            stack=stack_of(name),
            q=q,
            k=k,
            v=v,
            o=o,
            layout=layout,
            gain=gain,
            normalises_qk=normalises,
        )


def _is_attention(name: str, parts: dict[str, _Matrix], parents: set[str]) -> bool:
    """Whether a module is an attention layer.

    That includes one whose inputs are projected in an unknown way, so that it is reported as unread.
    """
    if "q" in parts or ("qkv" in parts and parts["qkv"].word + parts["qkv"].leaf != "in_proj.weight"):
        return True
    return (
        bool(_ATTENTION.search(name))
        and "linear" not in name
        and ("o" in parts or "qkv" in parts)
        and name not in parents
    )


def _dotted(name: str) -> str:
    return canonical_name(name.replace("/", "."))


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _pre_norm_gain(name: str, tensors: dict[str, Tensor], words: tuple[str, ...], width: int) -> Tensor | None:
    """Finds the gain of the norm that comes before this attention layer."""
    for scope in (name, _parent(name), _parent(_parent(name))):
        for word in ("layer_norm",) if _SUBLAYER.fullmatch(scope) else words:
            if (gain := tensors.get(f"{scope}.{word}.weight")) and gain.shape == (width,):
                return None if gain.unreadable else gain
    return None


def _split_heads(
    name: str, parts: dict[str, _Matrix], config: dict[str, Any], given: int | None
) -> tuple[Projection, Projection, Projection, Projection, Literal["separate", "contiguous"] | None]:
    """Splits a layer's matrices into heads, and returns Q, K, V, O and their layout."""
    if "o" not in parts or not ("qkv" in parts or parts.keys() >= {"q", "k", "v"}):
        raise _UnknownLayoutError("it does not have Q, K, V and output matrices under names that tfdebug knows")
    lead = parts.get("q") or parts["qkv"]
    fused = parts.get("qkv")
    # Kernels and Conv1D weights hold inputs first. A fused matrix shows it by being wider than tall.
    is_conv1d = fused is not None and fused.tensor.shape[0] < fused.tensor.shape[1]
    axis = int(lead.leaf == ".kernel" or is_conv1d)
    matrices = {part: _as_matrix(each, is_output=part == "o") for part, each in parts.items()}
    rows = {part: matrix.shape[1 - axis if part == "o" else axis] for part, matrix in matrices.items()}
    declared = declared_heads(config, name, matrices["q" if "q" in parts else "qkv"].shape[1 - axis], rows.get("q"))
    if given or (lead.leaf == ".kernel" and len(lead.tensor.shape) == 3):
        declared = DeclaredHeads(given or lead.tensor.shape[1])
    if not (heads := declared.heads):
        remedy = "restore the config of these weights" if config else "put config.json beside the weights"
        raise _UnknownLayoutError(f"no config gives its number of heads; {remedy}, or give --heads")

    size = rows.get("q", rows["o"]) // heads
    fused_query_rows = 0 if "q" in parts else heads * size
    key_rows = rows["k"] if fused is None else (rows["qkv"] - fused_query_rows) // 2
    kv_heads = key_rows // max(size, 1)
    value_size = rows["o"] // heads
    wanted = {"q": heads * size, "k": kv_heads * size, "v": kv_heads * value_size, "o": heads * value_size}
    wanted["qkv"] = wanted["k"] + wanted["v"] + fused_query_rows
    agrees = declared.head_size in (None, size) and declared.kv_heads in (None, kv_heads)
    if min(size, value_size, kv_heads) < 1 or heads % kv_heads or not agrees or any(rows[p] != wanted[p] for p in rows):
        shapes = ", ".join(f"{part.upper()} {'×'.join(map(str, each.shape))}" for part, each in matrices.items())
        raise _UnknownLayoutError(f"its shapes ({shapes}) do not fit {heads:,} heads; --heads gives another number")
    if heads > _MAX_HEADS or max(size, value_size) > _MAX_HEAD_SIZE:
        raise _UnknownLayoutError(f"it is past the limit of {_MAX_HEADS:,} heads of size {_MAX_HEAD_SIZE:,}")

    o = _consecutive_heads(matrices["o"], 1 - axis, heads, value_size)
    if fused is None:
        q = _consecutive_heads(matrices["q"], axis, heads, size)
        k = _consecutive_heads(matrices["k"], axis, kv_heads, size)
        return q, k, _consecutive_heads(matrices["v"], axis, kv_heads, value_size), o, "separate"
    # nn.MultiheadAttention and Conv1D's c_attn fix the order, and with one key head both orders are the same.
    # So does nanoGPT's c_attn, whose settings are known by their `block_size`.
    is_gpt2 = fused.word == "c_attn" and (is_conv1d or "block_size" in config)
    is_fixed = fused.leaf == "_weight" or is_gpt2 or kv_heads == 1
    if "q" not in parts:
        q, k, v = _split_fused(matrices["qkv"], axis, heads, kv_heads, size, "contiguous")
        return q, k, v, o, "contiguous" if is_fixed else None
    if not is_fixed:
        raise _UnknownLayoutError("its keys and values are fused in an order that the files do not give")
    k, v = (_consecutive_heads(matrices["qkv"], axis, kv_heads, size, first) for first in (0, key_rows))
    return _consecutive_heads(matrices["q"], axis, heads, size), k, v, o, "contiguous"


def _as_matrix(matrix: _Matrix, *, is_output: bool) -> Tensor:
    """Returns a two-dimensional view. A kernel may have an axis for heads, or be that of a 1×1 convolution."""
    tensor, shape = matrix.tensor, matrix.tensor.shape
    is_kernel = matrix.leaf == ".kernel"
    has_head_axis = is_kernel and len(shape) == 3
    is_pointwise = not is_kernel and all(size == 1 for size in shape[2:])
    if len(shape) > 2 and not (has_head_axis or is_pointwise):
        raise _UnknownLayoutError(f"{tensor.name} is not a matrix")
    rows = shape[0] * shape[1] if is_output and has_head_axis else shape[0]
    flat = (rows, tensor.count // rows)
    return structs.replace(tensor, shape=flat) if tensor.unreadable or flat == shape else views.reshaped(tensor, flat)


def _consecutive_heads(tensor: Tensor, axis: int, count: int, size: int, first: int = 0) -> Projection:
    return Projection(tensor, axis, tuple(range(first, first + count * size, size)), size)


def _split_fused(
    tensor: Tensor, axis: int, heads: int, kv_heads: int, size: int, order: FusedOrder
) -> tuple[Projection, Projection, Projection]:
    places = np.arange(heads + 2 * kv_heads) * size
    if order == "contiguous":
        starts = np.split(places, [heads, heads + kv_heads])
    else:
        groups = places.reshape(kv_heads, -1)
        starts = [groups[:, :-2].ravel(), groups[:, -2], groups[:, -1]]
    q, k, v = (Projection(tensor, axis, tuple(each.tolist()), size) for each in starts)
    return q, k, v
