"""`export` on the files that each format's own library wrote."""

import json

import numpy as np
import pytest
import torch
from distributed_support import values
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch_versions import needs_mx_dtypes, skip_unless_torch_reads
from written import assert_same_bits, config_in, weights_in

import tfdebug
from tfdebug.loaders.checkpoints.load import load_checkpoint

from support import FIXTURES, cli


def matching(*patterns):
    return [str(path.relative_to(FIXTURES)) for pattern in patterns for path in sorted(FIXTURES.glob(pattern))]


PLAIN = matching(
    *("archives/*.zip", "dcp/*/", "deepspeed/*/", "demo", "gguf/split", "jax/*.msgpack", "jax/*zarr*", "jax/nnx"),
    *("keras[23]/*.h5", "keras[23]/*.keras", "keras3/sharded", "megatron/torch_dist", "numpy/arrays", "numpy/*.joblib"),
    *("numpy/*ed.npz", "onnx/*.onnx", "onnx/external", "optimizers/prodigy.pt", "orbax-aggregate/*", "torch/*"),
    *("rank_files/fsdp1", "rank_files/grid", "rank_files/hugging-face", "rank_files/dcp-safetensors"),
    *("safetensors/adapter", "safetensors/sharded"),
)
UNDECODED = "quantized/awq-gemv"
WITH_CODES = [each for each in matching("quantized/*/", "quantizers/[!o]*/") if each != UNDECODED]
PACKED = matching("gguf/*.gguf", "quantizers/old-*", "onnxruntime/[!f]*.onnx")
"""Safetensors has no way to store these codes."""


def assert_holds(target, source):
    written, read = weights_in(target), load_checkpoint(source).tensors
    assert written.keys() == {tensor.name for tensor in read}
    for tensor in read:
        assert str(written[tensor.name].dtype) == f"torch.{tensor.dtype.name}"
        np.testing.assert_array_equal(written[tensor.name].double().numpy(), values(tensor), strict=False)


def metadata_in(folder):
    return safe_open(folder / "model.safetensors", "pt").metadata()


@pytest.mark.parametrize("source", PLAIN)
def test_the_target_holds_the_sources_values(source, tmp_path):
    assert tfdebug.export(FIXTURES / source, tmp_path / "out").written
    assert_holds(tmp_path / "out", FIXTURES / source)


@needs_mx_dtypes
def test_every_dtype_is_copied(tmp_path):
    tfdebug.export(source := FIXTURES / "safetensors/dtypes.safetensors", tmp_path / "out")
    assert_same_bits(weights_in(tmp_path / "out"), load_file(source))


@pytest.mark.parametrize("source", WITH_CODES + PACKED)
def test_dequantizing_leaves_no_sign_of_the_scheme(source, tmp_path):
    target = tmp_path / "out"
    assert tfdebug.export(FIXTURES / source, target, dequantize=True).written
    assert_holds(target, FIXTURES / source)
    assert metadata_in(target).keys() == {"format"}
    assert not any("quant" in key for file in target.glob("*.json") for key in config_in(target, file.name))


@pytest.mark.parametrize("source", [*WITH_CODES, UNDECODED])
def test_a_cast_leaves_codes_and_scales_alone(source, tmp_path):
    skip_unless_torch_reads(source)
    target, stored = tmp_path / "out", weights_in(FIXTURES / source)
    plain = {t.name for t in load_checkpoint(FIXTURES / source).tensors if source != UNDECODED and not t.quantization}
    assert tfdebug.export(FIXTURES / source, target, dtype="float16").written
    assert_same_bits(weights_in(target), stored | {name: stored[name].half() for name in plain})
    assert metadata_in(target).items() >= (metadata_in(FIXTURES / source) or {}).items()


def test_comfyuis_metadata_goes_with_the_codes(tmp_path):
    parts = {"proj.weight": torch.ones(4, 4).to(torch.float8_e4m3fn), "proj.weight_scale": torch.tensor(0.5)}
    layers = json.dumps({"layers": {"proj": {"format": "float8_e4m3fn"}}})
    save_file(parts, tmp_path / "unet.safetensors", {"_quantization_metadata": layers, "author": "me"})
    tfdebug.export(tmp_path / "unet.safetensors", tmp_path / "out", dequantize=True)
    assert_same_bits(weights_in(tmp_path / "out"), {"proj.weight": torch.full((4, 4), 0.5)})
    assert metadata_in(tmp_path / "out") == {"format": "pt", "author": "me"}


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        *((source, [], "--dequantize decodes it") for source in PACKED),
        (UNDECODED, ["--dequantize"], "does not decode"),
        ("tensorflow/bundle", [], "a TensorFlow checkpoint"),
        ("jax/run", [], "name a folder that does"),
        ("torch", [], "several sets of weights"),
        ("rank_files/fsdp1/model_rank0.pt", [], "one rank's part"),
    ],
)
def test_what_cannot_be_exported_gets_a_clear_error(source, options, words, tmp_path, monkeypatch):
    monkeypatch.delenv("TFDEBUG_TRACEBACK")
    outcome = cli("export", FIXTURES / source, tmp_path / "out", *options)
    assert (outcome.code, list(tmp_path.iterdir())) == (2, [])
    assert words in " ".join(outcome.err.split())


@pytest.mark.parametrize("source", ["numpy/ml_dtypes.npz", "rank_files/partial", "keras3/quantized/int8.weights.h5"])
def test_a_source_with_unread_tensors_is_refused(source, tmp_path):
    report = tfdebug.export(FIXTURES / source, tmp_path / "out")
    assert (report.written, list(tmp_path.iterdir())) == (False, [])
    assert "cannot be read" in report.summary.headline


@pytest.mark.parametrize(
    ("source", "words"), [("gguf/split", "keep llama.cpp's names"), ("quantizers/mlx-experts", "axes that mlx gave")]
)
def test_the_report_says_when_the_layout_is_not_that_of_transformers(source, words, tmp_path):
    report = tfdebug.export(FIXTURES / source, tmp_path / "out", dequantize=True)
    assert any(words in change.message for change in report.changes)
