"""A model against its quantized copy."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from format_checks import write_gguf
from gguf import GGMLQuantizationType as Type

import tfdebug
from tfdebug.analyzers.core.wording import percent

from support import FIXTURES, decoder, normal, note, only, problems

NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 6)


def is_linear(name):
    return name.endswith("proj.weight")


def in_int8(tensors, codes="weight", scales="weight_scale"):
    """As compressed-tensors stores it, unless the parts are given other names."""
    stored = {name: value for name, value in tensors.items() if not is_linear(name)}
    for name in filter(is_linear, tensors):
        module, scale = name.removesuffix("weight"), np.abs(tensors[name]).max(axis=1, keepdims=True) / 127
        stored |= {module + codes: np.round(tensors[name] / scale).astype(np.int8), module + scales: scale}
    return stored


def in_gguf(path, tensors, kind, query_head=16, key_head=16):
    stored = {}
    for name, value in tensors.items():
        if size := {"q_proj": query_head, "k_proj": key_head}.get(name.split(".")[-2]):
            value = value.reshape(-1, 2, size // 2, value.shape[1]).swapaxes(1, 2).reshape(value.shape)
        their_name = NAMES.get_name(name, try_suffixes=(".weight", ".bias"))
        stored[their_name] = (gguf.quantize(value, kind), kind) if value.ndim == 2 else value
    return write_gguf(path, stored)


def error_of(value, kind):
    return np.linalg.norm(gguf.dequantize(gguf.quantize(value, kind), kind) - value) / np.linalg.norm(value)


@pytest.mark.parametrize("side", "AB")
def test_a_quantized_copy_is_no_fine_tune(side):
    original, stored = decoder(), in_int8(decoder())
    errors = [
        np.linalg.norm(stored[name] * stored[f"{name}_scale"] - value) / np.linalg.norm(value)
        for name, value in original.items()
        if is_linear(name)
    ]
    report = tfdebug.compare(*((stored, original) if side == "A" else (original, stored)))
    assert report.summary.headline == (
        f"Quantized: 36 of 56 tensors are ct-int8 in {side}, with a median error of {percent(np.median(errors))}."
    )
    assert report.findings == []


def test_other_changes_are_not_put_down_to_quantization():
    a, name = decoder(), "model.layers.2.mlp.up_proj.weight"
    report = tfdebug.compare(a, in_int8(a | {name: normal(256, 64), "model.norm.weight": normal(64)}))
    assert report.summary.headline.endswith("; 1 other moved too.")
    assert only(report, "reinitialized", "warning").tensors == [name]
    assert not tfdebug.compare(a, in_int8(decoder(seed=1))).summary.headline.startswith("Quantized")


@pytest.mark.parametrize("side", "AB")
@pytest.mark.parametrize("parts", [("W_q", "scale"), ("weight", "weight_offset")])
def test_a_copy_that_is_not_decoded_is_not_called_the_same(side, parts):
    pair = decoder(), in_int8(decoder(), *parts)
    report = tfdebug.compare(*(pair[::-1] if side == "A" else pair))
    assert report.summary.headline == (
        f"Quantized: the codes in {side} are not decoded, so those weights could not be compared; "
        "20 of 20 other tensors are the same."
    )
    assert "36 tensors not read: its quantized codes are not decoded" in [each.reason for each in report.skipped]
    assert (report.verdict, report.summary.model.relative_l2) == ("incomplete", 0)
    assert tfdebug.compare(pair[1], pair[1]).summary.headline.startswith("Same weights")


def test_one_key_is_applied_before_weights_are_decoded():
    stored = {f"{key}.{name}": value for key in ("student", "teacher") for name, value in in_int8(decoder()).items()}
    report = tfdebug.compare(decoder(), stored, key="teacher")
    assert sorted(row.name for row in report.tensors) == sorted(decoder())
    assert report.summary.relations == {"changed": 36, "identical": 20}


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize("head", [4, 16, 64])
def test_the_rotary_permutation_is_undone_before_the_error_is_measured(tmp_path, kind, head):
    original = decoder()
    path = in_gguf(tmp_path / "m.gguf", original, kind, head, head)
    forward, backward = tfdebug.compare(original, path), tfdebug.compare(path, original)
    for row in forward.tensors:
        expected = error_of(original[row.name], kind) if len(row.shape) == 2 else 0
        assert row.relative_l2 == pytest.approx(expected, rel=1e-4)
    for report in (forward, backward):
        assert problems(report) == []
        assert report.summary.headline.startswith(f"Quantized: 37 of 56 tensors are {kind.name}")
        assert report.summary.headline.endswith("; 12 permuted.")
        assert len(note(report, "layout-changed").tensors) == 12
        assert "paired by llama.cpp's names" in note(report, "renamed-tensors").message


def test_a_quantized_conversion_can_still_be_wrong(tmp_path):
    original, name = decoder(), "model.layers.2.self_attn.q_proj.weight"
    report = tfdebug.compare(original, in_gguf(tmp_path / "m.gguf", original, Type.Q8_0, key_head=8))
    assert "head sizes differ" in only(report, "layout-changed", "warning").advice
    report = tfdebug.compare(original, in_gguf(tmp_path / "m.gguf", original | {name: normal(64, 64)}, Type.Q8_0))
    assert ("reinitialized", "warning") in problems(report)


def test_an_undone_permutation_is_never_equal():
    source, quantized = FIXTURES / "safetensors/sharded", FIXTURES / "gguf/llama-q8_0.gguf"
    report = tfdebug.compare(source, quantized, expect_equal=True, atol=1)
    assert {name.split(".")[-2] for name in only(report, "not-equal", "error").tensors} == {"q_proj", "k_proj"}


def test_two_quantizations(tmp_path):
    a, b = (in_gguf(tmp_path / f"{kind.name}.gguf", decoder(), kind) for kind in (Type.Q8_0, Type.Q4_0))
    report = tfdebug.compare(a, b)
    assert ("are Q8_0 in A and Q4_0 in B" in report.summary.headline, report.findings) == (True, [])


def test_a_conversion_that_transposes_and_quantizes(tmp_path):
    path = in_gguf(tmp_path / "m.gguf", decoder(), Type.Q8_0, None, None)
    report = tfdebug.compare({name: value.T if is_linear(name) else value for name, value in decoder().items()}, path)
    assert (problems(report), len(note(report, "layout-changed").tensors)) == ([], 36)


def test_a_guessed_dtype_is_no_quantization(tmp_path):
    original = {name: value.astype(ml_dtypes.bfloat16) for name, value in decoder().items()}
    np.savez(
        tmp_path / "m.npz",
        **{name: value + normal(*value.shape).astype(value.dtype) for name, value in original.items()},
    )
    assert tfdebug.compare(original, tmp_path / "m.npz").summary.headline.startswith("Fine-tuned")


def test_the_shape_of_codes_is_no_mismatch():
    stored = in_int8(decoder(), "weight", "weight_offset")
    report = tfdebug.compare(decoder(), {k: v[:, ::2] if is_linear(k) else v for k, v in stored.items()})
    assert report.verdict == "incomplete"
    assert "shape-mismatch" not in dict(problems(report))
