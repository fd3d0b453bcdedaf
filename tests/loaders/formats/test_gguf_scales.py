"""The factors that llama.cpp keeps beside a weight."""

import struct

import gguf
import ml_dtypes
import numpy as np
import pytest
from format_checks import check_is_judged_or_declined, mutated, tensors_in, values_of, write_gguf
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

import tfdebug
from tfdebug.loaders.checkpoints.load import load_checkpoint

from support import normal, only, problems

UP, EXPERTS = "blk.0.ffn_up", "blk.0.ffn_down_exps"
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def nvfp4(weight):
    """The blocks of a matrix or a stack as llama.cpp's converter packs them, and a factor for each matrix."""
    factors = np.abs(weight).max(axis=(-2, -1), keepdims=True) / (6 * 448)
    groups = (weight / factors).reshape(-1, 4, 16)
    steps = (np.abs(groups).max(axis=-1, keepdims=True) / 6).astype(ml_dtypes.float8_e4m3fn)
    codes = np.abs(np.abs(groups / steps.astype(float))[..., None] - FP4).argmin(axis=-1) + 8 * (groups < 0)
    packed = (codes[..., :8] | codes[..., 8:] << 4).astype(np.uint8).reshape(-1, 32)
    blocks = np.hstack([steps.view(np.uint8).reshape(-1, 4), packed]).reshape(*weight.shape[:-1], -1)
    return (blocks, Type.NVFP4), factors.ravel()


def quantized(weights):
    tensors = {}
    for module, weight in weights.items():
        tensors[f"{module}.weight"], factors = nvfp4(weight)
        tensors |= {f"{module}.scale": factors, f"{module}.input_scale": np.full_like(factors, 0.01)}
    return tensors


def model():
    return {UP: normal(64, 128, seed=1), EXPERTS: normal(3, 16, 64, seed=2) * np.float32([1, 2, 3])[:, None, None]}


def plain(path):
    return write_gguf(path, {f"{module}.weight": weight for module, weight in model().items()})


def test_nvfp4_has_a_factor_for_the_tensor_or_each_expert(tmp_path):
    stored = quantized(model())
    tensors = tensors_in(write_gguf(tmp_path / "m.gguf", stored))
    for module in model():
        factors = stored[f"{module}.scale"][:, None]
        expected = (gguf.dequantize(*stored[f"{module}.weight"]).reshape(len(factors), -1) * factors).ravel()
        np.testing.assert_array_equal(values_of(tensors[f"{module}.weight"]), expected)
        np.testing.assert_array_equal(values_of(tensors[f"{module}.weight"], 1001, 2050), expected[1001:2050])


def test_scales_are_no_parameters_and_no_difference(tmp_path):
    cache = {"blk.0.attn_k.k_scale": np.float32([0.02]), "blk.0.attn_v.v_scale": np.float32([0.02])}
    path = write_gguf(tmp_path / "m.gguf", quantized(model()) | cache)
    assert [tensor.name for tensor in load_checkpoint(path).tensors] == [f"{module}.weight" for module in model()]
    report = tfdebug.compare(plain(tmp_path / "plain.gguf"), path)
    assert (problems(report), problems(tfdebug.inspect(path))) == ([], [])
    (row,) = report.summary.quantization
    assert (row.type, row.tensors, row.worst_error) == ("NVFP4", 2, pytest.approx(row.worst_expected_error, rel=0.1))


def test_a_wrong_factor_is_a_quantization_error(tmp_path):
    stored = quantized(model())
    stored[f"{UP}.scale"] *= 1.5
    report = tfdebug.compare(plain(tmp_path / "plain.gguf"), write_gguf(tmp_path / "m.gguf", stored))
    assert f"{UP}.weight" in only(report, "quantization-error", "warning").message


@pytest.mark.parametrize("leaf", ["scale", "input_scale"])
def test_a_nan_scale_is_found(tmp_path, leaf):
    path = write_gguf(tmp_path / "m.gguf", quantized(model()) | {f"{UP}.{leaf}": np.float32([np.nan])})
    assert UP in only(tfdebug.inspect(path), "non-finite", "error").message


def test_factors_of_another_shape_leave_the_weight_unread(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", quantized(model()) | {f"{EXPERTS}.scale": np.float32([1, 2])})
    assert "one for each expert" in tensors_in(path)[f"{EXPERTS}.weight"].unreadable
    assert tfdebug.inspect(path).verdict == "incomplete"


def test_fp8_has_factors_too(tmp_path):
    weight, factors = model()[EXPERTS], np.float32([2e-4, 4e-4, 6e-4])
    codes = (weight / factors[:, None, None]).astype(ml_dtypes.float8_e4m3fn)
    path = write_gguf(tmp_path / "m.gguf", {f"{EXPERTS}.weight": codes.view(np.int8), f"{EXPERTS}.scale": factors})
    as_int8, as_fp8 = (struct.pack("<3QI", 64, 16, 3, kind) for kind in (Type.I8, 43))  # the library lacks the type
    path.write_bytes(path.read_bytes().replace(as_int8, as_fp8))
    expected = codes.astype(np.float32) * factors[:, None, None]
    np.testing.assert_array_equal(values_of(tensors_in(path)[f"{EXPERTS}.weight"]), expected.ravel())
    (row,) = tfdebug.compare({f"{EXPERTS}.weight": weight}, path).summary.quantization
    assert (row.type, row.worst_error) == ("F8_E4M3", pytest.approx(row.worst_expected_error, rel=0.1))


@pytest.mark.parametrize("kind", [Type.F16, Type.TQ2_0], ids=lambda kind: kind.name)
def test_ternary_weights_of_early_bitnet_files(tmp_path, kind):
    signs = np.sign(np.round(normal(4, 256, std=1)))
    stored = {f"{UP}.weight": (gguf.quantize(signs, kind), kind), f"{UP}.scale": np.float32([0.25])}
    tensor = tensors_in(write_gguf(tmp_path / "m.gguf", stored))[f"{UP}.weight"]
    np.testing.assert_array_equal(values_of(tensor), signs.ravel() / 4)


def test_gemma_4s_learned_scales_stay_tensors_of_their_own(tmp_path):
    stored = {f"{EXPERTS}.weight": model()[EXPERTS], f"{EXPERTS}.scale": np.float32([0.9, 1, 1.1])}
    stored |= {"blk.0.ffn_gate_inp.weight": normal(3, 64), "blk.0.ffn_gate_inp.scale": 1 + normal(64)}
    path = write_gguf(tmp_path / "m.gguf", stored, lambda writer: writer.add_string("general.architecture", "gemma4"))
    assert {tensor.name: tensor.encoding for tensor in load_checkpoint(path).tensors} == dict.fromkeys(stored)


def test_a_scale_may_lie_in_another_split(tmp_path):
    whole = write_gguf(tmp_path / "whole.gguf", quantized(model()))
    write_gguf(tmp_path / "m.gguf", quantized(model()), split_max_tensors=4)
    first, second = sorted(tmp_path.glob("m-*.gguf"))
    assert problems(tfdebug.compare(whole, first, expect_equal=True)) == []
    second.unlink()
    assert [bool(tensor.unreadable) for tensor in load_checkpoint(first).tensors] == [False, True]


@settings(max_examples=60)
@given(st.data())
def test_mutated_and_truncated_files(tmp_path, data):
    path = write_gguf(tmp_path / "m.gguf", quantized(model()))
    path.write_bytes(mutated(data, path.read_bytes(), within=500))
    check_is_judged_or_declined(path)
