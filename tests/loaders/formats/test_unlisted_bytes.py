"""What a container holds and its listing does not account for costs the pass."""

import io
import pickle
import pickletools
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tfdebug
from tfdebug.loaders.formats.pickles import opcodes

from support import FIXTURES, normal, only

WEIGHTS = {"a.weight": normal(8, 8), "b.weight": normal(8, 4)}


def array_bytes(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def damage(path):
    return only(tfdebug.inspect(path), "damaged-file", "error").message


def test_bytes_after_an_array(tmp_path):
    (tmp_path / "w.npy").write_bytes(array_bytes(normal(8, 8)) + bytes(256))
    assert "256 bytes that its header does not account for" in damage(tmp_path / "w.npy")
    with zipfile.ZipFile(tmp_path / "w.npz", "w") as archive:
        archive.write(tmp_path / "w.npy", "w.npy")
    assert "256 bytes that the header of w does not" in damage(tmp_path / "w.npz")


@pytest.mark.parametrize("hidden", [0, 1, 2])
def test_a_member_that_the_directory_omits(tmp_path, hidden):
    with zipfile.ZipFile(tmp_path / "w.npz", "w") as archive:
        for name in "abc":
            archive.writestr(f"{name}.npy", array_bytes(normal(8, 8)))
        del archive.filelist[hidden]
    assert f"{30 + 5 + 128 + 256} bytes that its zip directory" in damage(tmp_path / "w.npz")


def test_a_name_that_is_used_twice(tmp_path):
    np.savez(tmp_path / "w.npz", **WEIGHTS)
    with zipfile.ZipFile(tmp_path / "w.npz", "a") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("a.weight.npy", array_bytes(normal(8, 8)))
    assert "a member may be hidden" in damage(tmp_path / "w.npz")


def test_the_other_members_of_an_npz(tmp_path):
    np.savez(tmp_path / "w.npz", **WEIGHTS)
    with zipfile.ZipFile(tmp_path / "w.npz", "a") as archive:
        archive.writestr("notes.txt", "trained on Monday")
        archive.writestr("c", array_bytes(normal(3)))
        archive.writestr("more.pt", b"")
    report = tfdebug.inspect(tmp_path / "w.npz")
    assert (len(report.tensors), report.unread) == (3, ["w.npz also holds more.pt; unzip it to check that"])


def test_a_storage_that_the_pickle_does_not_list(tmp_path):
    torch.save({"w": torch.ones(4)}, tmp_path / "m.pt")
    with zipfile.ZipFile(tmp_path / "m.pt", "a") as archive:
        archive.writestr("m/data/1", bytes(16))
    assert "does not list m/data/1" in damage(tmp_path / "m.pt")


@pytest.mark.parametrize("name", ["torch/legacy.pth", "gguf/llama-q8_0.gguf"])
def test_bytes_after_the_last_tensor(tmp_path, name):
    path = tmp_path / name.partition("/")[2]
    path.write_bytes((FIXTURES / name).read_bytes() + bytes(640))
    assert "does not account for" in damage(path)


def test_a_second_pickle_is_unread(tmp_path):
    (tmp_path / "m.pkl").write_bytes(2 * pickle.dumps(WEIGHTS))
    assert tfdebug.inspect(tmp_path / "m.pkl").unread == [
        "m.pkl holds more than one pickle, and only the first was read"
    ]


VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text() | st.binary() | st.integers(0, 999).map("x".__mul__),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner) | st.tuples(inner, st.just(range)),
)


@given(VALUES, st.integers(1, 5), st.sampled_from([600, 2**20]))
def test_opcodes_are_counted_as_pickletools_counts_them(value, protocol, block):
    data = pickle.dumps([value, *range(5000)], protocol)
    count = sum(1 for _ in pickletools.genops(data)) - 1  # without STOP
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opcodes, "_BLOCK_BYTES", block)
        assert [opcodes.has_more_opcodes(io.BytesIO(data), most) for most in (count - 1, count)] == [True, False]


def test_a_pickle_past_the_limit_is_refused_before_it_is_run(tmp_path, monkeypatch):
    monkeypatch.setattr(pickletools, "genops", None)
    (tmp_path / "m.pt").write_bytes(b"\x80\x02" + b"]" * 20_000_001 + b".")
    with pytest.raises(tfdebug.TfdebugError, match="limit of 20,000,000 opcodes"):
        tfdebug.inspect(tmp_path / "m.pt")


@pytest.mark.parametrize(("levels", "cause"), [(60, "nested values"), (20, "holds no tensors")])
def test_shared_lists_are_counted_without_being_walked(tmp_path, levels, cause):
    nest = [1.0]
    for _ in range(levels):
        nest = [nest, nest]
    (tmp_path / "m.pt").write_bytes(pickle.dumps({"a": nest}, 2))
    with pytest.raises(tfdebug.TfdebugError, match=cause):
        tfdebug.inspect(tmp_path / "m.pt")
