"""What an attention layer's name and the model's config say about its heads."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from tfdebug.analyzers.model.config import ModelConfig

_BLOCK = re.compile(r"(?<![^./_])(?<![0-9]\.layer\.)[0-9]+(?![^./])")
"""A number that counts blocks or stages. In `block.3.layer.1`, the last tells the parts of a block apart."""
_CROSS = re.compile(r"cross|enc_?dec|encoder_att|multihead_attn|attn2", re.IGNORECASE)

_COUNT_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "nhead", "heads")
_SHARED_KEYS = ("num_key_value_heads", "n_kv_heads", "kv_n_heads")
_SIZE_KEYS = ("head_dim", "d_kv", "kv_channels")
_GGUF_KEYS = {"head_count": "num_heads", "head_count_kv": "n_kv_heads", "key_length": "head_dim"}
_OFFSET_GAIN_KEYS = ("hidden_activation", "query_pre_attn_scalar")
_MAIN_TOWERS = ("text_config", "llm_config")
_STEM = 3
"""So many letters tie `vision_config` to both `vision_tower` and `visual`."""


def stack_of(layer: str) -> str:
    """What it shares with the same layer of the other blocks, such as `layers.*.attn`."""
    return _BLOCK.sub("*", layer)


def block_in(layer: str) -> str:
    """Its block's number, after its stage's if it has one."""
    return ".".join(_BLOCK.findall(layer))


def is_cross_attention(layer: str) -> bool:
    return bool(_CROSS.search(layer))


class Declared(Struct, frozen=True):
    heads: int | None = None
    kv_heads: int | None = None
    head_size: int | None = None


def gguf_config(metadata: Mapping[str, str]) -> dict[str, Any]:
    """A GGUF file carries its config within."""
    found = ((key.rpartition(".attention.")[2], value) for key, value in metadata.items())
    return {
        _GGUF_KEYS[key]: int(value) for key, value in found if key in _GGUF_KEYS and re.fullmatch(r"\d{1,9}", value)
    }


def may_offset_gains(config: dict[str, Any]) -> bool:
    """Whether norms may multiply by 1 plus their stored weight. No key says so, but these come with it."""
    return any(key in section for section in (config, _tower(config, [])) for key in _OFFSET_GAIN_KEYS)


def declared_for(config: dict[str, Any], layer: str, width: int, query_rows: int | None) -> Declared:
    """Nothing, if the section that would apply describes a stack of another width."""
    parts = layer.lower().split(".")
    section = _tower(config, parts)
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
        return Declared()
    heads = first(*(pattern.format(side) for pattern in ("{}_attention_heads", "{}_num_attention_heads")), *_COUNT_KEYS)
    size = first(*_SIZE_KEYS)
    if heads and query_rows and section.get("pruned_heads"):
        size = size or max(width // heads, 1)
        return Declared(query_rows // size, None, size)
    return Declared(heads, first(*_SHARED_KEYS), size)


def _tower(config: dict[str, Any], parts: list[str]) -> dict[str, Any]:
    towers = {
        key: section
        for key, section in config.items()
        if isinstance(section, dict)
        and (key.endswith("_config") or key in ("encoder", "decoder"))
        and not key.startswith(("att", "quant"))
    }
    for place, part in enumerate(parts):
        if named := [section for key, section in towers.items() if part.startswith(key[:_STEM])]:
            return _tower(named[0], parts[place + 1 :])
    return next((towers[key] for key in _MAIN_TOWERS if key in towers), config)
