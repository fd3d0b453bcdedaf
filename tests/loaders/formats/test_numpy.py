import io
import os
import pickle
import shutil
import zipfile
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mutation import assert_report_or_plain_error, damaged

import tfdebug
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.errors import DefectKind
from tfdebug.loaders.io import zip_archive
from tfdebug.loaders.io.sources import read_bytes
from tfdebug.loaders.tensors.reader import Reader

from support import FIXTURES, normal, only, problems

NUMPY = FIXTURES / "numpy"


def read_whole(tensor):
    with Reader(2**14, 2**16) as reader:
        return np.concatenate([block.copy() for _, block in reader.blocks(tensor)]).reshape(tensor.shape)


def npy_bytes(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize("name", ["stored.npz", "compressed.npz", "arrays", "model.joblib"])
def test_each_form_is_identical_with_safetensors(name):
    report = tfdebug.compare(NUMPY / "reference.safetensors", NUMPY / name)
    assert [row.relation for row in report.tensors] == ["identical"] * 4


@pytest.mark.parametrize("code", ["?", "i1", "u1", "<i2", ">u4", ">i8", "<f2", ">f2", ">f4", "<f8", ">c8", "<c16"])
@pytest.mark.parametrize(("order", "version"), [("C", (1, 0)), ("F", (2, 0)), ("F", (3, 0))])
def test_types_orders_and_versions(tmp_path, code, order, version):
    array = (np.arange(24).reshape(2, 3, 4) % 7).astype(code, order=order)
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, array, version)
    (tensor,) = pickle.loads(pickle.dumps(load_checkpoint(tmp_path / "a.npy").tensors))
    assert (tensor.dtype.name, tensor.encoding) == (array.dtype.name, None)
    np.testing.assert_array_equal(read_whole(tensor), array)


def test_scalars_and_empty_arrays(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", scalar=2.5, empty=np.zeros((0, 3), order="F"))
    rows = {row.name: (row.shape, row.mean) for row in tfdebug.inspect(tmp_path / "a.npz").tensors}
    assert rows == {"scalar": ((), 2.5), "empty": ((0, 3), None)}


def test_stored_members_are_read_in_place_and_every_crc_is_known():
    assert all(tensor.plain_box for tensor in load_checkpoint(NUMPY / "stored.npz").tensors)
    for name in ("stored.npz", "compressed.npz"):
        checksums = load_checkpoint(NUMPY / name).checksums
        assert len(checksums) == 4
        assert all(zlib.crc32(read_bytes(each.source, each.offset, each.size)) == each.crc32 for each in checksums)


def test_a_type_that_the_file_does_not_name_is_shown_as_a_guess():
    rows = {row.name: row for row in tfdebug.inspect(NUMPY / "ml_dtypes.npz").tensors}
    guesses = {tensor.name: tensor.encoding for tensor in load_checkpoint(NUMPY / "ml_dtypes.npz").tensors}
    assert (rows["bfloat16"].mean, guesses["bfloat16"]) == (3.75, "bfloat16 (guessed from V2)")
    assert (rows["float8_e5m2"].mean, guesses["float8_e5m2"]) == (3.75, "float8_e5m2 (guessed from f1)")
    assert rows["float8_e4m3fn"].mean is None


def test_objects_are_never_unpickled_and_text_is_set_aside(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    records = np.zeros(2, [("shape", "f4")])
    np.savez(tmp_path / "a.npz", w=normal(4), objects=[MakesAFolder()], records=records, labels=["cat", "dog"])
    checkpoint = load_checkpoint(tmp_path / "a.npz")
    assert [tensor.name for tensor in checkpoint.tensors if tensor.unreadable] == ["objects", "records"]
    assert [tensor.name for tensor in checkpoint.other_tensors] == ["labels"]
    assert tfdebug.inspect(tmp_path / "a.npz").skipped
    assert not (tmp_path / "ran").exists()


def test_a_compressed_member_in_fortran_order_is_inflated_once(tmp_path, monkeypatch):
    array = np.asfortranarray(normal(2000, 100))
    np.savez_compressed(tmp_path / "a.npz", w=array)
    (tensor,) = pickle.loads(pickle.dumps(load_checkpoint(tmp_path / "a.npz").tensors))
    starts, rewind = [], zip_archive._InflatingStream._rewind
    monkeypatch.setattr(zip_archive._InflatingStream, "_rewind", lambda stream: starts.append(rewind(stream)))
    np.testing.assert_array_equal(read_whole(tensor), array)
    assert len(starts) == 1


def test_arrays_saved_end_to_end_are_all_read(tmp_path):
    (tmp_path / "a.npy").write_bytes(npy_bytes(np.ones(3)) + npy_bytes(np.full(2, 5.0)))
    assert {row.name: row.mean for row in tfdebug.inspect(tmp_path / "a.npy").tensors} == {"tensor": 1, "tensor_1": 5}


@pytest.mark.parametrize(("kept", "words"), [(4, "within its header"), (60, "within its header"), (500, "12 bytes")])
def test_a_truncated_file_costs_a_folder_only_that_array(tmp_path, kept, words):
    folder = shutil.copytree(NUMPY / "arrays", tmp_path / "arrays")
    assert problems(tfdebug.inspect(folder)) == []
    os.truncate(folder / "0.weight.npy", kept)
    report = tfdebug.inspect(folder)
    assert words in only(report, "damaged-file", "error").message
    assert {row.name for row in report.tensors if row.mean is not None} == {"0.bias", "2.bias", "2.weight"}


def test_a_bad_member_costs_an_archive_only_that_array(tmp_path):
    good = npy_bytes(normal(8))
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for name, content in {"good": good, "short": good[:-4], "junk": b"not an array"}.items():
            archive.writestr(f"{name}.npy", content)
    checkpoint = load_checkpoint(tmp_path / "a.npz")
    assert [tensor.name for tensor in checkpoint.tensors if not tensor.unreadable] == ["good"]
    assert [(d.kind, d.tensors) for d in checkpoint.defects] == [
        (DefectKind.TRUNCATED, ("short",)),
        (DefectKind.MALFORMED, ("junk",)),
    ]


@pytest.mark.parametrize("name", ["stored.npz", "compressed.npz", "arrays/2.bias.npy"])
@settings(max_examples=50)
@given(data=st.data())
def test_damage_gives_a_report_or_a_plain_error(tmp_path, name, data):
    path = tmp_path / os.path.basename(name)
    path.write_bytes(data.draw(damaged((NUMPY / name).read_bytes())))
    assert_report_or_plain_error(path)
