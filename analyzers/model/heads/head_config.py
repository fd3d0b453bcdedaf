"""What an attention layer's name and the model's config say about its heads."""

import re
from typing import Any

from msgspec import Struct

from tfdebug.analyzers.model.config import ModelConfig

_BLOCK = re.compile(r"(?<![^./_])(?<![0-9]\.layer\.)[0-9]+(?![^./])")
"""A number that counts blocks or stages. In `block.3.layer.1`, the last tells the parts of a block apart."""
_CROSS = re.compile(r"cross|enc_?dec|encoder_att|multihead_attn|attn2", re.IGNORECASE)

_COUNT_KEYS = (
    *("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "nhead", "heads"),
    "attention.head_count",
)
_SHARED_KEYS = ("num_key_value_heads", "n_kv_heads", "kv_n_heads", "attention.head_count_kv")
_SIZE_KEYS = ("head_dim", "d_kv", "kv_channels", "attention.key_length")
_OFFSET_GAIN_KEYS = ("hidden_activation", "query_pre_attn_scalar")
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


def may_offset_gains(config: dict[str, Any]) -> bool:
    """Whether norms may multiply by 1 plus their stored weight. No key says so, but these come with it."""
    return any(key in section for section in (config, _tower_config(config, [])) for key in _OFFSET_GAIN_KEYS)


def declared_heads(config: dict[str, Any], layer: str, width: int, query_rows: int | None) -> DeclaredHeads:
    """Returns what the config says about a layer's heads.

    That is nothing, if the section that would apply describes a stack of another width.
    """
    parts = layer.lower().split(".")
    section = _tower_config(config, parts)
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
        and not key.startswith(("att", "quant"))
    }
    for place, part in enumerate(parts):
        if named := [section for key, section in towers.items() if part.startswith(key[:_TOWER_STEM_LENGTH])]:
            return _tower_config(named[0], parts[place + 1 :])
    return next((towers[key] for key in _MAIN_TOWERS if key in towers), config)
