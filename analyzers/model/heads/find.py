"""Finds the attention layers. The words in a tensor's name say which projection it is."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.config import config_of
from tfdebug.analyzers.model.heads import head_config
from tfdebug.analyzers.model.heads.layout import Latent, Layer, UnknownLayer
from tfdebug.analyzers.model.heads.split import Heads, Matrix, UnknownLayoutError, split_heads
from tfdebug.analyzers.model.matching import canonical_name
from tfdebug.analyzers.model.roles import Role
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.tensor import Tensor

_WORDS = {
    "q": r"query\.proj|q|q_proj|query|q_lin|wq|to_q|attn_q|q_attn|query_proj|linear_q|query_dense",
    "k": r"key\.proj|k|k_proj|key|k_lin|wk|to_k|attn_k|key_proj|linear_k|key_dense",
    "v": r"value\.proj|v|v_proj|value|v_lin|wv|to_v|attn_v|value_proj|linear_v|value_dense",
    "qkv": "w?qkv|qkv_proj|query_key_value|c_attn|in_proj|w_pack|attn_qkv|to_qkv|linear_qkv|att_proj",
    "o": r"o|o_proj|out_proj|out_lin|wo|to_out(\.0)?|attn_output|c_proj|proj|projection|dense|out"
    r"|output(\.dense|\.proj)?|projection_layer|linear_out|linear_proj|attention_output|output_dense|output_proj|post",
    # Latent attention projects down to a short vector, and from that up to the heads.
    "q_down": "q_a_proj|wq_a|attn_q_a",
    "q_up": "q_b_proj|wq_b|attn_q_b",
    "kv_down": "kv_a_proj_with_mqa|wkv_a|attn_kv_a_mqa",
    "kv_up": "kv_b_proj|wkv_b|attn_kv_b",
}
_PROJECTION = re.compile(
    r"(?:(?P<module>.*?)\.)??(?:"
    + "|".join(f"(?P<{part}>{words})" for part, words in _WORDS.items())
    + r")(?:\.linear)?(?P<leaf>[._]weight|\.kernel)(?::0)?",
    re.IGNORECASE,
)
_ATTENTION = re.compile(r"att(n|ention)(\.self)?$", re.IGNORECASE)
_QK_NORMS = ("q_norm", "q_layernorm", "query_layernorm", "norm_q", "q_ln", "attn_q_norm", "query_norm")
_QUERY_LATENT_NORMS = ("q_a_layernorm", "attn_q_a_norm", "q_norm")
_KEY_LATENT_NORMS = ("kv_a_layernorm", "attn_kv_a_norm", "kv_norm")
_PRE_NORMS = ("input_layernorm", "layernorm_before", "attention_norm", "attn_norm", "ln_attn", "norm1")
"""Names that mean the norm before attention. Others, such as `self_attn_layer_norm`, may come before or after."""
_SUBLAYER = re.compile(r".*\.\d+\.layer\.\d+")
"""A block's part that holds only its attention and the `layer_norm` before it."""


def find_layers(checkpoint: Checkpoint, anatomy: Anatomy, heads: int | None = None) -> Iterator[Layer | UnknownLayer]:
    """Finds the attention layers from the headers alone, in natural order. `heads` overrides the config."""
    by_name = {_dotted(tensor.name): tensor for tensor in anatomy.tensors}
    either_way = {each.file.path for each in checkpoint.files if each.format == "onnx"}
    modules: dict[str, dict[str, Matrix]] = defaultdict(dict)
    for index, tensor in enumerate(anatomy.tensors):
        if len(tensor.shape) > 1 and tensor.count and (found := _PROJECTION.fullmatch(_dotted(tensor.name))):
            part = next(part for part in _WORDS if found[part])
            modules[found["module"] or ""].setdefault(part, Matrix(tensor, index, found[part], found["leaf"]))
    parents = {_parent(name) for name, parts in modules.items() if parts.keys() != {"o"}}
    norms = _Norms(by_name)
    for name, own in modules.items():
        if not _is_attention(name, own, parents):
            continue
        lead = own.get("q") or own.get("qkv") or own.get("o") or next(iter(own.values()))
        config = config_of(anatomy.group_of(lead.index).component, checkpoint)
        parts = _with_borrowed_parts(name, modules, config)
        try:
            if any(anatomy.group_of(each.index).role is Role.QUANTIZED for each in parts.values()):
                raise UnknownLayoutError("its weights are quantized codes that were not decoded")
            if f"{name}.lambda_q1" in by_name:
                raise UnknownLayoutError("it is differential attention, whose heads share their values in pairs")
            if "qkv" not in parts and lead.tensor.path in either_way:
                raise UnknownLayoutError(
                    "ONNX stores a matrix either way round; give the weights that it was exported from"
                )
            yield _layer(name, parts, split_heads(name, parts, config, heads), config, norms)
        except UnknownLayoutError as error:
            yield UnknownLayer(name, [each.tensor for each in parts.values()], str(error))


def _with_borrowed_parts(name: str, modules: dict[str, dict[str, Matrix]], config: dict[str, Any]) -> dict[str, Matrix]:
    """Returns a layer's matrices, with an O that lies in its parent module and a K or V that is not its own."""
    parts = modules[name]
    if "o" not in parts and (outer := modules.get(_parent(name), {})).keys() == {"o"}:
        parts = parts | outer
    if lender := head_config.key_value_lender(config, name):  # the layer's own K and V, if it has them, are unused
        parts = {part: each for part, each in parts.items() if part not in ("k", "v")}
        parts |= {part: each for part, each in modules.get(lender, {}).items() if part in ("k", "v")}
    if "k" in parts and "v" not in parts and head_config.uses_keys_as_values(config, name):
        parts = parts | {"v": parts["k"]}
    return parts


class _Norms:
    """Finds the norms of attention layers by their names."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors
        # Without `ln_f` at the end, a block's `ln_1` comes after its attention.
        has_final_norm = any(name.endswith("ln_f.weight") for name in tensors)
        self._pre_norms = (*_PRE_NORMS, "ln_1") if has_final_norm else _PRE_NORMS

    def gain(self, scope: str, words: tuple[str, ...], width: int) -> Tensor | None:
        """Returns the gain of a norm of this width, that lies in `scope` under one of these words."""
        found = (self._tensors.get(f"{scope}.{word}.weight") for word in words)
        return next((gain for gain in found if gain and gain.shape == (width,) and not gain.unreadable), None)

    def gain_before(self, layer: str, width: int) -> Tensor | None:
        """Returns the gain of the norm that comes before an attention layer."""
        scopes = layer, _parent(layer), _parent(_parent(layer))
        gains = (
            self.gain(each, ("layer_norm",) if _SUBLAYER.fullmatch(each) else self._pre_norms, width) for each in scopes
        )
        return next(filter(None, gains), None)

    def normalise_queries(self, layer: str, but_for: Tensor | None) -> bool:
        names = (
            *(f"{layer}.{norm}{leaf}" for norm in _QK_NORMS for leaf in (".weight", ".norms.0.weight")),
            f"{layer}.logit_scale",
        )
        return any(self._tensors.get(name, but_for) is not but_for for name in names)


def _layer(name: str, parts: dict[str, Matrix], heads: Heads, config: dict[str, Any], norms: _Norms) -> Layer:
    """Adds to a layer's heads what its norms and the config say."""
    q, k, v, o, layout, rotary_key, unsplit = heads
    fused = parts.get("qkv")
    gain = latent = query_norm = None
    is_torch_module = any(each.leaf == "_weight" for each in parts.values())  # its norm may come before or after
    is_plain = not is_torch_module and head_config.has_plain_pre_norm(config, name)
    if rotary_key:
        gain = norms.gain_before(name, rotary_key.width) if is_plain else None
        latent = Latent(rotary_key, norms.gain(name, _KEY_LATENT_NORMS, k.width) if is_plain else None, gain)
        if "q_up" in parts:
            query_norm = norms.gain(name, _QUERY_LATENT_NORMS, q.width)
            gain = query_norm if is_plain else None
    elif is_plain and q.width == k.width and not head_config.is_cross_attention(name):
        gain = norms.gain_before(name, q.width)
    return Layer(
        name=name or "(model)",
        stack=head_config.stack_of(name),
        q=q,
        k=k,
        v=v,
        o=o,
        layout=layout,
        gain=gain,
        normalises_qk=norms.normalise_queries(name, query_norm) or head_config.normalises_queries(config, name),
        stated_order=head_config.fused_order(config, name, fused.word) if fused else None,
        latent=latent,
        unsplit=unsplit,
        shares_rows=bool(head_config.key_value_lender(config, name)) or ("v" in parts and parts["v"] is parts.get("k")),
    )


def _is_attention(name: str, parts: dict[str, Matrix], parents: set[str]) -> bool:
    """Whether a module is an attention layer.

    That includes one whose inputs are projected in an unknown way, so that it is reported as unread.
    """
    if name.endswith(".linear_attn"):
        return False
    if parts.keys() & {"q", "kv_down"} or (
        "qkv" in parts and parts["qkv"].word + parts["qkv"].leaf != "in_proj.weight"
    ):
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
