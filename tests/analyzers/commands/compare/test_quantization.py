"""A model against its quantized copy."""

import re

import gguf
import ml_dtypes
import numpy as np
import pytest
from format_checks import write_gguf
from gguf import GGMLQuantizationType as Type

import tfdebug
from tfdebug.analyzers.core.wording import percent

from support import FIXTURES, cli, decoder, normal, note, only, problems, save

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
    assert report.summary.headline.endswith("; 1 other changed too.")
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
        assert report.summary.headline.endswith("; 12 permuted; the conversion to GGUF is not checked.")
        assert len(note(report, "layout-changed").tensors) == 12
        assert "paired by llama.cpp's names" in note(report, "renamed-tensors").message


def test_a_quantized_conversion_can_still_be_wrong(tmp_path):
    original, name = decoder(), "model.layers.2.self_attn.q_proj.weight"
    report = tfdebug.compare(original, in_gguf(tmp_path / "m.gguf", original, Type.Q8_0, key_head=8))
    assert "head sizes differ" in only(report, "layout-changed", "warning").advice
    report = tfdebug.compare(original, in_gguf(tmp_path / "m.gguf", original | {name: normal(64, 64)}, Type.Q8_0))
    assert ("reinitialized", "warning") in problems(report)


def test_a_permutation_is_equal_only_if_it_is_known_to_be_required(tmp_path):
    source, quantized = FIXTURES / "safetensors/sharded", FIXTURES / "gguf/llama-q8_0.gguf"
    assert problems(tfdebug.compare(source, quantized, expect_equal=True, atol=1)) == []
    report = tfdebug.compare(decoder(), in_gguf(tmp_path / "m.gguf", decoder(), Type.Q8_0), expect_equal=True, atol=1)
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


UP = "model.layers.2.mlp.up_proj.weight"


@pytest.mark.parametrize(
    "kind", [Type.Q8_0, Type.Q5_1, Type.Q5_0, Type.Q4_1, Type.Q4_0, Type.MXFP4], ids=lambda k: k.name
)
@pytest.mark.parametrize("tails", [3, 100], ids=["heavy tails", "normal"])
def test_the_expected_error_is_what_the_librarys_quantizer_gives(tmp_path, kind, tails):
    original = {UP: np.random.default_rng(0).standard_t(tails, (128, 256)).astype(np.float32)}
    (row,) = tfdebug.compare(original, in_gguf(tmp_path / "m.gguf", original, kind)).tensors
    assert (row.quantization, row.quantization_b) == (None, kind.name)
    assert row.expected_error == pytest.approx(error_of(original[UP], kind), rel=0.15)


@pytest.mark.parametrize(
    "scheme",
    [
        "awq",
        "bnb-fp4",
        "bnb-int8",
        "bnb-nf4",
        "ct-int3",
        "ct-int4-asymmetric",
        "ct-int8",
        "ct-mxfp4",
        "ct-nvfp4",
        "fp8-block",
        "gptq-2",
        "gptq-4",
    ],
)
def test_each_scheme_is_as_good_as_expected(scheme):
    report = tfdebug.compare(FIXTURES / "quantized/original.safetensors", FIXTURES / "quantized" / scheme)
    assert problems(report) == []
    assert report.tensors[0].relative_l2 == pytest.approx(report.tensors[0].expected_error, rel=0.15)


@pytest.mark.parametrize("side", "AB")
def test_a_tensor_far_worse_than_its_type_is_a_warning(side):
    stored = in_int8(decoder())
    stored[UP] = stored[UP] // 8 * 8
    report = tfdebug.compare(*((stored, decoder()) if side == "A" else (decoder(), stored)))
    finding = only(report, "quantization-error", "warning")
    error = np.linalg.norm(stored[UP] * stored[f"{UP}_scale"] - decoder()[UP]) / np.linalg.norm(decoder()[UP])
    assert (finding.tensors, finding.evidence["error"]) == ([UP], pytest.approx(error, rel=1e-4))
    (summary,) = report.summary.quantization
    assert (summary.type, summary.tensors, summary.worst) == ("ct-int8", 36, UP)


def test_an_outlier_that_the_sample_misses_is_no_alarm():
    weight = normal(2048, 512)
    weight[:40, 0] = 5  # which costs these rows nearly all their other values
    report = tfdebug.compare({UP: weight}, in_int8({UP: weight}))
    assert report.tensors[0].expected_error == pytest.approx(report.tensors[0].relative_l2, rel=0.05)


def test_weights_that_were_rescaled_first_are_not_judged():
    original, scales = decoder(), 1 + normal(64, std=0.2)
    smoothed = {k: v / scales if "input_layernorm" in k else v for k, v in original.items()}
    smoothed |= {k: v * scales for k, v in original.items() if k.split(".")[-2] in ("q_proj", "k_proj", "v_proj")}
    report = tfdebug.compare(original, in_int8(smoothed))
    assert (problems(report), [each.check for each in report.skipped]) == ([], ["quantization-error"])
    assert (
        len(only(tfdebug.compare(original, in_int8(smoothed), max_error=0.05), "quantization-error", "error").tensors)
        == 24
    )


def test_max_error_sets_a_limit(tmp_path):
    source, path = save(tmp_path / "m.safetensors", decoder()), in_gguf(tmp_path / "m.gguf", decoder(), Type.Q4_0)
    errors = {name: error_of(value, Type.Q4_0) for name, value in decoder().items() if value.ndim == 2}
    limit = np.mean(sorted(errors.values())[-4:-2])
    finding = only(tfdebug.compare(source, path, max_error=limit), "quantization-error", "error")
    assert set(finding.tensors) == {name for name, error in errors.items() if error > limit}
    command = "compare", source, path, "--allow-incomplete"  # the conventions of this architecture are not known
    assert [cli(*command, "--max-error", limit).code for limit in (0.05, 0.1, -1)] == [1, 0, 2]
    assert re.search(r"Q4_0 +37 +8.\d% +\d.\d%", cli("compare", source, path).out)


@pytest.mark.parametrize(("steps", "expected"), [(0.7, []), (1.2, [("quantization-error", "warning")])])
def test_gptq_may_move_weights_on_purpose(steps, expected):
    weight = normal(256, 256)
    step = np.abs(weight).max(axis=1, keepdims=True) / 127
    moved = weight + step * normal(256, 256, std=steps, seed=1)  # rounding alone gives 0.29 of a step
    assert problems(tfdebug.compare({UP: weight}, in_int8({UP: moved}))) == expected


def test_a_scale_beside_a_gguf_weight_is_applied(tmp_path):
    weight, name = normal(64, 64), "blk.0.ffn_up"
    plain = write_gguf(tmp_path / "a.gguf", {f"{name}.weight": weight})
    stored = {f"{name}.weight": (gguf.quantize(4 * weight, Type.Q8_0), Type.Q8_0), f"{name}.scale": np.float32([0.25])}
    report = tfdebug.compare(plain, write_gguf(tmp_path / "b.gguf", stored))
    assert (problems(report), report.skipped) == ([], [])
