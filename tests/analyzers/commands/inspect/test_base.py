"""`inspect ADAPTER --base MODEL`."""

import re
import shutil

import numpy as np
import pytest

import tfdebug
from tfdebug.analyzers.model.diffusion_names import flat_name

from support import FIXTURES, cli, decoder, normal, only, problems, save

SHARDED, ADAPTER = FIXTURES / "safetensors/sharded", FIXTURES / "safetensors/adapter"
PEFT = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "task_type": "CAUSAL_LM"}
LLAMA = {"model_type": "llama"}
UP = "model.layers.{}.mlp.up_proj"
SPELLINGS = {
    "peft": ("base_model.model.{}.lora_A.weight", "base_model.model.{}.lora_B.weight"),
    "plain": ("{}.lora_A.weight", "{}.lora_B.weight"),
    "kohya": ("{}.lora_down.weight", "{}.lora_up.weight"),
    "mlx": ("{}.lora_a", "{}.lora_b"),
}


def lora(module=UP, shape=(256, 64), style="peft", blocks=range(2), rank=4):
    tensors = {}
    for block in blocks:
        a, b = normal(rank, shape[1], seed=block), normal(shape[0], rank, seed=block + 10)
        for name, factor in zip(SPELLINGS[style], (a, b), strict=True):
            tensors[name.format(module.format(block))] = factor.T if style == "mlx" else factor
    return tensors


def renamed(tensors, old, new):
    return {re.sub(old, new, name): value for name, value in tensors.items()}


@pytest.fixture
def fit(tmp_path):
    def inspect(adapter, base=None, config=LLAMA, **settings):
        save(tmp_path / "adapter/adapter_model.safetensors", adapter, adapter_config=PEFT | settings)
        return tfdebug.inspect(tmp_path / "adapter", base=save(tmp_path / "base", base or decoder(), config=config))

    return inspect


def cause(report, severity="error"):
    return only(report, "adapter-mismatch", severity).evidence["cause"]


def test_an_adapter_that_peft_made():
    report = tfdebug.inspect(ADAPTER, base=SHARDED)
    assert (report.verdict, report.inputs) == ("pass", [str(ADAPTER), str(SHARDED)])
    assert report.summary.headline.endswith("The adapter fits the base model (8 modules).")


@pytest.mark.parametrize(
    ("adapter", "expected"),
    [
        (lora(shape=(256, 32)), "other width"),
        (lora(shape=(64, 256)), "other width"),
        (lora(blocks=range(4, 8)), "fewer blocks"),
        (lora("blocks.{}.attn.to_q"), "other model"),
        (lora(f"model.{UP}"), "other prefix"),
        (lora("model.language_model.layers.{}.mlp.up_proj"), "other prefix"),
        (lora("layers.{}.mlp.up_proj"), "other prefix"),
    ],
)
def test_the_likely_cause(fit, adapter, expected):
    assert cause(fit(adapter)) == expected


MAGNITUDES = {
    f"base_model.model.{UP.format(block)}.lora_magnitude_vector": normal(256, seed=block) for block in range(2)
}


@pytest.mark.parametrize(
    ("adapter", "settings", "expected"),
    [
        (lora(style="plain"), {}, "no prefix"),
        (lora() | lora(UP.replace("up", "down"), (64, 256)), {"target_modules": ["up_proj"]}, "not targeted"),
        (lora(), {"target_modules": r".*\.(q|v)_proj"}, "not targeted"),
        (lora(), {"target_modules": ["up_proj"], "layers_to_transform": [0]}, "not targeted"),
        (lora(), {"target_modules": ["up_proj"], "exclude_modules": ["1.mlp.up_proj"]}, "not targeted"),
        (lora(), {"r": 8}, "other rank"),
        (lora(), {"use_dora": True}, "other method"),
        (lora() | MAGNITUDES, {}, "other method"),
        (lora() | {"base_model.model.model.layers.0.input_layernorm.weight": normal(128)}, {}, "other width"),
    ],
)
def test_what_peft_would_not_load_does_not_fit(fit, adapter, settings, expected):
    report = fit(adapter, **settings)
    assert cause(report) == expected
    assert "It fits" not in report.summary.headline


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"target_modules": r"model\.layers\.\d+\.mlp\.(up|down)_proj"},
        {"target_modules": r"^(?!.*vision).+[ud]\w+_proj$"},
        {"target_modules": ["mlp.up_proj"], "layers_to_transform": [0, 1]},
        {"r": 8, "rank_pattern": {"u[p]_proj": 4}},
        {"use_dora": True},
    ],
)
def test_a_config_that_covers_its_factors(fit, settings):
    assert problems(fit(lora() | (MAGNITUDES if "use_dora" in settings else {}), **settings)) == []


@pytest.mark.parametrize("wrapper", ["_orig_mod.", "base_model.model."])
def test_a_wrapper_within_the_names(fit, wrapper):
    cause, effect = fit(lora(wrapper + UP)).findings[:2]
    assert (cause.rule, cause.evidence["remove"]) == ("wrapper-prefix", [wrapper])
    assert effect.evidence["cause"] == "other prefix"


def test_only_the_factors_that_do_not_fit_are_named(fit):
    finding = only(fit(lora(blocks=range(5, 7))), "adapter-mismatch", "error")
    assert set(finding.tensors) == set(lora(blocks=[6]))


def test_either_side_may_lack_the_head(fit):
    assert fit(lora(), renamed(decoder(), r"^model\.", "")).verdict == "pass"
    assert fit(lora("layers.{}.mlp.up_proj"), task_type="FEATURE_EXTRACTION").verdict == "pass"


def test_names_that_transformers_changes_as_it_loads(fit):
    vit = {f"vit.encoder.layer.{block}.intermediate.dense.weight": normal(256, 64) for block in range(2)}
    assert fit(lora("vit.layers.{}.mlp.fc1"), vit, {"model_type": "vit"}).verdict == "pass"
    assert cause(fit(lora("vit.layers.{}.mlp.fc1", (128, 64)), vit, {"model_type": "vit"})) == "other width"
    llava = {"model_type": "llava", "text_config": LLAMA}
    adapter = lora("model.language_model.layers.{}.mlp.up_proj")
    assert fit(adapter, renamed(decoder(), "^", "language_model."), llava).verdict == "pass"


def test_a_weight_that_transformers_splits_is_not_checked(fit):
    base = {f"encoder.layers.{block}.attn.Wqkv.weight": normal(192, 64) for block in range(2)}
    report = fit(lora("layers.{}.self_attn.q_proj", (64, 64)), base, {"model_type": "nomic_bert"}, task_type=None)
    assert (problems(report), report.exit_code) == ([], 2)


def test_gpt2_stores_its_weights_transposed(fit):
    base = {f"h.{block}.attn.c_attn.weight": normal(64, 192) for block in range(2)}
    assert fit(lora("transformer.h.{}.attn.c_attn", (192, 64)), base, {"model_type": "gpt2"}).verdict == "pass"


def test_a_tied_head_and_a_larger_vocabulary(fit):
    assert fit(lora("lm_head", (1200, 64), blocks=[0])).verdict == "pass"
    assert cause(fit(lora("lm_head", (1203, 64), blocks=[0])), "warning") == "other vocabulary"
    saved = {"base_model.model.model.embed_tokens.weight": normal(1203, 64)}
    assert cause(fit(lora() | saved), "warning") == "other vocabulary"


@pytest.mark.parametrize("is_stacked", [True, False])
def test_factors_for_all_experts(fit, is_stacked):
    layer, shapes = "model.layers.0.mlp.experts", {"gate_proj": (24, 64), "up_proj": (24, 64), "down_proj": (64, 24)}
    base = {f"{layer}.{expert}.{name}.weight": normal(*shapes[name]) for expert in range(3) for name in shapes}
    if is_stacked:
        base = {f"{layer}.gate_up_proj": normal(3, 48, 64), f"{layer}.down_proj": normal(3, 64, 24)}
    down = lora(layer, (64, 24), blocks=[0], rank=12)
    assert fit(down | lora(f"{layer}.base_layer", (48, 64), blocks=[0], rank=12), base).verdict == "pass"
    assert cause(fit(down | lora(f"{layer}.base_layer", (40, 64), blocks=[0], rank=12), base)) == "other width"
    assert cause(fit(lora(layer, (64, 24), blocks=[0], rank=16), base)) == "other width"


@pytest.mark.parametrize(("inputs", "expected"), [(64, []), (128, [("adapter-mismatch", "error")])])
def test_mlx_on_its_packed_base(tmp_path, inputs, expected):
    parts = {"weight": np.ones((256, 8), np.uint32), "scales": normal(256, 2), "biases": normal(256, 2)}
    base = {f"{UP.format(block)}.{leaf}": value for block in range(2) for leaf, value in parts.items()}
    settings = {"group_size": 32, "bits": 4}
    save(tmp_path / "base", base, config=LLAMA | {"quantization": settings, "quantization_config": settings})
    config = {"lora_parameters": {"rank": 4, "scale": 20.0}}
    save(tmp_path / "mlx/adapters.safetensors", lora(shape=(256, inputs), style="mlx"), adapter_config=config)
    report = tfdebug.inspect(tmp_path / "mlx", base=tmp_path / "base")
    assert (problems(report), report.complete) == (expected, True)


@pytest.mark.parametrize("scheme", ["gptq-4", "awq", "bnb-nf4"])
def test_a_quantized_base_counts_as_it_decodes(scheme):
    base = FIXTURES / "quantized" / scheme
    (row,) = tfdebug.inspect(base).tensors
    module = row.name.removesuffix(".weight")
    assert tfdebug.inspect(lora(module, row.shape, blocks=[0]), base=base).verdict == "pass"
    assert cause(tfdebug.inspect(lora(module, (row.shape[0], 8), blocks=[0]), base=base)) == "other width"


def test_a_base_with_llama_cpps_names():
    base = {f"blk.{block}.ffn_up.weight": normal(256, 64) for block in range(2)}
    assert tfdebug.inspect(lora(), base=base).verdict == "pass"


UNET = "down_blocks.1.attentions.{}.transformer_blocks.0.attn2.to_k"
LDM = "input_blocks.{}.1.transformer_blocks.0.attn2.to_k"
TEXT = "encoder.layers.{}.mlp.fc1"


def diffusion_base(folder, layout):
    text = {f"text_model.{TEXT.format(block)}.weight": normal(40, 32) for block in range(2)}
    if layout == "single file":
        unet = {f"model.diffusion_model.{LDM.format(block)}.weight": normal(16, 32) for block in (4, 5)}
        return save(folder / "sd.safetensors", unet | renamed(text, "^", "cond_stage_model.transformer."))
    unet = {f"{UNET.format(block)}.weight": normal(16, 32) for block in range(2)}
    save(folder / "unet/diffusion_pytorch_model.safetensors", unet, config={"_class_name": "UNet2DConditionModel"})
    save(folder / "text_encoder", text, config={"model_type": "clip_text_model"})
    (folder / "model_index.json").write_text('{"unet": ["diffusers", "U"], "text_encoder": ["transformers", "T"]}')
    return folder


def diffusion_lora(naming, width=32):
    if naming == "diffusers":
        return lora(f"unet.{UNET}", (16, width), "plain") | lora(f"text_encoder.{TEXT}", (40, width), "plain")
    module, blocks = (UNET, (0, 1)) if naming == "kohya" else (LDM, (4, 5))
    unet = lora(f"lora_unet_{module}".replace(".", "_"), (16, width), "kohya", blocks)
    return unet | lora(f"lora_te_text_model_{TEXT}".replace(".", "_"), (40, width), "kohya")


@pytest.mark.parametrize("layout", ["pipeline", "single file"])
@pytest.mark.parametrize("naming", ["diffusers", "kohya", "kohya for SDXL"])
def test_diffusion_names(tmp_path, layout, naming):
    base = diffusion_base(tmp_path, layout)
    assert tfdebug.inspect(diffusion_lora(naming), base=base).verdict == "pass"
    report = tfdebug.inspect(diffusion_lora(naming, width=48), base=base)
    assert (cause(report), len(report.findings[0].tensors)) == ("other width", 8)


def test_a_part_or_a_layout_that_the_base_lacks_is_not_checked(tmp_path):
    base = diffusion_base(tmp_path, "pipeline")
    report = tfdebug.inspect(diffusion_lora("kohya"), base=base / "unet")
    assert (problems(report), report.exit_code) == ([], 2)
    assert "no text_encoder" in report.unread[0]
    other = "lora_unet_double_blocks_{}_img_attn_qkv"
    assert "another layout" in tfdebug.inspect(lora(other, (96, 32), "kohya"), base=base).unread[0]
    assert cause(tfdebug.inspect(lora(other, (300, 100), "kohya"), base=base)) == "other model"


@pytest.mark.parametrize(
    ("original", "diffusers"),
    [
        ("input_blocks.1.0.in_layers.2", "down_blocks.0.resnets.0.conv1"),
        ("input_blocks.3.0.op", "down_blocks.0.downsamplers.0.conv"),
        ("input_blocks.8.1.proj_in", "down_blocks.2.attentions.1.proj_in"),
        ("middle_block.1.proj_out", "mid_block.attentions.0.proj_out"),
        ("middle_block.2.emb_layers.1", "mid_block.resnets.1.time_emb_proj"),
        ("output_blocks.2.1.conv", "up_blocks.0.upsamplers.0.conv"),
        ("output_blocks.5.0.skip_connection", "up_blocks.1.resnets.2.conv_shortcut"),
        ("mid_block.attn1.processor.to_out", "mid_block.attn1.to_out.0"),
    ],
)
def test_the_original_unets_names(original, diffusers):
    assert flat_name(original) == diffusers.replace(".", "_")


def test_an_adapter_that_is_no_lora_is_not_checked(fit):
    report = fit({f"base_model.model.{UP.format(0)}.ia3_l": normal(256, 1)}, peft_type="IA3")
    assert (report.exit_code, report.unread) == (2, ["--base did not check the adapter: it holds no LoRA factors"])


def test_what_is_no_adapter_or_no_whole_base(tmp_path):
    cut = shutil.copytree(SHARDED, tmp_path / "cut")
    min(cut.glob("*.safetensors")).unlink()
    for source, base, said in [
        (SHARDED, SHARDED, "--base is for an adapter"),
        (ADAPTER, ADAPTER, "holds no model"),
        (ADAPTER, min(SHARDED.glob("*.safetensors")), "one part of a model"),
        (ADAPTER, cut, "model-00001"),
        (ADAPTER, tmp_path / "absent", "no such file"),
    ]:
        outcome = cli("inspect", source, "--base", base)
        assert (outcome.code, said in outcome.err) == (2, True), outcome.err


@pytest.mark.parametrize("style", ["peft", "mlx"])
def test_compare_finds_the_same_weights(tmp_path, style):
    base, adapter = decoder(), lora(style=style, blocks=[1])
    a, b = adapter.values()
    name = f"{UP.format(1)}.weight"
    merged = base | {name: base[name] + 2 * (b @ a if style == "peft" else (a @ b).T)}
    save(tmp_path, adapter, adapter_config=PEFT if style == "peft" else {"lora_parameters": {"scale": 2}})
    assert tfdebug.compare(base, merged, adapter=tmp_path).summary.headline.startswith("Merged")
