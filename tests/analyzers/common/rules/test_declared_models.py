"""Models whose config or GGUF metadata declares an architecture that the table does not hold."""

import re

import gguf
import numpy as np
import pytest
from format_checks import write_gguf

import tfdebug

from support import FIXTURES, decoder, normal, only, problems, save

CONFIG = {"architectures": ["ZorkForCausalLM"], "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 6}
METADATA = {"block_count": 6, "embedding_length": 64, "feed_forward_length": 256}
METADATA |= {"attention.head_count": 4, "attention.head_count_kv": 4}


def without(tensors, pattern):
    return {name: value for name, value in tensors.items() if not re.search(pattern, name)}


@pytest.fixture
def judge(tmp_path):
    return lambda tensors, **config: tfdebug.inspect(save(tmp_path, tensors, config=CONFIG | config))


@pytest.fixture
def judge_gguf(tmp_path):
    def inspect(tensors, changes=(), kind="model", blocks="blk.", name="test", eos=2):
        def add_metadata(writer):
            writer.add_type(kind)
            writer.add_string("general.architecture", name)
            writer.add_eos_token_id(eos)
            for key, value in (METADATA | dict(changes)).items():
                (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{name}.{key}", value)

        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 6)
        converted = {names.get_name(key, (".weight", ".bias")) or key: value for key, value in tensors.items()}
        converted = {key.replace("blk.", blocks): value for key, value in converted.items()}
        return tfdebug.inspect(write_gguf(tmp_path / "zork.gguf", converted, add_metadata))

    return inspect


@pytest.mark.parametrize("kind", ["o_proj", "down_proj", "up_proj", r"model\.norm"])
def test_a_kind_of_tensor_that_is_gone(judge, judge_gguf, kind):
    tensors = without(decoder(), kind)
    only(judge(tensors), "missing-tensor", "error")
    only(judge_gguf(tensors), "missing-tensor", "error")
    assert problems(tfdebug.inspect(tensors)) == []  # with no config, it may be any part of a model


@pytest.mark.parametrize("kind", ["embed_tokens", "input_layernorm", r"layers\.5"])
def test_what_else_llama_cpp_needs(judge_gguf, kind):
    only(judge_gguf(without(decoder(), kind)), "missing-tensor", "error")
    assert problems(judge_gguf(without(decoder(), kind), kind="adapter")) == []


@pytest.mark.parametrize(
    ("key", "stated"),
    [("block_count", 5), ("feed_forward_length", 512), ("attention.head_count_kv", 2), ("embedding_length", 128)],
)
def test_metadata_counts_as_the_config(judge_gguf, key, stated):
    assert problems(judge_gguf(decoder())) == []
    finding = only(judge_gguf(decoder(), {key: stated}), "config-mismatch", "error")
    assert finding.evidence == {key: {"config": stated, "weights": [METADATA[key]]}}


def test_sizes_that_differ_by_block_are_not_held_against_one(judge_gguf):
    assert problems(judge_gguf(decoder(), {"attention.head_count_kv": [1, 2] * 3})) == []
    assert problems(judge_gguf(decoder(), {"block_count": 7, "nextn_predict_layers": 1})) == []


@pytest.mark.parametrize("kind", ["v_proj", "mlp", "post_attention_layernorm", r"2\.self_attn\.o_proj"])
def test_what_a_plain_transformer_needs_in_gguf(judge_gguf, kind):
    assert problems(judge_gguf(decoder(), name="llama")) == []
    only(judge_gguf(without(decoder(), kind), name="llama"), "missing-tensor", "error")


def test_a_depth_that_counts_passes_through_the_blocks(judge_gguf):
    assert problems(judge_gguf(decoder(), {"block_count": 24})) == []
    only(judge_gguf(decoder(), {"block_count": 24}, name="llama"), "missing-tensor", "error")


def test_a_stop_token_beyond_a_gguf_vocabulary(judge_gguf):
    assert "the metadata" in only(judge_gguf(decoder(), eos=1200), "vocab-mismatch", "warning").message


def test_a_norm_that_is_named_after_the_embedding(judge):
    assert problems(judge(decoder() | {"model.token_embd_norm.weight": 1 + normal(64)})) == []


def test_an_encoder_and_a_draft_model_in_gguf(judge_gguf):
    assert problems(judge_gguf(decoder(), blocks="enc.blk.")) == []
    draft = without(decoder(), r"layers\.[0-4]") | {"blk.5.nextn.eh_proj.weight": normal(64, 128)}
    assert problems(judge_gguf(draft, {"nextn_predict_layers": 1})) == []


def test_common_sizes_are_a_warning(judge):
    finding = only(judge(decoder(), intermediate_size=512), "config-mismatch", "warning")
    assert finding.evidence == {"intermediate_size": {"config": 512, "weights": [256]}}
    assert problems(judge(decoder(), intermediate_size=384, ffn_dim_multiplier=1.0)) == []


def test_a_tower_that_is_declared_and_absent(judge):
    config = {"architectures": ["ZorkForConditionalGeneration"], "vision_config": {"patch_size": 14}}
    only(judge(decoder(), **config), "config-mismatch", "warning")
    assert problems(judge(decoder() | {"visual.proj.weight": normal(64, 48)}, **config)) == []


@pytest.mark.parametrize(("method", "severity"), [("gptq", "error"), ("bitsandbytes", "error"), ("zork", "warning")])
def test_a_quantization_config_over_plain_weights(judge, method, severity):
    only(judge(decoder(), quantization_config={"quant_method": method}), "config-mismatch", severity)


def test_a_config_that_quantizes_only_the_cache(judge):
    settings = {"quant_method": "compressed-tensors", "config_groups": {}, "kv_cache_scheme": {"num_bits": 8}}
    assert problems(judge(decoder(), quantization_config=settings)) == []


def test_quantized_weights_fit_their_config():
    folders = [each.parent for each in (FIXTURES / "quantized").glob("*/config.json")]
    assert len(folders) > 5
    assert [each.name for each in folders if problems(tfdebug.inspect(each))] == []


@pytest.mark.parametrize(
    ("stem", "leaf", "remove"),
    [("base_model.model.", "default.weight", "default."), (2 * "base_model.model.", "weight", "base_model.model.")],
)
def test_names_that_peft_does_not_find(tmp_path, stem, leaf, remove):
    def judge(stem, leaf):
        factors = {f"{stem}q.lora_A.{leaf}": normal(4, 8), f"{stem}q.lora_B.{leaf}": normal(8, 4)}
        config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8}
        return tfdebug.inspect(save(tmp_path / "adapter_model.safetensors", factors, adapter_config=config))

    finding = only(judge(stem, leaf), "wrapper-prefix", "error" if leaf == "weight" else "warning")
    assert finding.evidence["remove"] == [remove]
    assert problems(judge("base_model.model.", "weight")) == []


def scaled(*scales, leaf="input_scale"):
    tensors = decoder()
    for block, scale in enumerate(scales):
        tensors[f"model.layers.{block}.mlp.up_proj.{leaf}"] = np.float32(scale)
    return tensors


def test_activation_scales_that_calibration_missed(judge):
    finding = only(judge(scaled(0.03, 1, 0.2, 1)), "uncalibrated-scale", "warning")
    assert finding.tensors == [f"model.layers.{block}.mlp.up_proj.input_scale" for block in (1, 3)]
    only(judge(scaled(1, 1), quantization_config={"activation_scheme": "static"}), "uncalibrated-scale", "warning")


@pytest.mark.parametrize(
    "tensors", [scaled(0.03, 0.2), scaled(1, 1), scaled(0.25, 1, 2), scaled(0.03, 1, leaf="k_scale")]
)
def test_scales_that_are_calibrated_or_chosen(judge, tensors):
    assert problems(judge(tensors)) == []


def test_one_tower_of_a_model_that_has_two(judge):
    text = {"vocab_size": 1200, "max_position_embeddings": 77, "hidden_size": 48, "num_hidden_layers": 4}
    config = {"architectures": ["ZorkChecker"], "text_config": text, "vision_config": {"hidden_size": 64}}
    tensors = {f"vision_{name}": value for name, value in without(decoder(), "embed_tokens").items()}
    assert problems(judge(tensors, **config)) == []


@pytest.mark.parametrize(("model_type", "found"), [("mask2former", []), ("own", [("missing-tensor", "error")])])
def test_a_depth_that_counts_predictions_is_no_missing_block(model_type, found, tmp_path):
    parts = [f"decoder.layers.{block}.{part}.weight" for block in range(3) for part in ("fc1", "fc2")]
    tensors = {name: normal(16, 16, seed=seed) for seed, name in enumerate(parts)}
    folder = save(tmp_path, tensors, config={"model_type": model_type, "decoder_layers": 4})
    assert problems(tfdebug.inspect(folder)) == found


@pytest.mark.parametrize(("stack", "found"), [("vision_tower.blocks", []), ("layers", [("missing-tensor", "error")])])
def test_a_tower_may_have_its_own_number_of_experts(stack, found, tmp_path):
    tensors = {f"{stack}.{block}.mlp.experts.down_proj": normal(4, 16, 16, seed=block) for block in range(2)}
    folder = save(tmp_path, tensors, config={"model_type": "own", "num_experts": 8})
    assert problems(tfdebug.inspect(folder)) == found


@pytest.mark.parametrize(("key", "found"), [("indexer_types", []), ("layer_types", [("missing-tensor", "warning")])])
def test_a_module_whose_kind_the_config_lists_by_block_may_be_absent(key, found, tmp_path):
    indexers = {f"model.layers.{i}.self_attn.indexer.wk.weight": normal(64, 64, seed=i) for i in (0, 1, 3, 4, 5)}
    folder = save(tmp_path, decoder() | indexers, config={"model_type": "own", key: ["full", "shared"] * 3})
    assert problems(tfdebug.inspect(folder)) == found


def test_the_integer_buffers_of_a_model_that_is_not_yet_quantized_are_zero_by_design():
    buffers = {f"model.layers.{i}.mlp.up_proj.weight_integer": np.zeros((256, 64), np.float32) for i in range(6)}
    assert problems(tfdebug.inspect(decoder() | buffers)) == []
