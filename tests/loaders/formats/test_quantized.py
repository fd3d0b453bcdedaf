import json
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch_versions import skip_unless_torch_reads, torch_reads

import tfdebug
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.errors import DefectKind, TfdebugError
from tfdebug.loaders.formats.quantized import matrices
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.reader import Reader

from support import FIXTURES, cli, only, problems

QUANTIZED = FIXTURES / "quantized"
DECODED = sorted(path.name for path in QUANTIZED.iterdir() if path.is_dir() and path.name != "awq-gemv")
MODULE = "model.layers.0.proj."
WEIGHT = MODULE + "weight"
FUZZ = settings(max_examples=100, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def parts_of(scheme):
    skip_unless_torch_reads(scheme)
    stored = load_file(QUANTIZED / scheme / "model.safetensors")
    return {name.removeprefix(MODULE): tensor.clone() for name, tensor in stored.items()}


def config_of(scheme, **changes):
    return json.loads((QUANTIZED / scheme / "config.json").read_text())["quantization_config"] | changes


def expected_of(scheme):
    with np.load(QUANTIZED / scheme / "expected.npz") as expected:
        ((name, values),) = expected.items()
    return name, values


def named(parts, module=MODULE):
    return {module + leaf: tensor.clone() for leaf, tensor in parts.items()}


def write(folder, tensors, config=None):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config} if config else {}))
    return folder


def write_shards(folder, *shards):
    files = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    for file, shard in zip(files, shards, strict=True):
        save_file(shard, folder / file)
    weight_map = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return [folder / file for file in files]


def values_of(tensor):
    with Reader() as reader:
        return reader.values(tensor, 0, tensor.count).reshape(tensor.shape)


def assert_decodes_as(path, scheme):
    (name, expected), checkpoint = expected_of(scheme), load_checkpoint(path)
    (tensor,) = checkpoint.tensors
    assert (tensor.name, tensor.shape, checkpoint.defects) == (name, expected.shape, [])
    # compressed-tensors decodes NVFP4 in bfloat16, and the others in float32.
    np.testing.assert_allclose(values_of(tensor), expected, rtol=2**-7 if scheme == "ct-nvfp4" else 1e-6)


def bad_scales(path):
    return [(d.tensors, d.detail) for d in load_checkpoint(path).defects if d.kind is DefectKind.BAD_SCALE]


def assert_not_decoded(path):
    report = tfdebug.inspect(path)
    assert not any(row.quantization for row in report.tensors)
    assert any("not decoded" in skipped.reason for skipped in report.skipped)
    assert problems(report) == []


@pytest.mark.parametrize("scheme", DECODED)
def test_decodes_as_its_own_library_does(scheme):
    assert_decodes_as(QUANTIZED / scheme, scheme)
    checkpoint = load_checkpoint(QUANTIZED / scheme)
    assert {tensor.name for tensor in checkpoint.other_tensors} == set(named(parts_of(scheme)))
    assert problems(tfdebug.inspect(QUANTIZED / scheme)) == []


@pytest.mark.parametrize("scheme", DECODED)
def test_a_file_alone_is_known_by_its_names(scheme, tmp_path):
    assert_decodes_as(shutil.copy(QUANTIZED / scheme / "model.safetensors", tmp_path / "x.safetensors"), scheme)


@pytest.mark.parametrize("scheme", DECODED)
def test_any_range_reads_the_same_from_a_pickled_descriptor(scheme, monkeypatch):
    (tensor,) = load_checkpoint(QUANTIZED / scheme).tensors
    whole, copy = values_of(tensor).reshape(-1), pickle.loads(pickle.dumps(tensor))
    monkeypatch.setattr(matrices, "_BAND_BYTES", 256)
    with Reader() as reader:
        for start in np.random.default_rng(0).integers(0, tensor.count, 30).tolist():
            stop = min(start + 1 + start % 400, tensor.count)
            np.testing.assert_array_equal(reader.values(copy, start, stop), whole[start:stop])


@pytest.mark.parametrize("scheme", ["gptq-4", "awq", "bnb-nf4", "ct-fp8-channel", "ct-int4"])
def test_compare_gives_the_quantization_error(scheme):
    original = load_file(QUANTIZED / "original.safetensors")[WEIGHT].double().numpy()
    error = np.linalg.norm(expected_of(scheme)[1] - original) / np.linalg.norm(original)
    (row,) = cli("compare", QUANTIZED / "original.safetensors", QUANTIZED / scheme, "--format", "json").json["tensors"]
    assert (row["name"], row["relative_l2"]) == (WEIGHT, pytest.approx(error, rel=1e-4))


def test_parts_may_lie_in_different_shards(tmp_path):
    write_shards(tmp_path, *({name: part} for name, part in named(parts_of("gptq-4-act-order")).items()))
    assert_decodes_as(tmp_path, "gptq-4-act-order")


@pytest.mark.parametrize(("scheme", "leaf"), [("ct-int4-asymmetric", "weight_zero_point"), ("awq", "scales")])
def test_a_lone_shard_does_not_guess_at_parts_in_another(scheme, leaf, tmp_path):
    tensors = named(parts_of(scheme)) | named(parts_of(scheme), "model.layers.1.proj.")
    elsewhere = {MODULE + leaf: tensors.pop(MODULE + leaf)}
    checkpoint = load_checkpoint(write_shards(tmp_path, tensors, elsewhere)[0])
    assert [tensor.name for tensor in checkpoint.tensors if tensor.encoding] == ["model.layers.1.proj.weight"]
    assert checkpoint.defects == []


def test_a_part_that_is_stored_twice_is_reported(tmp_path):
    tensors = named(parts_of("awq"))
    write_shards(tmp_path, tensors, {MODULE + "scales": tensors[MODULE + "scales"]})
    assert problems(tfdebug.inspect(tmp_path)) == [("index-mismatch", "error")]


def test_a_zero_point_of_zero_survives_the_first_gptq_version(tmp_path):
    parts = parts_of("gptq-v2")
    parts["qzeros"][0, 0] &= ~0xF0
    (second,) = load_checkpoint(write(tmp_path, named(parts), config_of("gptq-v2"))).tensors
    expected = values_of(second)
    parts["qzeros"] -= 0x11111111  # as GPTQModel saves it
    (first,) = load_checkpoint(write(tmp_path, named(parts), config_of("gptq-4"))).tensors
    np.testing.assert_array_equal(values_of(first), expected)


@pytest.mark.parametrize(("scheme", "leaf"), [("gptq-4", "g_idx"), ("ct-int4", "weight_g_idx")])
def test_columns_in_another_order_take_their_own_groups_scales(scheme, leaf, tmp_path):
    parts, groups = parts_of(scheme), np.random.default_rng(0).permutation(96) // 32
    scales = (parts["scales"].T if "scales" in parts else parts["weight_scale"]).double().numpy()
    parts[leaf] = torch.tensor(groups, dtype=torch.int32)
    (tensor,) = load_checkpoint(write(tmp_path, named(parts), config_of(scheme))).tensors
    expected = expected_of(scheme)[1] / scales.repeat(32, axis=1) * scales[:, groups]
    np.testing.assert_allclose(values_of(tensor), expected, rtol=1e-6)


def test_a_column_group_that_does_not_exist_is_damage(tmp_path):
    parts = parts_of("gptq-4")
    parts["g_idx"][5] = 3
    (tensor,) = load_checkpoint(write(tmp_path, named(parts))).tensors
    with pytest.raises(UnreadableDataError, match="g_idx points outside its 3 groups"):
        values_of(tensor)
    assert "g_idx points outside" in only(tfdebug.inspect(tmp_path), "damaged-file", "error").message
    only(tfdebug.compare(QUANTIZED / "original.safetensors", tmp_path), "damaged-file", "error")


def test_each_expert_of_a_stack_has_its_own_partial_blocks(tmp_path):
    codes, scales = torch.randn(3, 20, 24).to(torch.float8_e4m3fn), torch.rand(3, 2, 2) + 0.5
    tensors = {"experts.down_proj": codes, "experts.down_proj_scale_inv": scales}
    (tensor,) = load_checkpoint(write(tmp_path, tensors, config_of("fp8-block"))).tensors
    expected = codes.float() * scales.repeat_interleave(16, 1).repeat_interleave(16, 2)[:, :20, :24]
    np.testing.assert_array_equal(values_of(tensor), expected.numpy())


@pytest.mark.parametrize(
    ("scheme", "leaf", "index", "value", "lost", "first", "state"),
    [
        ("gptq-4", "scales", (1, 5), float("nan"), 32, [5, 32], "NaN or Inf"),
        ("awq", "scales", (2, 7), float("inf"), 32, [7, 64], "NaN or Inf"),
        ("bnb-nf4", "weight.absmax", 2, float("nan"), 64, [1, 32], "NaN or Inf"),
        ("bnb-nf4-odd", "weight.nested_absmax", 1, float("nan"), 253, [129, 1], "NaN or Inf"),
        ("bnb-int8", "SCB", 3, float("inf"), 96, [3, 0], "NaN or Inf"),
        ("ct-fp8-block", "weight_scale", (1, 1), 0, 8, [128, 128], "zero"),
        ("mxfp4", "down_proj_scales", (1, 4, 2), 255, 32, [1, 64, 4], "NaN or Inf"),
    ],
)
def test_a_bad_scale_is_placed(scheme, leaf, index, value, lost, first, state, tmp_path):
    parts = parts_of(scheme)
    parts[leaf][index] = value
    ((tensors, detail),) = bad_scales(write(tmp_path, named(parts), config_of(scheme)))
    assert tensors == (expected_of(scheme)[0],)
    assert all(words in detail for words in (f"loses {lost} of", str(first), state))
    assert ("bad-scale", "error") in problems(tfdebug.inspect(tmp_path))
    assert tfdebug.inspect(tmp_path, headers_only=True).findings == []


@pytest.mark.parametrize(
    ("scheme", "leaf", "code"),
    [("bnb-int8", "SCB", 0), ("bnb-nf4", "weight.absmax", 0x77), ("bnb-nf4", "weight.absmax", 0)],
)
def test_a_zero_scale_is_bad_only_over_codes_that_say_something(scheme, leaf, code, tmp_path):
    parts = parts_of(scheme)
    parts[leaf][0] = 0
    assert len(bad_scales(write(tmp_path, named(parts)))) == 1
    parts["weight"].view(-1)[: 96 if scheme == "bnb-int8" else 32] = code
    assert bad_scales(write(tmp_path, named(parts))) == []


@pytest.mark.parametrize("value", [0, float("nan")])
@pytest.mark.parametrize("leaf", ["weight_global_scale", "input_global_scale", "k_scale"])
def test_a_scale_that_divides_must_be_finite_and_not_zero(leaf, value, tmp_path):
    parts = parts_of("ct-nvfp4") | {leaf: torch.tensor([value], dtype=torch.float32)}
    ((_, detail),) = bad_scales(write(tmp_path, named(parts)))
    assert f"{MODULE}{leaf} is {'NaN' if value else 'zero'}" in detail


@pytest.mark.parametrize(
    ("scheme", "leaf"),
    [
        ("gptq-4", "scales"),
        ("awq", "qzeros"),
        ("bnb-nf4-as-bfloat16", "weight.absmax"),
        ("bnb-int8", "SCB"),
        ("fp8-block", "weight_scale_inv"),
        ("mxfp4", "down_proj_scales"),
        ("ct-int4", "weight_scale"),
        ("ct-int4-asymmetric", "weight_zero_point"),
        ("ct-nvfp4", "weight_global_scale"),
        ("ct-fp8-static", "input_scale"),
    ],
)
def test_an_expert_without_its_scale_is_the_only_finding(scheme, leaf, tmp_path):
    tensors = {}
    for expert in range(4):
        tensors |= named(parts_of(scheme), f"model.layers.0.mlp.experts.{expert}.proj.")
    assert bad_scales(write(tmp_path, tensors, config_of(scheme))) == []
    del tensors[f"model.layers.0.mlp.experts.2.proj.{leaf}"]
    ((_, detail),) = bad_scales(write(tmp_path, tensors, config_of(scheme)))
    assert "experts.2.proj" in detail
    assert leaf in detail
    found = {rule for rule, _ in problems(tfdebug.inspect(tmp_path))}
    assert found - {"duplicate-tensor"} == {"bad-scale"}  # these experts are copies


@pytest.mark.parametrize(
    ("scheme", "leaf"),
    [
        ("gptq-4", "qweight"),
        ("bnb-nf4-nested", "weight"),
        ("fp8-block", "weight"),
        ("mxfp4", "down_proj_blocks"),
        ("ct-int4", "weight_packed"),
    ],
)
def test_scales_without_their_codes_are_a_finding(scheme, leaf, tmp_path):
    lone = {key: part for key, part in parts_of(scheme).items() if key != leaf}
    shards = named(parts_of(scheme)) | named(lone, "model.layers.1.proj."), {"model.norm.weight": torch.ones(96)}
    ((_, detail),) = bad_scales(write(tmp_path, shards[0], config_of(scheme)))
    assert f"model.layers.1.proj.{leaf}, which holds its codes, is missing" in detail
    (tmp_path / "model.safetensors").unlink()
    assert bad_scales(write_shards(tmp_path, *shards)[0]) == []  # the codes may lie in another shard


def test_a_layer_in_a_layout_that_is_not_decoded_has_not_lost_its_codes(tmp_path):
    unknown = {leaf: part for leaf, part in parts_of("ct-int4").items() if leaf != "weight_shape"}
    assert bad_scales(write(tmp_path, named(parts_of("ct-int8")) | named(unknown, "model.layers.1.proj."))) == []


@pytest.mark.parametrize("scheme", ["gptq-4", "gptq-planar-3", "awq", "bnb-nf4", "bnb-nf4-as-bfloat16", "ct-int4"])
def test_wiped_codes_are_a_zero_tensor_though_they_decode_to_something(scheme, tmp_path):
    parts = parts_of(scheme)
    codes = next(parts[leaf] for leaf in ("qweight", "weight_packed", "weight") if leaf in parts)
    codes[: len(codes) // 3] = 0
    assert ("zero-tensor", "error") not in problems(tfdebug.inspect(write(tmp_path, named(parts), config_of(scheme))))
    codes[:] = 0
    report = tfdebug.inspect(write(tmp_path, named(parts), config_of(scheme)))
    assert only(report, "zero-tensor", "error").tensors == [WEIGHT]


def test_with_no_config_peers_show_that_a_zero_point_was_lost(tmp_path):
    tensors = {}
    for layer in range(3):
        tensors |= named(parts_of("ct-int4-asymmetric"), f"model.layers.{layer}.proj.")
        tensors |= named(parts_of("ct-int4"), f"model.layers.{layer}.symmetric.")
    assert bad_scales(write(tmp_path, tensors)) == []
    del tensors[MODULE + "weight_zero_point"]
    assert bad_scales(write(tmp_path, tensors)) == [
        ((WEIGHT,), f"{WEIGHT} cannot be decoded: {MODULE}weight_zero_point is missing")
    ]


def test_decoded_tensors_share_their_files_descriptor():
    def open_files():
        return len(os.listdir("/dev/fd"))

    tensors, before = load_checkpoint(FIXTURES / "gguf/llama-q8_0.gguf").tensors, open_files()
    with Reader() as reader:
        for tensor in tensors:
            reader.read(tensor, 0, 1)
        assert open_files() <= before + 1
    assert open_files() <= before


def test_packed_bytes_under_a_float_dtype_are_never_taken_for_nan(tmp_path):
    parts = parts_of("bnb-nf4-as-bfloat16")
    parts["weight"][0] = float("nan")
    assert problems(tfdebug.inspect(write(tmp_path, named(parts)))) == []
    parts["weight.quant_state.bitsandbytes__nf4"][0] = 0
    assert_not_decoded(write(tmp_path, named(parts)))


@pytest.mark.parametrize("scheme", ["gptq-4", "gptq-v2", "gptq-8", "gptq-int16", "gptq-padded"])
def test_a_gptq_embedding_has_a_row_for_each_token(scheme, tmp_path):
    path = write(tmp_path, named(parts_of(scheme), "model.embed_tokens."), config_of(scheme))
    (tensor,) = load_checkpoint(path).tensors
    np.testing.assert_allclose(values_of(tensor), expected_of(scheme)[1].T, rtol=1e-6)


def test_a_gptq_embedding_in_activation_order_is_not_decoded(tmp_path):
    assert_not_decoded(write(tmp_path, named(parts_of("gptq-4-act-order"), "model.embed_tokens.")))


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize(("scheme", "bits"), [("ct-int4-in-bytes", 4), ("ct-int8", 8)])
def test_codes_in_bytes_are_held_to_the_error_of_their_own_width(scheme, bits, has_config, tmp_path):
    groups = {name: config_of(name)["config_groups"]["group_0"] for name in ("ct-int4-in-bytes", "ct-int8")}
    path = write(tmp_path, named(parts_of(scheme)), has_config and config_of(scheme, config_groups=groups))
    report = tfdebug.compare(QUANTIZED / "original.safetensors", path)
    assert (problems(report), report.summary.quantization[0].type) == ([], f"ct-int{bits}")


def test_fp4_by_plain_groups_needs_no_global_scale(tmp_path):
    parts, config = parts_of("ct-nvfp4"), config_of("ct-nvfp4")
    config["config_groups"]["group_0"]["weights"]["strategy"] = "group"
    factor = parts.pop("weight_global_scale").item()
    (tensor,) = load_checkpoint(write(tmp_path, named(parts), config)).tensors
    np.testing.assert_allclose(values_of(tensor), factor * expected_of("ct-nvfp4")[1], rtol=2**-7)


def test_awq_gemv_is_not_decoded(tmp_path):
    assert_not_decoded(QUANTIZED / "awq-gemv")
    assert_not_decoded(write(tmp_path, named(parts_of("awq-gemv"))))


@pytest.mark.parametrize(
    ("scheme", "config", "changed"),
    [
        ("gptq-4", {"checkpoint_format": "marlin"}, {}),
        ("gptq-4", {}, {"g_idx": torch.zeros(88, dtype=torch.int32)}),
        ("awq", {"version": "marlin"}, {}),
        ("bnb-int8", {}, {"weight_format": torch.tensor(2, dtype=torch.uint8)}),
        ("fp8-block", {}, {"weight_scale_inv": torch.ones(6, 2)}),
        ("fp8-block", {"quant_method": "torchao"}, {}),
        ("ct-int8", {}, {"weight_offset": torch.ones(32, 1)}),
        ("ct-int4", {}, {"weight_shape": torch.tensor([32, 64])}),
    ],
)
def test_what_does_not_fit_is_not_decoded(scheme, config, changed, tmp_path):
    assert_not_decoded(write(tmp_path, named(parts_of(scheme) | changed), config_of(scheme, **config)))


def test_blocks_that_could_be_of_two_sizes_are_not_decoded(tmp_path):
    parts = {"weight": torch.randn(32, 96).to(torch.float8_e4m3fn), "weight_scale": torch.ones(32, 2)}
    assert_not_decoded(write(tmp_path, named(parts)))


@pytest.mark.parametrize(
    ("method", "codes", "scales"),
    [(None, "W_q", "scale"), (None, "_weight_qdata", "_weight_scale"), ("aqlm", "codes", "scales")],
)
def test_other_schemes_are_listed_as_not_decoded(method, codes, scales, tmp_path):
    parts = {codes: parts_of("ct-int8")["weight"], scales: parts_of("ct-int8")["weight_scale"]}
    assert_not_decoded(write(tmp_path, named(parts), method and {"quant_method": method}))


def test_a_plain_cast_to_fp8_is_left_as_it_is(tmp_path):
    checkpoint = load_checkpoint(write(tmp_path, {WEIGHT: parts_of("fp8-block")["weight"]}))
    assert ([tensor.dtype.name for tensor in checkpoint.tensors], checkpoint.defects) == (["float8_e4m3fn"], [])


def test_an_unquantized_model_imports_no_scheme():
    code = (
        "import sys; from tfdebug.loaders.checkpoints.load import load_checkpoint; load_checkpoint(sys.argv[1]);"
        "print([name for name in sys.modules if '.quantized.' in name])"
    )
    run = subprocess.run([sys.executable, "-c", code, FIXTURES / "demo"], capture_output=True, text=True, check=True)
    assert run.stdout == "['tfdebug.loaders.formats.quantized.config']\n"


def assert_report_or_refusal(path):
    try:
        report = tfdebug.inspect(path)
    except TfdebugError as error:
        message = str(error)
    else:
        message = report.summary.headline
    assert message


@FUZZ
@given(scheme=st.sampled_from(DECODED), data=st.data())
def test_damaged_bytes(scheme, data, tmp_path):
    content = bytearray((QUANTIZED / scheme / "model.safetensors").read_bytes())
    header_end = 8 + int.from_bytes(content[:8], "little")
    places = st.integers(header_end, len(content) - 1) | st.integers(len(content) - 200, len(content) - 1)
    for place, byte in data.draw(st.lists(st.tuples(places, st.integers(0, 255)), max_size=8)):
        content[place] = byte
    length = data.draw(st.just(len(content)) | st.integers(0, len(content)))
    (tmp_path / "x.safetensors").write_bytes(content[:length])
    assert_report_or_refusal(tmp_path / "x.safetensors")


_DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.half, torch.double, torch.float8_e4m3fn]
_JUNK = st.sampled_from([None, 0, -1, 3, 2**70, 1.5, "x", [], [0, 0], [1, 2**70], [[1]], {}, {"a": {"weights": []}}])
_SETTINGS = ["quant_method", "bits", "group_size", "weight_block_size", "config_groups", "format", "version"]


@FUZZ
@given(scheme=st.sampled_from(DECODED).filter(torch_reads), data=st.data())
def test_parts_and_configs_that_do_not_fit(scheme, data, tmp_path):
    parts = parts_of(scheme)
    for leaf in data.draw(st.sets(st.sampled_from(sorted(parts)), max_size=2)):
        old = parts.pop(leaf)
        sizes = st.lists(st.sampled_from([0, 1, 2, 3, 16, 32, *old.shape[-2:]]), max_size=3)
        shape = data.draw(st.none() | st.just(old.shape) | sizes.filter(lambda sizes: np.prod(sizes) < 2**16))
        if shape is not None:
            parts[leaf] = torch.ones(shape).to(data.draw(st.sampled_from([old.dtype, *_DTYPES])))
    changes = data.draw(st.none() | st.dictionaries(st.sampled_from(_SETTINGS), _JUNK, max_size=2))
    tensors = named(parts) | named(parts_of(scheme), "model.layers.1.proj.")
    assert_report_or_refusal(write(tmp_path, tensors, None if changes is None else config_of(scheme, **changes)))
