"""Holds `inspect` against transformers' own loader, on tiny models that are broken in many ways."""

import json
import re
import warnings
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import tfdebug

from support import normal, note, only, problems, save

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 80, "num_hidden_layers": 4, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES |= {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
VISION = {"hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 32}
CLASSES = {
    "LlamaForCausalLM": {},
    "MixtralForCausalLM": {},
    "Phi3ForCausalLM": {},
    "JambaForCausalLM": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "Lfm2ForCausalLM": {"full_attn_idxs": [1, 3], "block_multiple_of": 32},
    "BertForSequenceClassification": {},
    "Gemma3ForConditionalGeneration": {"text_config": SIZES, "vision_config": VISION, "mm_tokens_per_image": 4},
}
LLAMA, GEMMA = "LlamaForCausalLM", "Gemma3ForConditionalGeneration"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Returns the tensors and the config that `save_pretrained` writes."""

    @cache
    def write(name, **more):
        model_class, folder = getattr(transformers, name), tmp_path_factory.mktemp(name)
        known = model_class.config_class().to_dict()
        torch.manual_seed(0)
        sizes = {key: size for key, size in SIZES.items() if key in known} | CLASSES.get(name, {}) | more
        model_class(model_class.config_class(**json.loads(json.dumps(sizes)))).save_pretrained(folder)
        return folder

    def read(name=LLAMA, **more):
        folder = write(name, **more)
        return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())

    return read


@pytest.fixture
def judge(tmp_path):
    return lambda tensors, config, **more: tfdebug.inspect(save(tmp_path, tensors, config=config | more))


def loads_whole(name, folder):
    with warnings.catch_warnings(action="ignore"):
        try:
            _, faults = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
        except Exception:
            return False
    return not any(faults.values())


def dropped(tensors, pattern):
    return {name: value for name, value in tensors.items() if not re.search(pattern, name)}


def renamed(tensors, pattern, replacement):
    return {re.sub(pattern, replacement, name): value for name, value in tensors.items()}


def resized(config, key, factor):
    config = json.loads(json.dumps(config))
    section = config.get("text_config", config)
    if key in section:
        section[key] = int(section[key] * factor)
    if key == "num_hidden_layers" and "layer_types" in section:
        section["layer_types"] = (section["layer_types"] * 2)[: section[key]]
    return config


BREAKS = {
    "no output projections": lambda t, c: (dropped(t, r"o_proj|out_proj|attention\.output\.dense"), c),
    "no final norm": lambda t, c: (dropped(t, r"model\.(norm|final_layernorm|embedding_norm)\."), c),
    "no head": lambda t, c: (dropped(t, r"lm_head|classifier"), c),
    "a script's prefix": lambda t, c: (renamed(t, "^", "student.net."), c),
    "another name": lambda t, c: (renamed(t, r"self_attn\.|attention\.", "attn."), c),
    "twice the width": lambda t, c: (t, resized(c, "hidden_size", 2)),
    "twice the key heads": lambda t, c: (t, resized(c, "num_key_value_heads", 2)),
    "more blocks": lambda t, c: (t, resized(c, "num_hidden_layers", 1.5)),
    "fewer blocks": lambda t, c: (t, resized(c, "num_hidden_layers", 0.75)),
}


@pytest.mark.parametrize("name", CLASSES)
def test_a_fresh_model_passes_and_is_checked(saved, judge, name):
    report = judge(*saved(name))
    assert report.verdict == "pass"
    assert "config-mismatch" not in [each.check for each in report.skipped]


@pytest.mark.parametrize("fault", BREAKS)
@pytest.mark.parametrize("name", CLASSES)
def test_the_verdict_is_the_loaders(saved, judge, tmp_path, name, fault):
    report = judge(*BREAKS[fault](*saved(name)))
    assert [severity for _, severity in problems(report)] == ([] if loads_whole(name, tmp_path) else ["error"])


@pytest.mark.parametrize(
    ("name", "key", "stated"),
    [
        (LLAMA, "hidden_size", 64),
        (LLAMA, "intermediate_size", 160),
        (LLAMA, "num_attention_heads", 8),
        (LLAMA, "num_key_value_heads", 1),
        (LLAMA, "num_hidden_layers", 3),
        ("Phi3ForCausalLM", "num_key_value_heads", 4),
        ("MixtralForCausalLM", "num_local_experts", 2),
    ],
)
def test_the_wrong_key_is_named_with_its_right_value(saved, judge, tmp_path, name, key, stated):
    finding = only(judge(*saved(name), **{key: stated}), "config-mismatch", "error")
    assert finding.evidence == {key: {"config": stated, "weights": [SIZES[key]]}}
    assert [each.key for each in tfdebug.architecture(tmp_path).config_checks if not each.agrees] == [key]


def test_an_old_config_derives_the_sizes_that_it_leaves_out(saved, judge):
    tensors, config = saved()
    del config["head_dim"]
    assert problems(judge(tensors, config)) == []
    only(judge(tensors, config, num_key_value_heads=4), "config-mismatch", "error")


def test_absent_tensors_are_named_as_the_file_would(saved, judge):
    tensors, config = saved()
    kept = dropped(tensors, r"o_proj|model\.norm|lm_head")
    assert set(only(judge(kept, config), "missing-tensor", "error").tensors) == tensors.keys() - kept.keys()


def test_a_likely_rename(saved, judge):
    tensors, config = saved()
    finding = only(judge(renamed(tensors, "o_proj", "wo"), config), "missing-tensor", "error")
    assert finding.evidence["found_instead"] == "model.layers.0.self_attn.wo.weight"


def test_names_of_another_framework_are_one_finding(saved, judge):
    tensors, config = saved()
    finding = only(judge(renamed(tensors, r"\.", "_"), config), "missing-tensor", "error")
    assert finding.message.startswith("None of the tensors")


def test_a_switch_demands_its_tensors(saved, judge):
    assert len(only(judge(*saved(), mlp_bias=True), "missing-tensor", "error").tensors) == 4 * 3
    assert problems(judge(*saved(mlp_bias=True))) == []


def test_a_head_is_needed_unless_it_is_tied(saved, judge):
    tensors, config = saved()
    assert problems(judge(dropped(tensors, "lm_head"), config, tie_word_embeddings=True)) == []
    del config["tie_word_embeddings"]
    assert only(judge(dropped(tensors, "lm_head"), config), "missing-tensor", "error").tensors == ["lm_head.weight"]


def test_a_tower_that_is_gone_is_one_finding(saved, judge):
    tensors, config = saved(GEMMA)
    finding = only(judge(dropped(tensors, "vision_tower"), config), "missing-tensor", "error")
    assert "vision_config.num_hidden_layers" in finding.message


@pytest.mark.parametrize(
    ("name", "pattern", "replacement"),
    [
        (LLAMA, r"^model\.", ""),
        (GEMMA, r"^vision_tower\.", "vision_tower.vision_model."),
        (GEMMA, r"^language_model\.model\.", "model.language_model."),
        ("BertForSequenceClassification", r"LayerNorm\.weight", "LayerNorm.gamma"),
    ],
)
def test_spellings_that_the_loader_takes(saved, judge, tmp_path, name, pattern, replacement):
    tensors, config = saved(name)
    assert problems(judge(renamed(tensors, pattern, replacement), config)) == []
    assert loads_whole(name, tmp_path)


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "remove"),
    [
        (LLAMA, "^", "_orig_mod.", "_orig_mod."),
        (LLAMA, "^", "student.net.", "student.net."),
        (LLAMA, r"^lm_head\.", "lm_head.modules_to_save.default.", "modules_to_save."),
        (GEMMA, r"^language_model\.model\.", "model." + 3 * "language_model.", "language_model."),
    ],
)
def test_a_wrapper_that_hides_names_is_an_error(saved, judge, name, pattern, replacement, remove):
    tensors, config = saved(name)
    finding = only(judge(renamed(tensors, pattern, replacement), config), "wrapper-prefix", "error")
    assert finding.evidence["remove"][0] == remove


def test_blocks_of_another_width(saved, judge):
    tensors, config = saved()
    wide = {name: value for name, value in saved(hidden_size=48)[0].items() if re.search(r"layers\.[23]", name)}
    finding = only(judge(tensors | wide, config), "shape-mismatch", "error")
    assert (set(finding.tensors), "blocks 2 and 3" in finding.message) == (wide.keys(), True)


def test_a_table_that_was_padded_without_its_config(saved, judge):
    assert "set vocab_size to 96" in only(judge(*saved(), vocab_size=80), "vocab-mismatch", "error").advice


def test_a_pooler_and_a_pretraining_head_are_optional(saved, judge):
    tensors, config = saved("BertForMaskedLM")
    assert problems(judge(dropped(tensors, r"^cls\."), config)) == []
    only(judge(dropped(tensors, r"transform\.dense"), config), "missing-tensor", "error")
    tensors, config = saved("BertModel")
    assert problems(judge(dropped(tensors, "pooler"), config)) == []


def test_layers_for_multi_token_prediction(saved, judge):
    tensors, config = saved()
    assert "multi-token" in note(judge(tensors, config, num_nextn_predict_layers=1), "config-mismatch").message
    tensors["model.layers.3.eh_proj.weight"] = normal(32, 64)
    report = judge(tensors, config, num_hidden_layers=3, num_nextn_predict_layers=1)
    assert (report.verdict, "config-mismatch" in [each.rule for each in report.findings]) == ("pass", False)


@pytest.mark.parametrize(
    "change", [{"auto_map": {"AutoModel": "own.Model"}}, {"architectures": ["Zork"]}, {"model_type": "zork"}]
)
def test_other_code_may_use_other_names_and_is_said_to_be_unchecked(saved, judge, change):
    tensors, config = saved()
    report = judge(renamed(tensors, "o_proj", "wo"), config | change)
    assert (problems(report), [each.check for each in report.skipped].count("config-mismatch")) == ([], 1)


def test_a_file_that_the_library_would_not_load_may_be_any_part(saved, tmp_path):
    tensors, config = saved()
    save(tmp_path / "consolidated.safetensors", renamed(tensors, "o_proj", "wo"), config=config)
    assert problems(tfdebug.inspect(tmp_path)) == []


@pytest.mark.parametrize("value", [0, -1, 2**40, 10**6, "4", None, [4], {"a": 1}, 4.0, True])
@pytest.mark.parametrize("key", ["num_hidden_layers", "num_attention_heads", "model_type", "architectures"])
def test_any_value_in_a_config_gives_a_report(saved, judge, key, value):
    tensors, config = saved()
    del config["head_dim"]
    assert judge(tensors, config | {key: value}).complete


def test_an_embedding_model_needs_no_head(saved, judge, tmp_path):
    tensors, config = saved()
    base = renamed(dropped(tensors, "lm_head"), r"^model\.", "")
    only(judge(base, config), "missing-tensor", "error")
    (tmp_path / "modules.json").write_text("[]")
    assert problems(judge(base, config)) == []


def test_codes_stand_for_their_weights(saved, judge):
    tensors, config = saved()
    packed = renamed(tensors, r"_proj\.weight", "_proj.trellis")
    packed |= {name: np.ones((4, 4, 8), np.int16) for name in packed if name.endswith("trellis")}
    settings = {"quant_method": "exl3"}
    assert problems(judge(packed, config, quantization_config=settings)) == []
    only(judge(dropped(packed, "o_proj"), config, quantization_config=settings), "missing-tensor", "error")


def test_a_model_type_alone_declares_the_base_model(saved, judge):
    tensors, config = saved()
    del config["architectures"]
    assert problems(judge(tensors, config)) == []
    only(judge(dropped(tensors, "o_proj"), config), "missing-tensor", "error")


def test_experts_after_the_first(saved, judge):
    tensors, config = saved("MixtralForCausalLM")
    second = {name: value for name, value in tensors.items() if "experts.2." in name}
    only(judge(tensors | {name: np.tile(each, 2) for name, each in second.items()}, config), "shape-mismatch", "error")
    only(judge(tensors | renamed(second, r"experts\.2", "experts.4"), config), "config-mismatch", "error")
    only(judge(dropped(tensors, r"1\.block_sparse_moe\.experts\.2\.w2"), config), "missing-tensor", "error")


def test_weights_that_a_loader_would_drop(saved, judge):
    tensors, config = saved(attention_bias=True)
    assert len(only(judge(tensors, config, attention_bias=False), "config-mismatch", "error").tensors) == 4 * 4
    stem = "model.layers.0.mlp.up_proj.lora_"
    factors = {f"{stem}A.weight": normal(4, 32), f"{stem}B.weight": normal(80, 4)}
    assert only(judge(tensors | factors, config), "config-mismatch", "error").tensors == list(factors)


@pytest.mark.parametrize(("name", "shape"), [("bert.embeddings.LayerNorm.weight", (1, 32)), ("classifier.bias", (3,))])
def test_another_rank_or_a_bias_of_another_length(saved, judge, name, shape):
    tensors, config = saved("BertForSequenceClassification")
    assert only(judge(tensors | {name: 1 + normal(*shape)}, config), "config-mismatch", "error").tensors == [name]


def test_a_classifier_for_other_labels(saved, judge):
    report = judge(*saved("BertForSequenceClassification"), id2label=dict(enumerate("abc")))
    assert only(report, "config-mismatch", "error").evidence == {"num_labels": {"config": 3, "weights": [2]}}
