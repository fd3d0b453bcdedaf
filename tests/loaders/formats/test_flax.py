import sys

import ml_dtypes
import msgpack
import numpy as np
import pytest
from format_checks import check_is_judged_or_declined, mutated, relations, tensors_in, values_of
from hypothesis import given, settings
from hypothesis import strategies as st

import tfdebug
from tfdebug.loaders.errors import TfdebugError

from support import FIXTURES, normal, only, problems

FOLDER = FIXTURES / "jax"
STATE, CHUNKED = FOLDER / "state.msgpack", FOLDER / "chunked.msgpack"


def write(path, tree):
    def as_flax_does(array):
        return msgpack.ExtType(1, msgpack.packb((array.shape, array.dtype.name, array.tobytes())))

    path.write_bytes(msgpack.packb(tree, default=as_flax_does))
    return path


@pytest.mark.parametrize("path", [STATE, CHUNKED], ids=lambda path: path.stem)
def test_parameters_are_the_model_and_need_no_library(monkeypatch, path):
    monkeypatch.setitem(sys.modules, "msgpack", None)
    assert list(relations(FOLDER / "params.safetensors", path).values()) == ["identical"] * 4
    assert problems(tfdebug.inspect(path)) == []


def test_the_rest_of_the_state_lies_beside_the_model():
    assert {other.name.split(".")[0] for other in tfdebug.inspect(STATE).other_tensors} == {"batch_stats", "opt_state"}


@pytest.mark.parametrize(("key", "expected"), [("batch_stats", [("non-finite", "error")]), ("opt_state", [])])
def test_batch_statistics_are_checked(tmp_path, key, expected):
    tree = {"params": {"fc": {"kernel": normal(8, 8)}}, key: {"norm": {"mean": np.full(8, np.nan, np.float32)}}}
    assert problems(tfdebug.inspect(write(tmp_path / "m.msgpack", tree))) == expected


def test_arrays_among_every_kind_of_value(tmp_path):
    plain = [None, True, -3, -200, 2**40, 0.5, "x" * 300, "y" * 70_000, b"z" * 300, list(range(20)), {}]
    arrays = {
        "large": normal(200, 100),
        "scalar": np.array(3, np.int8),
        "empty": normal(0, 4),
        "fp8": normal(3, 3, std=1).astype(ml_dtypes.float8_e4m3fn),
    }
    tree = {"plain": plain, "other": msgpack.ExtType(2, b"ab"), **arrays, "odd": np.zeros(4, ml_dtypes.int4)}
    tensors = tensors_in(write(tmp_path / "m.msgpack", tree))
    assert tensors.pop("odd").unreadable == "unknown dtype int4"
    assert tensors.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(values_of(tensors[name]).reshape(tensors[name].shape), array.astype(np.float64))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (STATE.read_bytes()[:-500], "is truncated"),
        (STATE.read_bytes() + b"\0\0", "2 bytes follow its last value"),
        (STATE.read_bytes().replace(b"float32", b"float64"), "bytes to match"),
        (CHUNKED.read_bytes().replace(b"shape\x82\xa10\x10", b"shape\x82\xa10\x11"), "do not make up their array"),
    ],
    ids=["truncated", "trailing", "dtype", "chunks"],
)
def test_damage(tmp_path, content, complaint):
    (tmp_path / "m.msgpack").write_bytes(content)
    assert complaint in only(tfdebug.inspect(tmp_path / "m.msgpack"), "damaged-file", "error").message


def test_endless_nesting(tmp_path):
    (tmp_path / "m.msgpack").write_bytes(b"\x81\xa1a" * 5000)
    with pytest.raises(TfdebugError, match="past the limit"):
        tfdebug.inspect(tmp_path / "m.msgpack")


@settings(max_examples=100)
@given(st.data())
def test_mutated_and_truncated_files(tmp_path, data):
    (tmp_path / "m.msgpack").write_bytes(mutated(data, data.draw(st.sampled_from([STATE, CHUNKED])).read_bytes()))
    check_is_judged_or_declined(tmp_path / "m.msgpack")
