import gguf
import pytest

from tfdebug.analyzers.model.llama_cpp import counterparts

ATTENTION = "input_layernorm self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj"
LLAMA = f"{ATTENTION} post_attention_layernorm mlp.gate_proj mlp.up_proj mlp.down_proj"
OUTSIDE = "model.embed_tokens model.norm lm_head"


@pytest.mark.parametrize(
    ("family", "outside", "stack", "block"),
    [
        ("LLAMA", OUTSIDE, "model.layers", LLAMA),
        ("QWEN3", OUTSIDE, "model.layers", f"{LLAMA} self_attn.q_norm self_attn.k_norm"),
        ("GEMMA2", "model.norm", "model.layers", f"{LLAMA} pre_feedforward_layernorm post_feedforward_layernorm"),
        ("OLMO2", OUTSIDE, "model.layers", "post_attention_layernorm post_feedforward_layernorm mlp.up_proj"),
        ("GLM4", OUTSIDE, "model.layers", "post_attention_layernorm post_self_attn_layernorm post_mlp_layernorm"),
        ("PHI2", "model.final_layernorm", "model.layers", "self_attn.dense mlp.fc1 mlp.fc2"),
        ("PHI3", OUTSIDE, "model.layers", "self_attn.qkv_proj mlp.gate_up_proj mlp.down_proj"),
        ("QWEN2MOE", OUTSIDE, "model.layers", "mlp.gate mlp.shared_expert_gate mlp.shared_expert.up_proj"),
        ("DEEPSEEK2", OUTSIDE, "model.layers", "self_attn.q_a_proj self_attn.kv_b_proj mlp.shared_experts.up_proj"),
        ("GPT2", "transformer.wte transformer.wpe transformer.ln_f", "transformer.h", "ln_1 ln_2 attn.c_attn mlp.c_fc"),
        ("GPTNEOX", "gpt_neox.embed_in embed_out", "gpt_neox.layers", "attention.query_key_value mlp.dense_h_to_4h"),
        ("FALCON", "transformer.word_embeddings", "transformer.h", "self_attention.dense mlp.dense_4h_to_h"),
    ],
)
def test_names_agree_with_the_converters_own_map(family, outside, stack, block):
    names = [f"{module}.weight" for module in outside.split()]
    names += [f"{stack}.{number}.{module}.weight" for number in (0, 11) for module in block.split()]
    convert = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family], 12).get_name
    expected = {convert(name, try_suffixes=(".weight",)): name for name in names}
    assert len(expected) == len(names)
    assert counterparts(expected, names) == expected


def test_a_vision_tower_is_not_taken_for_the_decoder():
    names = ["model.language_model.layers.0.mlp.fc1.weight", "model.vision_tower.layers.0.mlp.fc1.weight"]
    assert counterparts(["blk.0.ffn_up.weight"], names) == {"blk.0.ffn_up.weight": names[0]}


def test_a_lone_output_is_not_llama_cpps():
    assert counterparts(["output.weight"], ["lm_head.weight"]) == {}
