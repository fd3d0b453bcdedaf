"""What an attention layer's name and the model's config say about its heads."""

import re
from typing import Any

from msgspec import Struct

from tfdebug.analyzers.core.options import FusedOrder
from tfdebug.analyzers.model.config import ModelConfig

_BLOCK = re.compile(r"(?<![^./_])(?<![0-9]\.layer\.)[0-9]+(?![^./])")
"""A number that counts blocks or stages. In `block.3.layer.1`, the last tells the parts of a block apart."""
_CROSS = re.compile(r"cross|enc_?dec|encoder_att|multihead_attn|attn2", re.IGNORECASE)

_COUNT_KEYS = (
    *("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "nhead", "heads"),
    *("attention.head_count", "conf_num_attention_heads", "resampler_n_heads"),
)
_SHARED_KEYS = ("num_key_value_heads", "n_kv_heads", "kv_n_heads", "attention.head_count_kv")
_SIZE_KEYS = ("head_dim", "d_kv", "kv_channels", "attention.key_length")
_OFFSET_GAIN_KEYS = ("hidden_activation", "query_pre_attn_scalar")
_OFFSET_GAIN_FAMILIES = re.compile(
    r".*gemma(?!3n|4).*|nemotron|qwen3_?(next|5).*|qwen4.*|minimax_m3.*|muse_.*|step3p.*|videoprism.*"
)
"""The families whose norms multiply by 1 plus their stored weight."""
_WEIGHTLESS_QK_NORM_FAMILIES = ("nanochat", "muse_glimmer_text", "muse_spark_text")
_POST_NORM_FAMILIES = ("nomic_bert",)
_GATED_FAMILIES = re.compile(r"qwen3_?(next|5).*|qwen4.*")
"""The families in whose Q each head's rows are followed by those of a gate on its output."""
_FUSED_ORDERS: dict[tuple[str, FusedOrder], re.Pattern[str]] = {
    ("qkv_proj", "contiguous"): re.compile(r"phi3(_v)?|phi4(mm|_multimodal)"),
    ("wqkv", "contiguous"): re.compile(r"modernbert.*|nomic_bert|mpt|dbrx"),
    ("attn_qkv", "contiguous"): re.compile(r"phi3|modern-bert"),
    ("qkv", "contiguous"): re.compile(r"qwen[0-9].*|glm4v.*|blip.*|instructblip.*|intern_vit.*"),
    ("c_attn", "interleaved"): re.compile(r"gpt_bigcode"),
    ("query_key_value", "interleaved"): re.compile(r"gpt_neox|bloom|falcon|persimmon"),
    ("in_proj", "interleaved"): re.compile(r"deberta"),
}
"""The families whose code reads a fused matrix of this name in this order."""
_MAIN_TOWERS = ("text_config", "llm_config")
_TOWER_STEM_LENGTH = 3
"""How many letters of a config section's name a module must start with.

Three tie `vision_config` to both `vision_tower` and `visual`.
"""


def stack_of(layer: str) -> str:
    """Returns a layer's name with a star for its block, such as `layers.*.attn`."""
    return _BLOCK.sub("*", layer)


def block_in(layer: str) -> str:
    """Returns the block's number in a layer's name, after its stage's if it has one."""
    return ".".join(_BLOCK.findall(layer))


def is_cross_attention(layer: str) -> bool:
    return bool(_CROSS.search(layer))


class DeclaredHeads(Struct, frozen=True):
    """What the config says about one attention layer's heads; None for what it leaves out."""

    heads: int | None = None
    kv_heads: int | None = None
    head_size: int | None = None


def has_plain_pre_norm(config: dict[str, Any], layer: str) -> bool:
    """Whether a norm that is named as if it came before attention does so, and multiplies by its stored weight."""
    family = _family(config, layer)
    has_key = any(key in section for section in (config, _tower_config(config, [])) for key in _OFFSET_GAIN_KEYS)
    has_key &= not family.startswith("modernbert")  # which has Gemma's key, and plain norms
    comes_after = config.get("prenorm") is False or family in _POST_NORM_FAMILIES
    return not (has_key or comes_after or _OFFSET_GAIN_FAMILIES.fullmatch(family))


def shards_fused_matrix(config: dict[str, Any], layer: str) -> bool:
    """Whether a fused matrix is in neither order, but in four shards that each have a Q, a V and a K."""
    return _family(config, layer) == "codegen"


def gates_queries(config: dict[str, Any], layer: str) -> bool:
    return bool(_GATED_FAMILIES.fullmatch(_family(config, layer)))


def normalises_queries(config: dict[str, Any], layer: str) -> bool:
    """Whether the config asks for a norm on queries and keys, which may have no weights to show it."""
    is_asked_for = config.get("use_qk_norm") is True or _section_of(config, layer).get("use_qk_norm") is True
    return is_asked_for or _family(config, layer) in _WEIGHTLESS_QK_NORM_FAMILIES


def fused_order(config: dict[str, Any], layer: str, word: str) -> FusedOrder | None:
    """Returns the order within a fused matrix called `word`, if the config names a family that is known to fix it."""
    family = _family(config, layer)
    is_in_vision_tower = _section_of(config, layer) is config.get("vision_config")
    if word == "qkv" and is_in_vision_tower and family not in ("", "timm_wrapper") and "auto_map" not in config:
        return "contiguous"  # as in every vision tower that transformers itself implements
    orders = (
        order for (name, order), known in _FUSED_ORDERS.items() if name == word.lower() and known.fullmatch(family)
    )
    return next(orders, None)


def uses_keys_as_values(config: dict[str, Any], layer: str) -> bool:
    """Whether a layer takes K for its V, as Gemma 4's layers of full attention may."""
    section = _section_of(config, layer)
    return section.get("attention_k_eq_v") is True and _layer_type(section, layer) == "full_attention"


def key_value_lender(config: dict[str, Any], layer: str) -> str | None:
    """Returns the name of the layer whose keys and values this one uses, if it is not its own.

    In Gemma 3n and 4, the last layers use those of the last earlier layer of their type.
    """
    section = _section_of(config, layer)
    shared, types, kind = section.get("num_kv_shared_layers"), section.get("layer_types"), _layer_type(section, layer)
    if type(shared) is not int or not isinstance(types, list) or kind is None:
        return None
    own = types[: max(len(types) - shared, 0)]
    if int(block_in(layer)) < len(own):
        return None
    lender = max((block for block, each in enumerate(own) if each == kind), default="none")
    return _BLOCK.sub(str(lender), layer)


def _layer_type(section: dict[str, Any], layer: str) -> object:
    types, block = section.get("layer_types"), _block_number(layer)
    return types[block] if isinstance(types, list) and block is not None and block < len(types) else None


def _block_number(layer: str) -> int | None:
    return int(block) if re.fullmatch("[0-9]{1,9}", block := block_in(layer)) else None


def _family(config: dict[str, Any], layer: str) -> str:
    """Returns the `model_type` of a layer's tower, or of the whole model, or else a GGUF file's architecture."""
    names = (
        _section_of(config, layer).get("model_type"),
        config.get("model_type"),
        ModelConfig(config).gguf_architecture,
    )
    return next((name for name in names if name and isinstance(name, str)), "")


def _section_of(config: dict[str, Any], layer: str) -> dict[str, Any]:
    """Returns the settings of a layer's tower, with those that Gemma 4 changes for single layers."""
    section = _tower_config(config, layer.lower().split("."))
    if isinstance(by_block := section.get("per_layer_config"), dict):
        own = (each for key, each in by_block.items() if str(key).lstrip("0") == str(_block_number(layer)).lstrip("0"))
        return section | next((each for each in own if isinstance(each, dict)), {})
    if "global_head_dim" in section and _layer_type(section, layer) == "full_attention":
        kv_heads = section.get("num_global_key_value_heads") if section.get("attention_k_eq_v") else None
        return (
            section | {"head_dim": section["global_head_dim"]} | ({"num_key_value_heads": kv_heads} if kv_heads else {})
        )
    return section


def declared_heads(config: dict[str, Any], layer: str, width: int, query_rows: int | None) -> DeclaredHeads:
    """Returns what the config says about a layer's heads.

    That is nothing, if the section that would apply describes a stack of another width.
    """
    parts = layer.lower().split(".")
    section = _section_of(config, layer)
    own = ModelConfig({key: value for key, value in section.items() if not isinstance(value, dict)})
    side = next((side for side in ("decoder", "encoder") if side in parts), None)
    stage = next((int(part) for part in parts if re.fullmatch("[0-9]{1,9}", part)), None)

    def first(*keys: str) -> int | None:
        for value in map(section.get, keys):
            if isinstance(value, list) and stage is not None and stage < len(value) == len(own.stage_depths):
                value = value[stage]
            if type(value) is int and value > 0:
                return value
        return None

    if own.widths and width not in own.widths and not own.stage_depths:
        return DeclaredHeads()
    heads = first(f"{side}_attention_heads", f"{side}_num_attention_heads", *_COUNT_KEYS)
    size = first(*_SIZE_KEYS)
    if heads and query_rows and section.get("pruned_heads"):
        size = size or max(width // heads, 1)
        return DeclaredHeads(heads=query_rows // size, head_size=size)
    return DeclaredHeads(heads=heads, kv_heads=first(*_SHARED_KEYS), head_size=size)


def _tower_config(config: dict[str, Any], parts: list[str]) -> dict[str, Any]:
    """Returns the config's section for the tower (text, vision, encoder and so on) that a name lies in."""
    towers = {
        key: section
        for key, section in config.items()
        if isinstance(section, dict)
        and (key.endswith("_config") or key in ("encoder", "decoder"))
        and not key.startswith(("att", "quant", "per_layer"))
    }
    for place, part in enumerate(parts):
        words = (part, "vision") if part.startswith(("image", "img", "vit")) else (part,)
        if named := [
            each for word in words for key, each in towers.items() if word.startswith(key[:_TOWER_STEM_LENGTH])
        ]:
            return _tower_config(named[0], parts[place + 1 :])
    return next((towers[key] for key in _MAIN_TOWERS if key in towers), config)
