"""llama.cpp's names for the tensors of a decoder, and those that transformers gives them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_OUTSIDE_BLOCKS = {
    "token_embd": "embed_tokens wte embed_in word_embeddings embeddings embeddings.word_embeddings",
    "token_embd_norm": "word_embeddings_layernorm embeddings.LayerNorm",
    "token_types": "embeddings.token_type_embeddings",
    "position_embd": "wpe embeddings.position_embeddings",
    "output_norm": "norm ln_f final_layer_norm final_layernorm norm_f",
    "output": "lm_head embed_out",
}
_WITHIN_A_BLOCK = {
    "attn_norm": "input_layernorm ln_1 ln_attn",
    "attn_norm_2": "ln_mlp",
    "attn_q": "self_attn.q_proj attention.self.query",
    "attn_k": "self_attn.k_proj attention.self.key",
    "attn_v": "self_attn.v_proj attention.self.value",
    "attn_qkv": "self_attn.qkv_proj attn.c_attn attention.query_key_value self_attention.query_key_value",
    "attn_output": "self_attn.o_proj self_attn.dense attn.c_proj attention.dense self_attention.dense "
    "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "attn_sinks": "self_attn.sinks",
    "attn_q_norm": "self_attn.q_norm self_attn.q_layernorm self_attn.query_layernorm",
    "attn_k_norm": "self_attn.k_norm self_attn.k_layernorm self_attn.key_layernorm",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_b": "self_attn.kv_b_proj",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "post_attention_norm": "post_self_attn_layernorm post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm post_attention_layernorm ln_2",
    "post_ffw_norm": "post_feedforward_layernorm post_mlp_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj mlp.gate_up_proj mlp.c_fc mlp.fc1 mlp.dense_h_to_4h intermediate.dense",
    "ffn_down": "mlp.down_proj mlp.c_proj mlp.fc2 mlp.dense_4h_to_h output.dense",
    "layer_output_norm": "output.LayerNorm",
    "ffn_gate_inp": "mlp.gate mlp.router block_sparse_moe.gate block_sparse_moe.router.layer",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj mlp.shared_experts.down_proj",
}
"""For each of llama.cpp's modules, its spellings in transformers.

The first that a model has is meant: Llama's `post_attention_layernorm` is its `ffn_norm`, and Gemma 2's is not.
"""

_SPELLINGS = {
    in_a_block: {spelling for spellings in table.values() for spelling in spellings.split()}
    for in_a_block, table in ((True, _WITHIN_A_BLOCK), (False, _OUTSIDE_BLOCKS))
}

_LLAMA_CPP = re.compile(r"(?:blk\.(?P<block>[0-9]+)\.)?(?P<module>\w+)\.(?P<leaf>weight|bias)")
_TRANSFORMERS = re.compile(
    r"(?:(?:model|language_model|text_model|transformer|gpt_neox|bert)\.)*"
    r"(?:(?:layers|h|encoder\.layer)\.(?P<block>[0-9]+)\.)?(?P<module>.+?)(?:[._](?P<leaf>weight|bias))?"
)


class Name(NamedTuple):
    """The parts of a tensor's name."""

    block: str | None
    module: str
    leaf: str


def split_gguf_name(name: str) -> Name | None:
    found = _LLAMA_CPP.fullmatch(name)
    return Name(*found.groups()) if found else None


def split_transformers_name(name: str) -> Name:
    """Splits a name. A parameter that is called neither weight nor bias counts as a module's weight."""
    found = _TRANSFORMERS.fullmatch(name)
    return Name(found["block"], found["module"], found["leaf"] or "weight") if found else Name(None, name, "weight")


def is_gguf_module(name: Name) -> bool:
    """Whether it is one of llama.cpp's modules whose spellings in transformers are known."""
    return name.module in (_WITHIN_A_BLOCK if name.block else _OUTSIDE_BLOCKS)


def is_transformers_module(name: Name) -> bool:
    """Whether it is a module of transformers whose name in llama.cpp is known."""
    return name.module in _SPELLINGS[name.block is not None]


def counterparts(names: Iterable[str], others: Iterable[str]) -> dict[str, str]:
    """Maps each of `names` that is llama.cpp's to the one of `others` that it stands for."""
    ours = {name: found for name in names if (found := split_gguf_name(name))}
    if not any(found.block or found.module == "token_embd" for found in ours.values()):
        return {}  # `output.weight` alone could be anything
    theirs = {split_transformers_name(name): name for name in others}
    meant = {}
    for name, (block, module, leaf) in ours.items():
        spellings = (_WITHIN_A_BLOCK if block else _OUTSIDE_BLOCKS).get(module, "").split()
        if other := next(filter(None, (theirs.get(Name(block, spelling, leaf)) for spelling in spellings)), None):
            meant[name] = other
    return meant
