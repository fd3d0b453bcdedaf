"""llama.cpp's names for the tensors of a decoder, and those that transformers gives them."""

import re
from collections.abc import Iterable

_OUTSIDE_BLOCKS = {
    "token_embd": "embed_tokens wte embed_in word_embeddings embeddings",
    "token_embd_norm": "word_embeddings_layernorm",
    "position_embd": "wpe",
    "output_norm": "norm ln_f final_layer_norm final_layernorm norm_f",
    "output": "lm_head embed_out",
}
_WITHIN_A_BLOCK = {
    "attn_norm": "input_layernorm ln_1 ln_attn",
    "attn_norm_2": "ln_mlp",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj attn.c_attn attention.query_key_value self_attention.query_key_value",
    "attn_output": "self_attn.o_proj self_attn.dense attn.c_proj attention.dense self_attention.dense",
    "attn_q_norm": "self_attn.q_norm self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_norm self_attn.k_layernorm",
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
    "ffn_up": "mlp.up_proj mlp.gate_up_proj mlp.c_fc mlp.fc1 mlp.dense_h_to_4h",
    "ffn_down": "mlp.down_proj mlp.c_proj mlp.fc2 mlp.dense_4h_to_h",
    "ffn_gate_inp": "mlp.gate mlp.router block_sparse_moe.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj mlp.shared_experts.down_proj",
}
"""For each of llama.cpp's modules, its spellings in transformers.

The first that a model has is meant: Llama's `post_attention_layernorm` is its `ffn_norm`, and Gemma 2's is not.
"""

_LLAMA_CPP = re.compile(r"(?:blk\.(?P<block>[0-9]+)\.)?(?P<module>\w+)\.(?P<leaf>weight|bias)")
_TRANSFORMERS = re.compile(
    r"(?:(?:model|language_model|text_model|transformer|gpt_neox)\.)*"
    r"(?:(?:layers|h)\.(?P<block>[0-9]+)\.)?(?P<module>.+)\.(?P<leaf>weight|bias)"
)


def counterparts(names: Iterable[str], others: Iterable[str]) -> dict[str, str]:
    """Maps each of `names` that is llama.cpp's to the one of `others` that it stands for."""
    ours = [found for name in names if (found := _LLAMA_CPP.fullmatch(name))]
    if not any(found["block"] or found["module"] == "token_embd" for found in ours):
        return {}  # `output.weight` alone could be anything
    theirs = {found.groups(): name for name in others if (found := _TRANSFORMERS.fullmatch(name))}
    meant = {}
    for found in ours:
        block, module, leaf = found.groups()
        spellings = (_WITHIN_A_BLOCK if block else _OUTSIDE_BLOCKS).get(module, "").split()
        if other := next(filter(None, (theirs.get((block, spelling, leaf)) for spelling in spellings)), None):
            meant[found.string] = other
    return meant
