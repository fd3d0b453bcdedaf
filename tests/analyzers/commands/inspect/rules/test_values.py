import numpy as np
import pytest

import tfdebug

from support import decoder, normal, note, only, problems

UP = "model.layers.{}.mlp.up_proj.weight"
TABLE = "model.embed_tokens.weight"


@pytest.mark.parametrize("block", [0, 3, 5])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("value", "rule"), [(np.nan, "non-finite"), (-np.inf, "non-finite"), (9e3, "outlier-values")])
def test_one_bad_value_is_one_finding(block, dtype, value, rule):
    tensors = {name: weights.astype(dtype) for name, weights in decoder().items()}
    assert problems(tfdebug.inspect(tensors)) == []
    tensors[UP.format(block)][17, 40] = value
    finding = only(tfdebug.inspect(tensors), rule, "error")
    assert finding.tensors == [UP.format(block)]
    assert "[17, 40]" in finding.message


def test_a_diverged_model_is_one_finding():
    tensors = {name: value * np.nan for name, value in decoder().items()}
    assert len(only(tfdebug.inspect(tensors), "non-finite", "error").tensors) == len(tensors)


def test_a_mask_may_hold_minus_infinity_but_not_nan():
    mask = np.triu(np.full((16, 16), -np.inf, np.float32), 1)
    assert problems(tfdebug.inspect(decoder() | {"causal_mask": mask})) == []
    mask[0, 0] = np.nan
    only(tfdebug.inspect(decoder() | {"causal_mask": mask}), "non-finite", "error")


def test_a_burst_of_garbage_is_placed():
    tensors = decoder()
    tensors[UP.format(2)].ravel()[500:518] = np.geomspace(100, 52_000, 18)
    assert only(tfdebug.inspect(tensors), "outlier-values", "error").evidence["flat_offsets"] == [500, 517]


def test_the_bounds_of_a_truncated_normal():
    tensors = decoder()
    tensors[UP.format(2)].ravel()[::3000] = -2
    assert "trunc_normal_" in only(tfdebug.inspect(tensors), "outlier-values", "error").advice


@pytest.mark.parametrize(
    "extra",
    [
        {TABLE: normal(1200, 64, std=10), "model.norm.weight": normal(64, std=30) + 300},
        {f"model.layers.{i}.self_attn.k_proj.bias": normal(64, std=200 if i == 2 else 0.1, seed=i) for i in range(6)},
        {f"model.layers.{i}.attn.bias": np.tri(64, dtype=np.float32)[None, None] for i in range(6)},
        {f"model.layers.{i}.attn.masked_bias": np.array(-1e4, np.float32) for i in range(6)},
        {
            "bn.num_batches_tracked": np.array(10**9),
            "inv_freq": np.geomspace(1, 1e-6, 32),
            "logit_scale": np.array(99.0),
        },
        {"q.qweight": np.arange(4096, dtype=np.int32).reshape(64, 64), "q.g_idx": np.zeros(64, np.int32)},
    ],
    ids=["large-embedding", "key-bias", "causal-masks", "mask-constants", "buffers", "packed-codes"],
)
def test_look_alikes(extra):
    assert problems(tfdebug.inspect(decoder() | extra)) == []


def test_running_statistics():
    variance = np.geomspace(1e-9, 5739, 64)
    tensors = decoder() | {"bn.running_var": variance}
    assert problems(tfdebug.inspect(tensors)) == []
    variance[5] = -0.25
    assert only(tfdebug.inspect(tensors), "negative-variance", "error").evidence["index"] == [5]
    variance[6] = np.nan
    assert "running statistics" in only(tfdebug.inspect(tensors), "non-finite", "error").advice


def test_position_ids_are_judged_by_value():
    ids = np.arange(77.0)[None]
    assert problems(tfdebug.inspect({"position_ids": ids})) == []
    ids[0, 41] = 40.99
    assert only(tfdebug.inspect({"position_ids": ids}), "broken-position-ids", "warning").evidence["index"] == [0, 41]


def test_cast_overflow():
    tensors = decoder() | {"bn.running_var": np.geomspace(1, 1e5, 64)}
    assert problems(tfdebug.inspect(tensors, cast="bfloat16")) == []
    assert only(tfdebug.inspect(tensors, cast="float16"), "cast-overflow", "error").tensors == ["bn.running_var"]


def test_cast_underflow():
    assert note(tfdebug.inspect(decoder(), cast="float8_e4m3fn"), "cast-underflow")
    tensors = {"fc.weight": normal(64, 64, std=1e-10)}
    assert problems(tfdebug.inspect(tensors, cast="bfloat16")) == []
    only(tfdebug.inspect(tensors, cast="float16"), "cast-underflow", "warning")


def test_an_optimizers_moments_are_held_only_to_being_finite():
    moments = {f"state.{index}.exp_avg_sq": normal(64, 64, seed=index) ** 2 * 1e4**index for index in range(6)}
    moments["state.2.exp_avg_sq"][0, 0] *= 1e9
    assert problems(tfdebug.inspect(moments)) == []
    moments["state.3.exp_avg_sq"][1, 1] = np.nan
    only(tfdebug.inspect(moments), "non-finite", "error")
