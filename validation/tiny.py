"""Builds a tiny, freshly initialised model of a transformers class, by shrinking its default config."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers

_VOCABULARY = 320
_SIZES = {
    r"vocab_size.*|.*_vocab_size": _VOCABULARY,
    r"hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|embedding_size|word_embed_proj_dim|projection_dim": 64,
    r"intermediate_size(_mlp)?|d_ff|dff|d_inner|n_inner|hidden_dim|.*ffn_dim|ffn_hidden_size": 176,
    r".*_intermediate_size|expert_ffn_hidden_size": 96,
    r"num_(hidden_|encoder_|decoder_)?layers|n_layers?|(en|de)coder_layers|depth": 4,
    r"(num|encoder|decoder)_attention_heads|n_heads?|num_heads": 4,
    r"num_key_value_heads|num_kv_heads": 4,
    r"head_dim|d_kv|d_head|kv_channels|rotary_dim": 16,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": 4,
    r"num_experts_per_tok|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group": 1,
    r"(q|kv)_lora_rank": 32,
    r"max_(position_embeddings|source_positions|target_positions)|n_positions": 128,
}
"""The most that each size of a config may be. Token ids beyond the small vocabulary are moved into it."""
_DERIVED = ("per_layer_config", "stage_names", "out_features", "out_indices")
"""Keys that follow from the depth, and that a config works out again if they are left out."""
_MAX_PARAMETERS = 30_000_000
"""More means that the config has a size which is not shrunk."""


def class_names() -> list[str]:
    lines = Path(__file__).with_name("architectures.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def build(class_name: str, seed: int) -> transformers.PreTrainedModel:
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**_shrunk(model_class.config_class().to_dict()))
    with torch.device("meta"):
        if model_class(config).num_parameters() > _MAX_PARAMETERS:
            raise ValueError(f"{class_name} has a size that is not shrunk")
    torch.manual_seed(seed)
    return model_class(config)


@torch.no_grad()
def add_noise(model: torch.nn.Module) -> None:
    """Moves every parameter a little, as a stand-in for training. Some rules are lenient with a fresh model."""
    for parameter in model.parameters():
        if parameter.numel():
            parameter += torch.randn_like(parameter) * (0.1 * parameter.std(correction=0).item() or 0.01)


def _shrunk(config: dict[str, Any]) -> dict[str, Any]:
    small = {key: _shrunk_value(key, value) for key, value in config.items() if key not in _DERIVED}
    if (config.get("num_key_value_heads") or 0) in range(2, config.get("num_attention_heads") or 0):
        small["num_key_value_heads"] = 2  # grouped queries stay grouped
    depth = config.get("num_hidden_layers")
    for key, value in small.items():
        if isinstance(value, list) and len(value) == depth:  # an item a block: keep the first and the last kinds
            small[key] = (value[:2] + value[-2:])[: small["num_hidden_layers"]]
    return small


def _shrunk_value(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return _shrunk(value) if all(isinstance(each, str) for each in value) else value
    if re.search(r"token_(id|index)$|_index$", key) and isinstance(value, int | list):
        return [_token(each) for each in value] if isinstance(value, list) else _token(value)
    limit = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
    return min(value, limit) if limit and type(value) is int else value


def _token(token: int) -> int:
    return token if token < _VOCABULARY else 3 + token % (_VOCABULARY - 3)
