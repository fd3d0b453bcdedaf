import shutil
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest
from format_checks import check_is_judged_or_declined, mutated, relations, tensors_in, values_of, write_gguf
from gguf import GGMLQuantizationType as Type
from gguf.scripts import gguf_convert_endian
from hypothesis import given, settings
from hypothesis import strategies as st

import tfdebug
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats.gguf import header
from tfdebug.loaders.io import fs

from support import FIXTURES, normal, only, problems

SOURCE, SPLIT = FIXTURES / "safetensors" / "sharded", FIXTURES / "gguf" / "split"
QUANTIZED = FIXTURES / "gguf" / "llama-q8_0.gguf"
BLOCK_TYPES = [kind for kind in Type if gguf.GGML_QUANT_SIZES[kind][0] > 1]


def random_blocks(kind):
    return np.random.default_rng(0).integers(0, 256, (5, 3 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)


def dequantized(blocks, kind):
    with np.errstate(all="ignore"):
        return gguf.dequantize(blocks, kind).astype(np.float64)


def patch(path, old, new):
    content = path.read_bytes()
    assert content.count(old) == 1
    path.write_bytes(content.replace(old, new))


@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_plain_types_need_no_library(tmp_path, monkeypatch, order):
    arrays = {
        code: (100 * normal(2, 3, 5, std=0.3)).astype(code) for code in ["f2", "f4", "f8", "i1", "i2", "i4", "i8"]
    }
    brain = normal(4, 6).astype(ml_dtypes.bfloat16)
    path = write_gguf(tmp_path / "m.gguf", arrays | {"bf16": (brain.view(np.uint16), Type.BF16)}, endianess=order)
    monkeypatch.setitem(sys.modules, "gguf", None)
    tensors = tensors_in(path)
    for name, array in (arrays | {"bf16": brain}).items():
        assert (tensors[name].shape, tensors[name].dtype.name) == (array.shape, array.dtype.name)
        np.testing.assert_array_equal(values_of(tensors[name]), array.astype(np.float64).ravel())
        assert tensors[name].plain_box or order is gguf.GGUFEndian.BIG


def test_quantized_types_name_their_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(TfdebugError, match="extra `gguf`"):
        tfdebug.inspect(QUANTIZED)


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)
def test_block_types_decode_as_the_library_does(tmp_path, kind):
    path = write_gguf(tmp_path / "m.gguf", {"w": (blocks := random_blocks(kind), kind)})
    tensor = tensors_in(path)["w"]
    try:
        expected = dequantized(blocks, kind)
    except NotImplementedError:
        assert kind.name in tensor.unreadable
        assert not tfdebug.inspect(path).complete
        return
    assert (tensor.shape, tensor.encoding) == (expected.shape, kind.name)
    np.testing.assert_array_equal(values_of(tensor), expected.ravel())
    np.testing.assert_array_equal(values_of(tensor, 37, 301), expected.ravel()[37:301])


@pytest.mark.parametrize("kind", gguf_convert_endian.byteswap_tensors, ids=lambda kind: kind.name)
def test_blocks_after_the_librarys_change_of_byte_order(tmp_path, monkeypatch, kind):
    path = write_gguf(tmp_path / "m.gguf", {"w": (blocks := random_blocks(kind), kind)})
    monkeypatch.setattr(sys, "argv", ["convert", str(path), "big"])
    monkeypatch.setattr("builtins.input", lambda prompt: "YES")
    gguf_convert_endian.main()
    assert path.read_bytes()[4:8] == b"\0\0\0\3"
    np.testing.assert_array_equal(values_of(tensors_in(path)["w"]), dequantized(blocks, kind).ravel())


def test_other_big_endian_blocks_are_not_guessed_at(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {"w": (random_blocks(Type.Q5_K), Type.Q5_K)}, endianess=gguf.GGUFEndian.BIG)
    assert "big-endian Q5_K" in tensors_in(path)["w"].unreadable


def test_header_with_a_large_vocabulary_and_its_own_alignment(tmp_path):
    def prepare(writer):
        writer.add_custom_alignment(256)
        writer.add_token_list(["x" * (token % 23 + 1) for token in range(40_000)] + ["y" * 300_000, "z"])
        writer.add_token_scores([0.5] * 100)
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_chat_template("t" * 10_000)
        writer.add_name("tiny")

    checkpoint = load_checkpoint(write_gguf(tmp_path / "m.gguf", {"a": normal(3), "b": normal(7, 2)}, prepare))
    assert checkpoint.metadata["general.name"] == "tiny"
    np.testing.assert_array_equal(values_of(checkpoint.tensors[1]), normal(7, 2).ravel())


def test_versions(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {"w": normal(4, 4)})
    patch(path, b"GGUF\3", b"GGUF\2")
    assert tensors_in(path)["w"].shape == (4, 4)
    patch(path, b"GGUF\2", b"GGUF\1")
    with pytest.raises(TfdebugError, match="version 1 of GGUF"):
        tfdebug.inspect(path)


@pytest.mark.parametrize("order", [gguf.GGUFEndian.LITTLE, gguf.GGUFEndian.BIG], ids=["little", "big"])
def test_all_metadata_is_read_on_request_and_within_a_limit(tmp_path, monkeypatch, order):
    stated = {"text": "é" * 2000, "tokens": ["a", "", "b c"], "scores": [0.5, -2.0], "flag": True}

    def prepare(writer):
        for key, value in (stated | {"nested": [[1], [2]], "last": 7}).items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    file = fs.file(write_gguf(tmp_path / "m.gguf", {"w": np.ones(4, np.float32)}, prepare, endianess=order))
    assert header.read_metadata(file) == {"general.architecture": "test", **stated, "last": 7}
    assert set(header.read_header(file).metadata) == {"general.architecture", "flag", "last"}
    monkeypatch.setattr(header, "MAX_KEPT_ITEMS", 4)
    with pytest.raises(TfdebugError, match="past the limit of 4 items"):
        header.read_metadata(file)


def test_lossless_conversion_differs_only_by_the_rotary_permutation():
    rows = tfdebug.compare(SOURCE, SPLIT).tensors
    assert len(rows) == 39
    for row in rows:
        assert row.matched_by == "rename"
        assert row.relation == ("permuted" if "q_proj" in row.name or "k_proj" in row.name else "identical")
    assert set(relations(SPLIT, SOURCE).values()) == {"identical", "permuted"}


def test_quantized_model_is_healthy_and_matches_the_librarys_reader():
    assert problems(tfdebug.inspect(QUANTIZED)) == []
    tensors = tensors_in(QUANTIZED)
    for theirs in gguf.GGUFReader(QUANTIZED).tensors:
        expected = dequantized(theirs.data, theirs.tensor_type)
        np.testing.assert_array_equal(values_of(tensors[theirs.name]).reshape(tensors[theirs.name].shape), expected)


def test_a_nan_scale_is_found(tmp_path):
    blocks = gguf.quantize(normal(8, 64), Type.Q8_0)
    blocks[3, :2] = np.array([np.nan], np.float16).view(np.uint8)
    only(tfdebug.inspect(write_gguf(tmp_path / "m.gguf", {"fc.weight": (blocks, Type.Q8_0)})), "non-finite", "error")


def test_rotary_tables_lie_beside_the_model(tmp_path):
    table = np.array([1, 1, 1e30, 1e30], np.float32)
    report = tfdebug.inspect(write_gguf(tmp_path / "m.gguf", {"fc.weight": normal(8, 8), "rope_freqs.weight": table}))
    assert ([other.name for other in report.other_tensors], problems(report)) == (["rope_freqs.weight"], [])


def test_truncation_keeps_the_whole_tensors(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {name: normal(8, 8) for name in "abc"})
    path.write_bytes(path.read_bytes()[:-300])
    finding = only(tfdebug.inspect(path), "damaged-file", "error")
    assert "300 bytes are missing, which cuts off 2 of 3 tensors" in finding.message
    assert [name for name, tensor in tensors_in(path).items() if not tensor.unreadable] == ["a"]


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (b"second", b"first_", "lists first_ 2 times"),
        (bytes(12) + b"\1" + bytes(6), bytes(11) + b"\xe0" + bytes(7), "first_ and second overlap"),
        (b"second\2\0\0\0\x08" + bytes(7), b"second\2\0\0\0" + b"\xff" * 8, "not counts"),
    ],
    ids=["name", "offset", "shape"],
)
def test_contradictory_headers(tmp_path, old, new, complaint):
    patch(path := write_gguf(tmp_path / "m.gguf", {"first_": normal(8, 8), "second": normal(8, 8)}), old, new)
    assert complaint in only(tfdebug.inspect(path), "damaged-file", "error").message


def test_the_first_split_stands_for_the_model(monkeypatch):
    monkeypatch.chdir(SPLIT)
    for path in (SPLIT, SPLIT / "llama-00001-of-00003.gguf", "llama-00001-of-00003.gguf"):
        report = tfdebug.inspect(path)
        assert (len(report.tensors), len(report.sources), report.findings) == (39, 3, [])
    assert load_checkpoint("llama-00002-of-00003.gguf").part_of == "."


def test_few_bits_are_not_taken_for_pruning_or_for_a_cast(tmp_path):
    """Ternary weights are mostly zeros, and their scales have 16 bits."""
    blocks = {
        f"blk.{n}.ffn_up.weight": (gguf.quantize(normal(256, 256, seed=n), Type.TQ2_0), Type.TQ2_0) for n in range(4)
    }
    report = tfdebug.inspect(write_gguf(tmp_path / "m.gguf", blocks))
    assert (report.tensors[0].zeros > 2**15, report.findings) == (True, [])
    wiped = write_gguf(tmp_path / "m.gguf", blocks | {"output.weight": np.zeros((8, 256), np.float32)})
    only(tfdebug.inspect(wiped), "zero-tensor", "error")


@pytest.mark.parametrize("name", ["", "llama-00001-of-00003.gguf"])
def test_a_missing_split(name, tmp_path):
    shutil.copytree(SPLIT, tmp_path / "split", ignore=shutil.ignore_patterns("*-00002-*"))
    report = tfdebug.inspect(tmp_path / "split" / name)
    assert "llama-00002-of-00003.gguf" in only(report, "missing-shard", "error").message


@settings(max_examples=100)
@given(st.data())
def test_mutated_and_truncated_files(tmp_path, data):
    (tmp_path / "m.gguf").write_bytes(mutated(data, QUANTIZED.read_bytes(), within=4000))
    check_is_judged_or_declined(tmp_path / "m.gguf")
