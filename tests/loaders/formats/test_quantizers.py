"""MLX, torchao, ModelOpt, ComfyUI and Mistral, against the files and the decoding of their own libraries."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from mutation import assert_report_or_plain_error, damaged
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch_versions import skip_unless_torch_reads, torch_reads

import tfdebug
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.formats.quantized.affine import affine_of
from tfdebug.loaders.tensors.reader import Reader

from support import FIXTURES, only, problems

QUANTIZERS = FIXTURES / "quantizers"
ORIGINAL = QUANTIZERS / "original.safetensors"
FILES = sorted(
    str(path.relative_to(QUANTIZERS)) for path in QUANTIZERS.glob("*/*") if path.suffix in (".safetensors", ".bin")
)
SCHEMES = [file.partition("/")[0] for file in FILES if file.endswith(".safetensors")]
MODULE = "model.layers.0.self_attn.k_proj."
WEIGHT = MODULE + "weight"
OTHER_SHAPES = ("comfyui-nvfp4", "comfyui-mxfp8", "modelopt-fp8-block", "mlx-experts")
"""These hold another layer than `ORIGINAL`, or pad it."""
FUZZ = settings(max_examples=200, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


class Copy:
    """A fixture's tensors, metadata and config, to be changed and written."""

    def __init__(self, scheme):
        skip_unless_torch_reads(scheme)
        path = QUANTIZERS / scheme / "model.safetensors"
        self.tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        with safe_open(path, "pt") as file:
            self.metadata = file.metadata() or {}
        self.config = json.loads(config.read_text()) if (config := path.with_name("config.json")).exists() else {}

    def part(self, leaf):
        return next(tensor for name, tensor in self.tensors.items() if name.endswith("." + leaf))

    def write(self, folder):
        save_file(self.tensors, folder / "model.safetensors", self.metadata or None)
        (folder / "config.json").write_text(json.dumps(self.config))
        return folder


def values_of(tensor):
    with Reader() as reader:
        return reader.values(tensor, 0, tensor.count).reshape(tensor.shape)


def decoded(path):
    return {tensor.name: values_of(tensor) for tensor in load_checkpoint(path).tensors if tensor.quantization}


def assert_decodes_as(path, scheme):
    ours = decoded(path)
    with np.load(QUANTIZERS / scheme / "expected.npz") as expected:
        assert ours.keys() == expected.keys()
        for name, sample in expected.items():
            values = ours[name].ravel()
            np.testing.assert_allclose(values[:: values.size // 400 | 1], sample, rtol=1e-5, atol=1e-8)


def assert_not_decoded(path):
    report = tfdebug.inspect(path)
    assert (report.verdict, problems(report)) == ("incomplete", [])
    assert not any(row.quantization for row in report.tensors)


@pytest.mark.parametrize("file", FILES)
def test_decodes_as_its_own_library_does(file):
    assert_decodes_as(QUANTIZERS / file, file.partition("/")[0])
    report = tfdebug.inspect(QUANTIZERS / file)
    assert (report.verdict, problems(report)) == ("pass", [])
    assert all(row.quantization or len(row.shape) == 1 for row in report.tensors)


@pytest.mark.parametrize("file", FILES)
def test_any_range_reads_the_same_from_a_pickled_descriptor(file):
    tensor = max(load_checkpoint(QUANTIZERS / file).tensors, key=lambda each: each.count)
    whole, copy = values_of(tensor).ravel(), pickle.loads(pickle.dumps(tensor))
    with Reader() as reader:
        for start in np.random.default_rng(0).integers(0, tensor.count, 20).tolist():
            stop = min(start + 1 + start % 900, tensor.count)
            np.testing.assert_array_equal(reader.values(copy, start, stop), whole[start:stop])


@pytest.mark.parametrize("file", [file for file in FILES if not file.startswith(OTHER_SHAPES)])
def test_compare_gives_the_error_and_expects_it(file):
    original = load_file(ORIGINAL)[WEIGHT].double().numpy()
    error = np.linalg.norm(decoded(QUANTIZERS / file)[WEIGHT] - original) / np.linalg.norm(original)
    report = tfdebug.compare(ORIGINAL, QUANTIZERS / file)
    (row,) = report.summary.quantization
    assert row.median_error == pytest.approx(error, rel=1e-5)
    assert row.median_expected_error == pytest.approx(error, rel=0.3)
    assert problems(report) == []


def test_architecture_counts_values_and_stored_bytes():
    summary = tfdebug.architecture(QUANTIZERS / "mlx-experts").summary
    experts = 2 * 3 * 64 * 64
    others = 32 * 64 + 2 * (64 + 16) * 64 + 2 * 64 + 3 * 64 + 2 * 16  # embedding, attention, router, norms
    assert (summary.parameters, summary.active_parameters) == (experts + others, experts // 2 + others)
    assert summary.bytes == sum(each.nbytes for each in Copy("mlx-experts").tensors.values())


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_torchao_takes_the_same_room_in_either_file(name):
    summary = tfdebug.architecture(QUANTIZERS / "torchao-int8" / name).summary
    assert summary.parameters == 16 * 128
    assert summary.bytes == sum(each.nbytes for each in Copy("torchao-int8").tensors.values())


@pytest.mark.parametrize("value", [0, float("nan")])
@pytest.mark.parametrize(
    ("scheme", "leaf"),
    [
        ("mlx-4", "scales"),
        ("mlx-experts-nvfp4", "global_scale"),
        ("torchao-int8", "_weight_scale"),
        ("torchao-nvfp4", "_weight_scale"),
        ("torchao-nvfp4", "_weight_per_tensor_scale"),
        ("modelopt-nvfp4", "weight_scale"),
        ("modelopt-nvfp4", "weight_scale_2"),
        ("modelopt-nvfp4", "input_scale"),
        ("modelopt-fp8-block", "weight_scale"),
        ("comfyui-fp8", "weight_scale"),
    ],
)
def test_a_bad_scale_is_a_finding(scheme, leaf, value, tmp_path):
    copy = Copy(scheme)
    copy.part(leaf).view(-1)[0] = value
    assert leaf in only(tfdebug.inspect(copy.write(tmp_path)), "bad-scale", "error").message


@pytest.mark.parametrize(
    ("scheme", "leaf"),
    [
        ("mlx-mxfp4", "scales"),
        ("torchao-mxfp8", "_weight_scale"),
        ("modelopt-mxfp4", "weight_scale"),
        ("comfyui-mxfp8", "weight_scale"),
    ],
)
def test_exponents_are_zero_scales_if_all_their_bytes_are_zero(scheme, leaf, tmp_path):
    copy = Copy(scheme)
    exponents = copy.part(leaf).view(torch.uint8).view(-1)
    exponents[:4] = 0
    assert ("bad-scale", "error") not in problems(tfdebug.inspect(copy.write(tmp_path)))
    exponents[:] = 0
    assert f"{leaf} that are zero" in only(tfdebug.inspect(copy.write(tmp_path)), "bad-scale", "error").message


def test_a_bad_scale_in_a_pickle_is_a_finding(tmp_path):
    path = shutil.copy(QUANTIZERS / "torchao-int8/pytorch_model.bin", tmp_path)
    (box,) = affine_of(load_checkpoint(path).tensors[0]).scales.tensor.boxes
    with open(path, "r+b") as file:
        file.seek(box.offset)
        file.write(bytes(4))
    (finding,) = (each for each in tfdebug.inspect(path).findings if each.rule == "bad-scale")
    assert finding.tensors == [WEIGHT]
    assert "Int8Tensor.scale that are zero" in finding.message


@pytest.mark.parametrize(
    ("scheme", "leaf"),
    [
        ("mlx-4", "scales"),
        ("mlx-4", "biases"),
        ("torchao-int4", "_weight_zero_point"),
        ("modelopt-nvfp4", "weight_scale"),
        ("modelopt-nvfp4", "weight_scale_2"),
        ("comfyui-mxfp8", "weight_scale"),
    ],
)
def test_a_missing_part_is_a_finding(scheme, leaf, tmp_path):
    copy = Copy(scheme)
    del copy.tensors[MODULE + leaf]
    assert f"{leaf} is missing" in only(tfdebug.inspect(copy.write(tmp_path)), "bad-scale", "error").message


@pytest.mark.parametrize("scheme", [each for each in SCHEMES if not each.startswith(("mlx-1", "mlx-2", "mlx-experts"))])
def test_a_file_without_its_config_is_decoded_rightly_or_not_at_all(scheme, tmp_path):
    path = shutil.copy(QUANTIZERS / scheme / "model.safetensors", tmp_path)
    if scheme == "modelopt-int4":
        assert_not_decoded(path)
    else:
        assert_decodes_as(path, scheme)


@pytest.mark.parametrize("scheme", ["mlx-1", "mlx-2"])
def test_one_bit_is_not_told_from_two_without_a_config(scheme, tmp_path):
    assert_not_decoded(shutil.copy(QUANTIZERS / scheme / "model.safetensors", tmp_path))


def test_older_mlx_configs_have_only_their_own_key(tmp_path):
    copy = Copy("mlx-2")
    copy.config = {"quantization": {"group_size": 64, "bits": 2}}
    assert_decodes_as(copy.write(tmp_path), "mlx-2")


def test_comfyui_may_mark_its_layers_in_the_metadata(tmp_path):
    copy = Copy("comfyui-nvfp4")
    (name,) = (each for each in copy.tensors if each.endswith("comfy_quant"))
    del copy.tensors[name]
    layers = {name.removesuffix(".comfy_quant"): {"format": "nvfp4"}}
    copy.metadata = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}
    assert_decodes_as(copy.write(tmp_path), "comfyui-nvfp4")


@pytest.mark.parametrize(
    "layer", [{"convrot": True}, {"params": {"convrot": True}}, {"format": "other"}, {"format": 1}]
)
def test_comfyui_layers_of_another_kind_are_not_taken_for_plain_int8(layer, tmp_path):
    copy = Copy("comfyui-int8")
    del copy.tensors[MODULE + "comfy_quant"]
    layers = {MODULE[:-1]: {"format": "int8_tensorwise"} | layer}
    copy.metadata = {"_quantization_metadata": json.dumps({"layers": layers})}
    assert_not_decoded(copy.write(tmp_path))


@pytest.mark.parametrize(
    "leaves",
    [("qscale_weight", "qscale_act"), ("scale_weight", "scale_input")],
    ids=["mistral", "older-comfyui"],
)
def test_fp8_under_other_names(leaves, tmp_path):
    copy = Copy("modelopt-fp8")
    for leaf, own in zip(leaves, ("weight_scale", "input_scale"), strict=True):
        copy.tensors[MODULE + leaf] = copy.tensors.pop(MODULE + own)
    copy.tensors["scaled_fp8"], copy.config = torch.zeros(2, dtype=torch.float8_e4m3fn), {}
    assert_decodes_as(copy.write(tmp_path), "modelopt-fp8")
    assert [row.name for row in tfdebug.inspect(tmp_path).tensors] == [WEIGHT]


@pytest.mark.parametrize(("module", "is_found"), [("wv", True), ("kv_fake_quantizer", False)])
def test_mistrals_activation_scales_may_be_uncalibrated(module, is_found):
    codes = Copy("modelopt-fp8").part("weight")
    tensors = {"wq.weight": codes, "wq.qscale_weight": torch.tensor(0.01), "wq.qscale_act": torch.tensor(0.3)}
    report = tfdebug.inspect(tensors | {f"{module}.qscale_act": torch.tensor(1.0)})
    assert problems(report) == [("uncalibrated-scale", "warning")] * is_found


def test_a_scale_of_the_inputs_is_part_of_the_weight(tmp_path):
    copy, scales = Copy("modelopt-nvfp4"), torch.linspace(0.5, 2, 128)
    copy.tensors[MODULE + "pre_quant_scale"] = scales
    expected = decoded(QUANTIZERS / "modelopt-nvfp4")[WEIGHT] * scales.numpy()
    np.testing.assert_allclose(decoded(copy.write(tmp_path))[WEIGHT], expected, rtol=1e-6)
    assert "is not known" in tfdebug.compare(ORIGINAL, tmp_path).skipped[-1].reason


def test_modelopts_stacked_experts_are_transposed(tmp_path):
    copy, name = Copy("modelopt-nvfp4"), "mlp.experts.down_proj"
    copy.tensors = {
        name: torch.stack([copy.part("weight").T] * 2).contiguous(),
        f"{name}_weight_scale": torch.stack([copy.part("weight_scale").T] * 2).contiguous(),
        f"{name}_weight_scale_2": copy.part("weight_scale_2") * torch.tensor([1, 2]),
        f"{name}_input_scale": copy.part("input_scale"),
    }
    one = decoded(QUANTIZERS / "modelopt-nvfp4")[WEIGHT].T
    (tensor,) = load_checkpoint(copy.write(tmp_path)).tensors
    np.testing.assert_array_equal(values_of(tensor), [one, 2 * one])


def test_torchaos_packed_int4_has_its_scales_transposed(tmp_path):
    codes, scales, zeros = torch.randint(-8, 8, (6, 64), dtype=torch.int8), torch.rand(2, 6) + 1, torch.randn(2, 6)
    parts = {"qdata": codes[:, ::2] & 15 | codes[:, 1::2] << 4, "scale": scales, "zero_point": zeros}
    entry = {"_type": "Int4Tensor", "_data": {"block_size": [1, 32]}, "_tensor_data_names": list(parts)}
    path = tmp_path / "x.safetensors"
    save_file({f"fc._weight_{k}": v for k, v in parts.items()}, path, {"fc.weight": json.dumps(entry)})
    expected = codes * scales.T.repeat_interleave(32, 1) + zeros.T.repeat_interleave(32, 1)
    np.testing.assert_allclose(decoded(path)["fc.weight"], expected, atol=1e-5)


def test_a_torchao_class_that_is_tiled_for_a_gpu_is_not_decoded(tmp_path):
    copy = Copy("torchao-int8")
    copy.metadata[WEIGHT] = copy.metadata[WEIGHT].replace("Int8Tensor", "Int4TilePackedTo4dTensor")
    assert_not_decoded(copy.write(tmp_path))


@FUZZ
@given(file=st.sampled_from(FILES), data=st.data())
def test_damaged_bytes(file, data, tmp_path):
    path = tmp_path / ("x." + file.rpartition(".")[2])
    path.write_bytes(data.draw(damaged((QUANTIZERS / file).read_bytes())))
    assert_report_or_plain_error(path)


_DTYPES = [torch.bool, torch.uint8, torch.int8, torch.uint32, torch.half, torch.float8_e4m3fn]
_JUNK = st.sampled_from([None, True, 0, -1, 3, 2**70, 1.5, "x", [], [0, 0], [1, 2**70], [[1]], {}, {"_data": []}])
_SETTINGS = st.sampled_from(["bits", "group_size", "block_size", "target_dtype", "is_swizzled_scales", MODULE[:-1]])


@FUZZ
@given(scheme=st.sampled_from(SCHEMES).filter(torch_reads), data=st.data())
def test_parts_and_settings_that_do_not_fit(scheme, data, tmp_path):
    copy = Copy(scheme)
    for name in data.draw(st.sets(st.sampled_from(sorted(copy.tensors)), max_size=2)):
        old = copy.tensors.pop(name)
        sizes = st.lists(st.sampled_from([0, 1, 2, 3, 16, *old.shape[-2:]]), max_size=3)
        shape = data.draw(st.none() | st.just(old.shape) | sizes.filter(lambda sizes: np.prod(sizes) < 2**16))
        if shape is not None:
            copy.tensors[name] = torch.ones(shape).to(data.draw(st.sampled_from([old.dtype, *_DTYPES])))
    changes = data.draw(st.dictionaries(_SETTINGS, _JUNK, max_size=2))
    copy.config.get("quantization", {}).update(changes)
    if entry := json.loads(copy.metadata.get(WEIGHT, "null")):
        copy.metadata[WEIGHT] = json.dumps(entry | {"_data": entry["_data"] | changes})
    copy.tensors["norm.weight"] = torch.ones(4)
    assert_report_or_plain_error(copy.write(tmp_path) / "model.safetensors")
