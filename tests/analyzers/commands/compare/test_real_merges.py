"""Merges that PEFT and diffusers themselves make, of each kind of adapter, and wrong ones made from those."""

import copy
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import diffusers
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tfdebug

from support import problems

pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 96, "intermediate_size": 48}
SIZES |= {"num_key_value_heads": 1, "head_dim": 16, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
WRONG = ("merge-mismatch", "error")
QV = ["q_proj", "v_proj"]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])


def causal(model_type, **settings):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


class Convolutions(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.line, self.plane = torch.nn.Conv1d(12, 16, 3), torch.nn.Conv2d(12, 16, 3)
        self.point, self.volume = torch.nn.Conv2d(16, 16, 1), torch.nn.Conv3d(6, 16, 2)
        self.attention = torch.nn.MultiheadAttention(16, 2)

    def save_pretrained(self, folder):
        folder.mkdir()
        save_file(self.state_dict(), folder / "model.safetensors")


MODELS = {
    "llama": lambda: causal("llama", attention_bias=True),
    "tied": lambda: causal("llama", tie_word_embeddings=True),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, vocab_size=96, n_positions=8)
    ),
    "qwen": lambda: causal("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16),
    "mixtral": lambda: causal("mixtral", num_local_experts=3),
    "oss": lambda: causal("gpt_oss", num_local_experts=4, num_experts_per_tok=2, intermediate_size=32),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)),
    "convolutions": Convolutions,
}
CONVOLUTIONS = ["line", "plane", "point", "volume"]
KINDS = {
    "patterns": (
        "llama",
        {
            "target_modules": r".*\.[qv]_proj",
            "alpha_pattern": {r"^model\.layers\.[1-9]\d?\.\w+\.q_proj": 3, "proj": 100, r"0\..*_proj": 20},
            "rank_pattern": {"v_pro.": 2},
        },
    ),
    "rslora": ("llama", {"target_modules": QV, "use_rslora": True}),
    "dora": ("llama", {"target_modules": [*QV, "embed_tokens"], "use_dora": True}),
    "lora bias": ("llama", {"target_modules": QV, "lora_bias": True}),
    "all biases": ("llama", {"target_modules": QV, "bias": "all"}),
    "both biases": ("llama", {"target_modules": QV, "bias": "lora_only", "lora_bias": True}),
    "tied biases": ("bert", {"target_modules": ["query"], "bias": "all"}),
    "saved modules": ("llama", {"target_modules": QV, "modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved tied modules": ("tied", {"target_modules": QV, "modules_to_save": ["lm_head", "embed_tokens"]}),
    "embedding and head": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied embedding": ("tied", {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied head": ("tied", {"target_modules": ["lm_head", "q_proj"]}),
    "tokens": ("llama", {"target_modules": QV, "trainable_token_indices": [70, 3]}),
    "tied tokens": ("tied", {"target_modules": QV, "trainable_token_indices": {"embed_tokens": [5, 9]}}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj", "lm_head"]}),
    "conv1d dora": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "convolutions": ("convolutions", {"target_modules": [*CONVOLUTIONS, "attention"]}),
    "convolutions dora": ("convolutions", {"target_modules": CONVOLUTIONS, "use_dora": True}),
    "experts": ("qwen", {"target_modules": QV, "target_parameters": [*STACKS, "mlp.gate.weight"]}),
    "experts by module": ("qwen", {"target_modules": ["gate_proj", "up_proj", "down_proj"], "use_rslora": True}),
    "mixtral": ("mixtral", {"target_modules": [], "target_parameters": STACKS, "alpha_pattern": {"down_proj": 3}}),
    "transposed experts": ("oss", {"target_modules": [], "target_parameters": STACKS}),
}


@dataclass
class Folders:
    base: Path
    adapter: Path
    merged: Path

    def check(self, merged=None):
        return tfdebug.compare(self.base, merged or self.merged, adapter=self.adapter)

    def weights(self):
        """The tensors of the base and of the merge."""
        return [load_file(next(folder.glob("*.safetensors"))) for folder in (self.base, self.merged)]


def folders_in(folder):
    return Folders(folder / "base", folder / "adapter", folder / "merged")


def nudge(model, size=0.02):
    """Stands in for training."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += size * torch.randn_like(parameter)


def merge(folder, model, config, dtype=torch.float32, prepare=lambda adapted: None, **saving):
    torch.manual_seed(0)
    folders, base = folders_in(folder), MODELS[model]().to(dtype)
    base.save_pretrained(folders.base, **saving)
    if isinstance(config, dict):
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8} | copy.deepcopy(config))
    prepare(base)
    adapted = peft.get_peft_model(base, config)
    nudge(adapted)
    adapted.save_pretrained(folders.adapter)
    adapted.merge_and_unload().save_pretrained(folders.merged, **saving)
    return folders


def faults(report):
    return {each.evidence.get("outcome") for each in report.findings if each.rule == "merge-mismatch"}


def assert_merged(report):
    assert [each for each in problems(report) if each[0] != "config-changed"] == [], report.findings
    assert report.complete, report.skipped
    assert report.summary.headline.startswith("Merged:")


def assert_only_the_right_merge_passes(folders):
    assert_merged(folders.check())
    assert "not applied" in faults(folders.check(folders.base))
    base, merged = folders.weights()
    moved = [name for name in merged if name in base and not torch.equal(base[name], merged[name])]
    for times in (0.5, 2):
        wrong = {name: base[name].float().lerp(merged[name].float(), times).to(base[name].dtype) for name in moved}
        findings = folders.check(merged | wrong).findings
        named = {name for each in findings if (each.rule, each.severity) == WRONG for name in each.tensors}
        assert named == set(moved), times


def assert_spectrum_is_of_the_change(folders):
    """Holds the size of all updates together against that of the change in the matrices."""
    base, merged = folders.weights()
    change = sum(float((merged[name] - old).double().square().sum()) for name, old in base.items() if old.ndim > 1)
    report = tfdebug.spectrum(folders.adapter, base=folders.base)
    rows = [row for row in report.updates if row.lora_rank]
    assert sum(row.frobenius_norm**2 for row in rows) == pytest.approx(change, rel=1e-4)
    assert all(row.relative_l2 for row in rows)


@DTYPES
@pytest.mark.parametrize("kind", KINDS)
def test_pefts_merge(tmp_path, kind, dtype):
    folders = merge(tmp_path, *KINDS[kind], dtype)
    assert_only_the_right_merge_passes(folders)
    assert problems(tfdebug.inspect(folders.adapter, base=folders.base)) == []
    if dtype is torch.float32 and not any(word in kind for word in ("saved", "tokens")):
        assert_spectrum_is_of_the_change(folders)


@pytest.mark.parametrize("kind", ["experts", "mixtral"])
def test_experts_that_are_stored_in_stacks(tmp_path, kind):
    folders = merge(tmp_path, *KINDS[kind], save_original_format=False)
    assert_only_the_right_merge_passes(folders)
    assert_spectrum_is_of_the_change(folders)
    rows = [row for row in tfdebug.spectrum(folders.adapter).updates if row.name.endswith("layers.0.mlp.experts")]
    change = np.subtract(*(each["model.layers.0.mlp.experts.down_proj"].numpy() for each in folders.weights()))
    assert [(row.expert, row.lora_rank) for row in rows] == [(expert, 4) for expert in range(len(change))]
    assert [row.spectral_norm for row in rows] == pytest.approx(np.linalg.norm(change, 2, axis=(1, 2)), rel=1e-4)


def test_modules_of_single_experts_that_peft_merges_into_stacks(tmp_path):
    torch.manual_seed(0)
    folders, base = folders_in(tmp_path), MODELS["qwen"]()
    base.save_pretrained(folders.base, save_original_format=False)
    sizes, factors = {"gate_proj": (16, 32), "up_proj": (16, 32), "down_proj": (32, 16)}, {}
    peft.LoraConfig(r=2, lora_alpha=6, target_modules=list(sizes)).save_pretrained(folders.adapter)
    for block, expert, word in ((block, expert, word) for block in range(2) for expert in range(4) for word in sizes):
        module = f"base_model.model.model.layers.{block}.mlp.experts.{expert}.{word}"
        factors[f"{module}.lora_A.weight"] = 0.1 * torch.randn(2, sizes[word][1])
        factors[f"{module}.lora_B.weight"] = 0.1 * torch.randn(sizes[word][0], 2)
    save_file(factors, folders.adapter / "adapter_model.safetensors")
    merged = peft.PeftModel.from_pretrained(base, folders.adapter).merge_and_unload()
    merged.save_pretrained(folders.merged, save_original_format=False)
    assert_only_the_right_merge_passes(folders)
    assert_spectrum_is_of_the_change(folders)
    assert tfdebug.inspect(folders.adapter, base=folders.base).verdict == "pass"
    without_one = {name: value for name, value in factors.items() if ".experts.2." not in name}
    save_file(without_one, folders.adapter / "adapter_model.safetensors")
    assert faults(folders.check()) == {"different"}


@DTYPES
@pytest.mark.parametrize("is_pruned", [False, True])
def test_adalora(tmp_path, dtype, is_pruned):
    folders = folders_in(tmp_path)
    (base := MODELS["llama"]().to(dtype)).save_pretrained(folders.base)
    config = peft.AdaLoraConfig(init_r=6, target_r=1, lora_alpha=24, target_modules=QV, total_step=10)
    adapted = peft.get_peft_model(copy.deepcopy(base), config)
    adapted.save_pretrained(tmp_path / "untrained")
    nudge(adapted, 0.1)
    if is_pruned:
        names = [name.removeprefix("base_model.model.") for name, _ in adapted.named_parameters() if "lora_E" in name]
        config.rank_pattern = {name: [place < rank for place in range(6)] for rank, name in enumerate(names)}
    adapted.save_pretrained(folders.adapter)
    peft.PeftModel.from_pretrained(base, folders.adapter).merge_and_unload().save_pretrained(folders.merged)
    assert_only_the_right_merge_passes(folders)
    assert problems(tfdebug.inspect(folders.adapter, base=folders.base)) == []
    assert problems(tfdebug.inspect(tmp_path / "untrained")) == [("dead-adapter", "error")]
    if dtype is torch.float32:
        assert_spectrum_is_of_the_change(folders)


@DTYPES
@pytest.mark.parametrize(
    ("kind", "part", "settings", "fault"),
    [
        ("dora", "magnitude", {"use_dora": False}, "no magnitudes"),
        ("lora bias", "lora_B.bias", {"lora_bias": False}, "not applied"),
        ("tokens", "trainable_tokens", {"trainable_token_indices": None}, "not applied"),
    ],
)
def test_a_merge_by_a_tool_that_knows_only_the_factors(tmp_path, dtype, kind, part, settings, fault):
    folders = merge(tmp_path, *KINDS[kind], dtype)
    plain = shutil.copytree(folders.adapter, tmp_path / "plain")
    config, weights = plain / "adapter_config.json", plain / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file({name: value.clone() for name, value in load_file(weights).items() if part not in name}, weights)
    base = transformers.AutoModelForCausalLM.from_pretrained(folders.base)
    assert faults(folders.check(peft.PeftModel.from_pretrained(base, plain).merge_and_unload().state_dict())) == {fault}


@pytest.mark.parametrize("model", ["llama", "tied"])
@pytest.mark.parametrize(
    "settings",
    [
        {"trainable_token_indices": [96, 99]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
    ],
)
def test_a_vocabulary_that_grew(tmp_path, model, settings):
    def grow(base):
        base.name_or_path = base.config._name_or_path = str(tmp_path / "base")
        base.resize_token_embeddings(100, mean_resizing=False)

    folders = merge(tmp_path, model, {"target_modules": QV} | settings, prepare=grow)
    assert_merged(folders.check())
    _, merged = folders.weights()
    merged["model.embed_tokens.weight"][99] += 0.01
    assert folders.check(merged).exit_code


def test_a_table_and_its_tied_head_that_are_both_adapted(tmp_path):
    folders = merge(tmp_path, "tied", {"target_modules": ["lm_head", "embed_tokens"]})
    assert_merged(folders.check())
    assert (faults(report := folders.check(folders.base)), report.complete) == (set(), False)


def test_trainable_tokens_alone(tmp_path):
    assert_only_the_right_merge_passes(merge(tmp_path, "tied", peft.TrainableTokensConfig(token_indices=[4, 2])))


def test_a_classifier_on_a_base_that_has_none(tmp_path):
    folders = folders_in(tmp_path)
    MODELS["tied"]().save_pretrained(folders.base)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folders.base)
    nudge(adapted := peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")))
    adapted.save_pretrained(folders.adapter)
    merged = adapted.merge_and_unload().state_dict()
    assert_merged(folders.check(merged))
    assert faults(folders.check(merged | {"score.weight": -merged["score.weight"]})) == {"different"}


def test_a_trained_head_that_the_merge_lacks(tmp_path):
    folders = merge(tmp_path, "tied", {"target_modules": QV, "modules_to_save": ["lm_head"]})
    assert_merged(folders.check())
    _, merged = folders.weights()
    del merged["lm_head.weight"]
    assert faults(folders.check(merged)) == {"not saved"}


@DTYPES
@pytest.mark.parametrize(
    ("config", "word"),
    [
        ({"target_modules": QV, "init_lora_weights": "pissa_niter_2"}, "PiSSA"),
        ({"target_modules": QV, "init_lora_weights": "olora"}, "OLoRA"),
        ({"target_modules": QV, "kasa_config": peft.KasaConfig()}, "KaSA"),
        (peft.LoHaConfig(target_modules=QV), "LOHA"),
        (peft.IA3Config(target_modules=QV, feedforward_modules=[]), "IA3"),
    ],
)
def test_what_is_not_computed_is_not_checked(tmp_path, dtype, config, word):
    report = merge(tmp_path, "llama", config, dtype).check()
    assert (faults(report), report.exit_code) == (set(), 2)
    assert report.summary.headline.startswith("Merge not checked")
    assert word in report.skipped[0].reason


def test_pissa_is_checked_against_the_base_that_it_left(tmp_path):
    folders = folders_in(tmp_path)
    adapted = peft.get_peft_model(MODELS["llama"](), peft.LoraConfig(target_modules=QV, init_lora_weights="pissa"))
    nudge(adapted)
    adapted.save_pretrained(folders.adapter)
    copy.deepcopy(adapted).unload().save_pretrained(folders.base)
    adapted.merge_and_unload().save_pretrained(folders.merged)
    assert_merged(folders.check())
    assert "PiSSA" in tfdebug.spectrum(folders.adapter).skipped[0].reason


@DTYPES
def test_an_untrained_dora_changes_nothing_and_is_no_failed_merge(tmp_path, dtype):
    folders = folders_in(tmp_path)
    (base := MODELS["llama"]().to(dtype)).save_pretrained(folders.base)
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=QV, use_dora=True))
    adapted.save_pretrained(folders.adapter)
    assert problems(tfdebug.spectrum(folders.adapter, base=folders.base)) == [("dead-adapter", "error")]
    assert WRONG not in problems(folders.check(adapted.merge_and_unload().state_dict()))


@DTYPES
@pytest.mark.parametrize("settings", [{"alpha_pattern": {r"^mid_block\..*to_[qv]": 2}}, {"use_dora": True}])
def test_diffusers_merge(tmp_path, dtype, settings):
    torch.manual_seed(0)
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("UpBlock2D",), "layers_per_block": 1}
    base = diffusers.UNet2DConditionModel(block_out_channels=(16,), norm_num_groups=2, cross_attention_dim=8, **blocks)
    folders, adapted = folders_in(tmp_path), copy.deepcopy(base.to(dtype))
    base.save_pretrained(folders.base)
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["to_q", "to_v", "conv1", "proj_in"], **settings)
    adapted.add_adapter(config)
    nudge(adapted, 0.05)
    diffusers.StableDiffusionPipeline.save_lora_weights(
        folders.adapter, peft.get_peft_model_state_dict(adapted), unet_lora_adapter_metadata=config.to_dict()
    )
    adapted.fuse_lora()
    adapted.unload_lora()
    adapted.save_pretrained(folders.merged)
    assert_only_the_right_merge_passes(folders)
    if dtype is torch.float32:
        assert_spectrum_is_of_the_change(folders)
