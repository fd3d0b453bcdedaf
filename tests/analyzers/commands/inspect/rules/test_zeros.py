import numpy as np
import pytest

import tfdebug

from support import decoder, normal, note, only, problems

UP = "model.layers.{}.mlp.up_proj.weight"
TABLE = "model.embed_tokens.weight"


def fresh():
    return {name: value if value.ndim > 1 else np.ones_like(value) for name, value in decoder().items()}


@pytest.mark.parametrize("build", [decoder, fresh])
@pytest.mark.parametrize("name", [UP.format(0), UP.format(5), TABLE])
def test_a_zeroed_weight(build, name):
    tensors = build()
    tensors[name] *= 0
    assert only(tfdebug.inspect(tensors), "zero-tensor", "error").tensors == [name]


def test_a_wiped_file_is_one_finding():
    only(tfdebug.inspect({name: value * 0 for name, value in decoder().items()}), "zero-tensor", "error")


def test_zero_output_layers_are_normal_only_before_training():
    outputs = {f"model.layers.{block}.self_attn.o_proj.weight": np.zeros((64, 64)) for block in range(6)}
    report = tfdebug.inspect(fresh() | outputs)
    assert problems(report) == []
    assert note(report, "zero-tensor").tensors == list(outputs)
    only(tfdebug.inspect(decoder() | outputs), "zero-tensor", "error")


@pytest.mark.parametrize("build", [decoder, fresh])
@pytest.mark.parametrize(
    "extra",
    [
        {"token_type_embeddings.weight": np.zeros((1, 64)), "pooler.dense.bias": np.zeros(64)},
        {"zero_conv.weight": np.zeros((64, 64, 1, 1)), "zero_conv.bias": np.zeros(64)},
        {f"quantizer.layers.{i}.codebook.embed": np.zeros((128, 64)) for i in range(60)},
    ],
    ids=["unused", "zero-convolution", "codebooks"],
)
def test_zeros_by_design(build, extra):
    assert problems(tfdebug.inspect(build() | extra)) == []


def test_the_last_layer_of_a_fresh_head_may_be_zero():
    head = {f"boxes.layers.{layer}.weight": normal(64, 64, seed=layer) for layer in range(2)}
    assert problems(tfdebug.inspect(fresh() | head | {"boxes.layers.2.weight": np.zeros((4, 64))})) == []


def test_zero_biases_show_a_fresh_model_whose_gains_start_random():
    tensors = {name: value * (0 if "bias" in name or "o_proj" in name else 1) for name, value in decoder().items()}
    assert problems(tfdebug.inspect(tensors)) == []


@pytest.mark.parametrize("start", [0, 1001])
def test_a_hole(start):
    tensors = decoder()
    tensors[UP.format(2)].ravel()[start : start + 8192] = 0
    assert only(tfdebug.inspect(tensors), "zero-run", "warning").evidence["bytes"] == 32768


@pytest.mark.parametrize("share", [0.5, 0.9])
def test_magnitude_pruning(share):
    tensors = decoder()
    for value in tensors.values():
        if value.ndim == 2:
            value[np.abs(value) < np.quantile(np.abs(value), share)] = 0
    report = tfdebug.inspect(tensors)
    assert problems(report) == []
    assert note(report, "sparsity")


def test_pruned_heads():
    tensors = decoder(width=128)
    for part in "qkv":
        tensors[f"model.layers.2.self_attn.{part}_proj.weight"][32:96] = 0
    report = tfdebug.inspect(tensors)
    assert problems(report) == []
    assert note(report, "dead-units").evidence["dead"] == 64
