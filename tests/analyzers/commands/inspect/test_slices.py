"""Layers and experts that lie stacked in one tensor are judged one by one."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import tfdebug

from support import normal, note, only, problems, save

LAYERS, EXPERTS = 6, 5


def gains(*shape):
    return 1 + normal(*shape, std=0.1, seed=9)


def megatron():
    layers = {
        "mlp.linear_fc1.layer_norm_weight": gains(LAYERS, 32),
        "mlp.linear_fc1.bias": normal(LAYERS, 64, seed=1),
        "mlp.linear_fc1.weight": normal(LAYERS, 64, 32, seed=2),
        "mlp.experts.experts.linear_fc2.weight": normal(LAYERS, EXPERTS, 32, 48, seed=3),
    }
    return {f"decoder.layers.{name}": value for name, value in layers.items()} | {
        "decoder.final_layernorm.weight": gains(32)
    }


def megatron_without_norms():
    return {name: value for name, value in megatron().items() if value.ndim > 2}


def flax_scan():
    return {
        "params/ScanBlock_0/LayerNorm_0/scale": gains(LAYERS, 32),
        "params/ScanBlock_0/Dense_0/kernel": normal(LAYERS, 32, 64, seed=1),
    }


def maxtext():
    return {
        "decoder.layers.pre_self_attention_layer_norm.scale": gains(32, LAYERS),
        "decoder.layers.mlp.wi_0.kernel": normal(32, LAYERS, 64, seed=1),
        "decoder.layers.mlp.wo.kernel": normal(64, LAYERS, 32, seed=2),
    }


def fused_experts():
    return {f"model.layers.{n}.mlp.experts.gate_up_proj": normal(EXPERTS, 64, 32, seed=n) for n in range(3)}


SLICES = {
    "Megatron": (megatron, "decoder.layers.mlp.linear_fc1.weight", np.s_[3], "[3]"),
    "Megatron's experts": (megatron, "decoder.layers.mlp.experts.experts.linear_fc2.weight", np.s_[4, 2], "[4, 2]"),
    "Megatron without norms": (megatron_without_norms, "decoder.layers.mlp.linear_fc1.weight", np.s_[3], "[3]"),
    "Flax": (flax_scan, "params/ScanBlock_0/Dense_0/kernel", np.s_[5], "[5]"),
    "MaxText": (maxtext, "decoder.layers.mlp.wi_0.kernel", np.s_[:, 2], "[:, 2]"),
    "fused experts": (fused_experts, "model.layers.1.mlp.experts.gate_up_proj", np.s_[0], "[0]"),
}
each_layout = pytest.mark.parametrize(("make", "name", "place", "index"), SLICES.values(), ids=SLICES)


@pytest.mark.parametrize("make", [megatron, megatron_without_norms, flax_scan, maxtext, fused_experts])
def test_sound_stacks_keep_their_stored_names_and_figures(make):
    weights = make()
    report = tfdebug.inspect(weights)
    assert problems(report) == []
    assert {row.name: row.std for row in report.tensors} == pytest.approx({k: v.std() for k, v in weights.items()})


@each_layout
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("factor", "rule", "severity"),
    [(0, "zero-tensor", "error"), (1000, "scale-outlier", "error"), (1e-3, "scale-outlier", "warning")],
)
def test_one_slice_is_off(make, name, place, index, dtype, factor, rule, severity):
    weights = make()
    weights[name][place] *= factor
    found = only(tfdebug.inspect({key: value.astype(dtype) for key, value in weights.items()}), rule, severity)
    assert found.tensors == [name + index]
    if factor:
        assert found.evidence["rms"] == pytest.approx(np.sqrt(np.square(weights[name][place]).mean()), rel=1e-3)


@each_layout
def test_a_slice_too_small_to_square_is_not_called_zero(make, name, place, index):
    weights = make()
    weights[name][place] *= 1e-28
    assert only(tfdebug.inspect(weights), "scale-outlier", "warning").tensors == [name + index]


@each_layout
def test_a_nan_is_one_finding(make, name, place, index):
    weights = make()
    weights[name][place] = np.nan
    assert only(tfdebug.inspect(weights), "non-finite", "error").tensors == [name]


def test_a_large_zero_slice_is_no_hole_in_the_file_too(tmp_path):
    weights = {f"layers.{n}.experts.down_proj": normal(4, 256, 1100, seed=n) for n in range(2)}
    weights["layers.1.experts.down_proj"][2] = 0
    report = tfdebug.inspect(save(tmp_path, weights))
    assert [(each.rule, each.tensors) for each in report.findings] == [
        ("zero-tensor", ["layers.1.experts.down_proj[2]"])
    ]


def test_a_copied_expert_is_a_warning_and_an_upcycled_layer_a_note():
    weights, name = fused_experts(), "model.layers.1.mlp.experts.gate_up_proj"
    weights[name][3] = weights[name][1]
    assert only(tfdebug.inspect(weights), "duplicate-tensor", "warning").tensors == [f"{name}[1]", f"{name}[3]"]
    weights[name][:] = weights[name][1]
    assert len(note(tfdebug.inspect(weights), "duplicate-tensor").tensors) == EXPERTS


def test_a_stacked_vector_has_its_own_role_and_each_layer_its_rms():
    weights = megatron()
    weights["decoder.layers.mlp.linear_fc1.bias"][2] = 0
    report = tfdebug.inspect(weights)
    groups = {group.group.removeprefix("decoder.layers.mlp."): group for group in report.summary.groups}
    assert report.findings == []
    assert [groups[f"linear_fc1.{leaf}"].role for leaf in ("bias", "layer_norm_weight")] == ["bias", "norm-gain"]
    for name in ("linear_fc1.weight", "experts.experts.linear_fc2.weight"):
        layers = weights[f"decoder.layers.mlp.{name}"].astype(np.float64).reshape(LAYERS, -1)
        assert groups[name].block_rms == pytest.approx(np.sqrt(np.square(layers).mean(axis=1)))


def test_spectrum_takes_the_layers_apart():
    weights, name = flax_scan(), "params/ScanBlock_0/Dense_0/kernel"
    rows = tfdebug.spectrum(weights).matrices
    assert [(row.label, row.block) for row in rows] == [(f"{name}[{layer}]", layer) for layer in range(LAYERS)]
    assert [row.spectral_norm for row in rows] == pytest.approx(np.linalg.norm(weights[name], 2, axis=(1, 2)))


def test_the_filters_of_a_convolution_are_no_layers():
    weights = {f"block.conv{n}.weight": normal(16, 16, 3, 3, seed=n) for n in (1, 2)} | {"block.norm.weight": gains(16)}
    weights["block.conv1.weight"][4] = 0
    assert problems(tfdebug.inspect(weights)) == []


@pytest.mark.parametrize("waived", ["*.linear_fc1.weight", "decoder.layers.mlp.linear_fc1.weight[3]"])
def test_a_waiver_names_the_tensor_or_its_slice(waived):
    weights = megatron()
    weights["decoder.layers.mlp.linear_fc1.weight"][3] = 0
    Path("tfdebug.toml").write_text(f'[[waivers]]\nrule = "zero-tensor"\nreason = "pruned"\ntensors = ["{waived}"]')
    assert tfdebug.inspect(weights).verdict == "pass"


def test_the_experts_of_a_real_module():
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    weights = Qwen3MoeForCausalLM(Qwen3MoeConfig(vocab_size=600, num_experts=8, **sizes)).state_dict()
    assert problems(tfdebug.inspect(weights)) == []
    weights["model.layers.1.mlp.experts.down_proj"][6] = 0
    assert only(tfdebug.inspect(weights), "zero-tensor", "error").tensors == ["model.layers.1.mlp.experts.down_proj[6]"]
