"""Keys that a model reads although its config class does not declare them, on tiny models of transformers."""

import json

import pytest
import torch
import transformers

import tfdebug

from support import only, problems

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 80, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES |= {"num_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
SIZES |= {"shared_expert_intermediate_size": 40}
FAMILIES = ["Qwen2", "Qwen2Moe", "Qwen3Moe", "Glm4Moe", "Phi3", "Granite", "Olmo2", "Cohere", "Starcoder2", "SmolLM3"]
VISION = {"hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture
def write(tmp_path):
    """Saves a model that is built with these further keys, and returns its config."""

    def write(name, **keys):
        model_class = getattr(transformers, name)
        known = model_class.config_class().to_dict()
        torch.manual_seed(0)
        sizes = {key: size for key, size in SIZES.items() if key in known} | keys
        model_class(model_class.config_class(**json.loads(json.dumps(sizes)))).save_pretrained(tmp_path)
        return json.loads((tmp_path / "config.json").read_text())

    return write


@pytest.fixture
def judge(tmp_path):
    def judge(config, **keys):
        (tmp_path / "config.json").write_text(json.dumps(config | keys))
        report = tfdebug.inspect(tmp_path)
        assert "config-mismatch" not in [each.check for each in report.skipped]
        return report

    return judge


@pytest.mark.parametrize("family", FAMILIES)
def test_heads_of_a_stated_size_pass_and_faults_beside_them_are_named(write, judge, family):
    config = write(f"{family}ForCausalLM", head_dim=16)
    assert problems(judge(config)) == []
    feed_forward = "moe_intermediate_size" if "Moe" in family else "intermediate_size"
    for key in ("head_dim", "num_key_value_heads", feed_forward):
        finding = only(judge(config, **{key: 2 * config[key]}), "config-mismatch", "error")
        assert finding.evidence == {key: {"config": 2 * config[key], "weights": [config[key]]}}
    del config["head_dim"]
    only(judge(config), "config-mismatch", "error")


@pytest.mark.parametrize("family", FAMILIES)
def test_without_the_key_heads_share_out_the_width(write, judge, family):
    config = write(f"{family}ForCausalLM")
    assert problems(judge(config)) == []
    assert "num_key_value_heads" in only(judge(config, num_key_value_heads=4), "config-mismatch", "error").evidence
    assert "head_dim" in only(judge(config, head_dim=16), "config-mismatch", "error").evidence


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("Glm4MoeForCausalLM", {"head_dim": 16, "use_qk_norm": True, "attention_bias": True}),
        ("CohereForCausalLM", {"head_dim": 16, "use_qk_norm": True}),
        ("ViTModel", {"head_dim": 16, "image_size": 32}),
        ("DebertaV2ForMaskedLM", {"embedding_size": 16, "type_vocab_size": 2}),
        ("DebertaV2Model", {"attention_head_size": 16, "relative_attention": True, "position_buckets": 8}),
        (
            "InternVLForConditionalGeneration",
            {"text_config": SIZES | {"model_type": "qwen2", "head_dim": 16}, "vision_config": VISION},
        ),
    ],
)
def test_other_keys_switches_and_sections(write, judge, name, keys):
    assert problems(judge(write(name, **keys))) == []


def test_an_older_name_wins_over_the_declared_key_as_in_the_loader(write, judge):
    config = write("BloomForCausalLM")
    assert problems(judge(config, n_embed=32, hidden_size=64)) == []
    assert "n_embed" in only(judge(config, n_embed=64), "config-mismatch", "error").evidence


def test_a_key_that_gives_others_a_new_meaning_voids_them(write, judge):
    heads = {"head_dim": 8, "swa_head_dim": 8, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2}
    config = write("InklingForCausalLM", mlp_layer_types=["dense", "sparse"], **heads)
    del config["moe_intermediate_size"]
    assert problems(judge(config, dense_intermediate_size=80, intermediate_size=24)) == []
    only(judge(config, intermediate_size=24), "config-mismatch", "error")
