import os
import pickle
import signal
import zlib

import h5py
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mutation import assert_report_or_plain_error, damaged

import tfdebug
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.errors import DamagedFileError
from tfdebug.loaders.formats.hdf5 import chunks
from tfdebug.loaders.io import isolation, isolation_worker
from tfdebug.loaders.tensors.reader import Reader

from support import FIXTURES, normal, note, only, problems, save

LAYOUTS = {
    "contiguous": {},
    "big-endian": {"dtype": ">f4"},
    "chunked": {"chunks": (7, 5, 2)},
    "gzip": {"chunks": (30, 4, 3), "compression": "gzip", "dtype": ">f4"},
    "shuffled": {"chunks": (4, 11, 3), "compression": "gzip", "shuffle": True},
    "growable": {"chunks": (8, 4, 2), "maxshape": (30, None, 3)},
    "appended": {"chunks": (8, 4, 2), "maxshape": (None, 20, 5)},
    "roomy": {"chunks": (8, 4, 2), "maxshape": (50, 20, 5), "compression": "gzip"},
    "oversized": {"chunks": (64, 16, 3), "maxshape": (None, None, 3), "compression": "gzip"},
    "lzf": {"chunks": (16, 8, 3), "compression": "lzf", "shuffle": True},
    "checksummed": {"chunks": (16, 8, 3), "compression": "gzip", "fletcher32": True, "dtype": ">f4"},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.h5"


def compact():
    options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    options.set_layout(h5py.h5d.COMPACT)
    return options


def write_every_layout(path, array, **options):
    with h5py.File(path, "w", **options) as file:
        for name, layout in (LAYOUTS | {"compact": {"dcpl": compact()}}).items():
            file.create_dataset(name, data=array, **layout)


def tensors_of(path):
    return {tensor.name: tensor for tensor in pickle.loads(pickle.dumps(load_checkpoint(path).tensors))}


def read_whole(tensor):
    with Reader(256, 256) as reader:
        return np.concatenate([block.copy() for _, block in reader.blocks(tensor)]).reshape(tensor.shape)


@pytest.mark.parametrize("options", [{}, {"libver": "latest"}, {"userblock_size": 1024}], ids=str)
@pytest.mark.parametrize("window", [2**24, 512], ids=["in memory", "through a temporary file"])
def test_every_layout_gives_the_values_that_were_written(path, monkeypatch, options, window):
    monkeypatch.setattr(chunks, "_WINDOW_BYTES", window)
    monkeypatch.setattr(chunks, "_PIECE_BYTES", 300)
    write_every_layout(path, array := normal(30, 11, 3), **options)
    tensors = tensors_of(path)
    assert len(tensors) == len(LAYOUTS) + 1
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(read_whole(tensor), array, name)
    with h5py.File(path) as file:
        assert tensors["contiguous"].plain_box.offset == file["contiguous"].id.get_offset()


def test_a_copy_is_identical_and_keeps_its_names(path):
    model = {"0.weight": normal(300, 200), "block/inner/bias": normal(9), "é": np.arange(5)}
    with h5py.File(path, "w") as file:
        for name, array in model.items():
            file.create_dataset(name, data=array, compression="gzip")
    report = tfdebug.compare(save(path.with_suffix(".safetensors"), model), path)
    assert [row.relation for row in report.tensors] == ["identical"] * 3
    assert tensors_of(path).keys() == model.keys()


@pytest.mark.parametrize("window", [2**24, 512])
def test_small_reads_inflate_each_chunk_once(path, monkeypatch, window):
    with h5py.File(path, "w") as file:
        file.create_dataset("w", data=normal(40, 60), chunks=(20, 6), compression="gzip")
    tensor, started, inflater = tensors_of(path)["w"], [], zlib.decompressobj
    monkeypatch.setattr(chunks, "_WINDOW_BYTES", window)
    monkeypatch.setattr(zlib, "decompressobj", lambda: started.append(1) or inflater())
    read_whole(tensor)
    assert len(started) == 20


@pytest.mark.parametrize("window", [2**24, 64])
def test_a_chunk_may_skip_its_filter(path, monkeypatch, window):
    monkeypatch.setattr(chunks, "_WINDOW_BYTES", window)
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("w", (12, 8), ">f4", chunks=(4, 4), fillvalue=1.5, compression="gzip")
        dataset[:] = 3
        dataset.id.write_direct_chunk((0, 0), np.arange(16, dtype=">f4").tobytes(), filter_mask=1)
    with h5py.File(path) as file:
        np.testing.assert_array_equal(read_whole(tensors_of(path)["w"]), file["w"][:])


def test_types(path):
    codes = ["?", "i1", ">u2", "i4", "u8", "f2", ">f8", "c8", ">c16"]
    with h5py.File(path, "w") as file:
        file.update({code: np.array([1, 0, 1]).astype(code) for code in codes})
        file.update(scalar=2.5, empty=np.zeros((0, 3)), null=h5py.Empty("f4"), text="a label", texts=["a", "b"])
        file.update(opaque=np.array([1, 2], ml_dtypes.bfloat16), record=np.zeros(2, "f4,i4"))
        narrow = h5py.h5t.STD_I16LE.copy()
        narrow.set_precision(12)
        file.create_dataset("narrow", (2,), h5py.Datatype(narrow))[:] = -1
    checkpoint, tensors = load_checkpoint(path), tensors_of(path)
    for code in codes:
        assert (tensors[code].dtype.name, read_whole(tensors[code]).tolist()) == (np.dtype(code).name, [1, 0, 1])
    assert {name for name, tensor in tensors.items() if tensor.unreadable} == {"record", "narrow"}
    assert ([tensor.name for tensor in checkpoint.other_tensors], checkpoint.defects) == (["text", "texts"], [])
    rows = {row.name: row for row in tfdebug.inspect(path).tensors}
    assert (rows["scalar"].mean, rows["empty"].shape, rows["null"].shape) == (2.5, (0, 3), (0,))
    assert (rows["opaque"].mean, tensors["opaque"].encoding) == (1.5, "bfloat16 (guessed from V2)")


@pytest.mark.parametrize("options", [{}, {"userblock_size": 512}], ids=str)
def test_a_dataset_that_was_never_written_is_not_taken_for_zeros(path, options):
    with h5py.File(path, "w", **options) as file:
        file.create_dataset("plain", (64, 64), "f4")
        file.create_dataset("chunked", (64, 64), "f4", chunks=True)
    assert ["never written" in tensor.unreadable for tensor in tensors_of(path).values()] == [True, True]


def test_a_filter_that_h5py_lacks_is_named(path):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("w", (4,), "f4", chunks=(4,), compression=32015, allow_unknown_filter=True)
        dataset.id.write_direct_chunk((0,), b"zstd")
    assert "filter 32015" in tensors_of(path)["w"].unreadable


def test_other_files_are_not_followed(path):
    with h5py.File(other := path.with_name("other.h5"), "w") as file:
        file["w"] = np.full(4, np.nan, "f4")
    path.with_name("raw").write_bytes(np.full(4, np.nan, "f4").tobytes())
    with h5py.File(path, "w") as file:
        file.update(own=normal(4), link=h5py.ExternalLink(str(other), "w"), soft=h5py.SoftLink("/link"))
        file.create_dataset("stored", (4,), "f4", external=str(path.with_name("raw")))
        layout = h5py.VirtualLayout((4,), "f4")
        layout[:] = h5py.VirtualSource(str(other), "w", (4,))
        file.create_virtual_dataset("virtual", layout)
    report = tfdebug.inspect(path)
    assert sorted(note(report, "external-link").tensors) == ["link", "stored", "virtual"]
    assert ([row.name for row in report.tensors if row.mean is not None], problems(report)) == (["own"], [])
    assert report.skipped


def test_cycles_end_and_a_tied_dataset_keeps_both_names(path):
    with h5py.File(path, "w") as file:
        file["a/b/w"] = normal(4)
        file.update({"a/b/root": file["/"], "a/b/up": file["a"], "tied": file["a/b/w"], "link": h5py.SoftLink("/a/b")})
    assert (list(tensors_of(path)), load_checkpoint(path).defects) == (["a/b/w", "tied"], [])


@pytest.mark.parametrize("target", ["/gone", "/link", "a/gone"])
def test_a_soft_link_to_nothing_is_unread(path, target):
    with h5py.File(path, "w") as file:
        file.update({"a/w": normal(4), "link": h5py.SoftLink(target)})
    report = tfdebug.inspect(path)
    assert (report.verdict, report.unread) == ("incomplete", ["in model.h5, the link link leads to nothing"])


@pytest.mark.parametrize("layout", ["chunked", "growable", "gzip"])
def test_chunks_that_were_never_written_are_unread(path, layout):
    with h5py.File(path, "w") as file:
        file.create_dataset("w", (30, 11, 3), **{"dtype": "f4"} | LAYOUTS[layout])[:, :4] = normal(30, 4, 3)
    report = tfdebug.inspect(path)
    assert (report.verdict, report.tensors[0].rms) == ("incomplete", None)
    assert "never written" in report.unread[0]


@pytest.mark.parametrize("options", [{}, {"userblock_size": 512}], ids=str)
def test_a_truncated_file_says_how_much_is_missing(path, options):
    write_every_layout(path, normal(30, 11, 3), **options)
    os.truncate(path, path.stat().st_size - 333)
    assert "333 bytes are missing" in only(tfdebug.inspect(path), "damaged-file", "error").message


@pytest.mark.parametrize("name", ["contiguous", "chunked"])
def test_data_past_the_end_costs_only_its_dataset(path, name):
    with h5py.File(path, "w") as file:
        file["first"] = normal(251)  # makes the next address a number that no other field holds
        dataset = file.create_dataset("w", data=normal(30, 11, 3), **LAYOUTS[name]).id
        address = dataset.get_offset() or dataset.get_chunk_info(1).byte_offset
    content = path.read_bytes()
    path.write_bytes(content.replace(address.to_bytes(8, "little"), (len(content) - 8).to_bytes(8, "little")))
    report = tfdebug.inspect(path)
    assert only(report, "damaged-file", "error").tensors == ["w"]
    assert [row.name for row in report.tensors if row.mean is not None] == ["first"]


@pytest.mark.parametrize("name", ["gzip", "shuffled", "checksummed"])
def test_a_corrupt_chunk_is_not_read_as_values(path, name):
    write_every_layout(path, normal(30, 11, 3))
    with h5py.File(path) as file:
        address = file[name].id.get_chunk_info(0).byte_offset
    content = bytearray(path.read_bytes())
    content[address + 200] ^= 1
    path.write_bytes(content)
    report = tfdebug.inspect(path)
    assert any(f"a chunk of {name}" in f.message for f in report.findings if f.rule == "damaged-file")
    assert [row.name for row in report.tensors if row.mean is None] == [name]


def test_a_file_on_which_the_library_hangs_is_damaged_and_the_next_is_read(path, monkeypatch):
    with h5py.File(path, "w") as file:
        file["w"], file.attrs["backend"] = normal(4), "torch"
    healthy = path.read_bytes()
    free_space = healthy.index(b"torch") + 16  # where the heap of strings gives the size of its unused rest
    path.write_bytes(healthy[:free_space] + bytes(8) + healthy[free_space + 8 :])
    monkeypatch.setattr(isolation, "MAX_STEP_SECONDS", 0.3)
    assert "hangs" in only(tfdebug.inspect(path), "damaged-file", "error").message
    path.write_bytes(healthy)
    assert list(tensors_of(path)) == ["w"]


def test_a_crash_is_damage():
    class Aborts:
        def __reduce__(self):
            return os.abort, ()

    with pytest.raises(DamagedFileError, match="it crashes"):
        isolation.call("hdf5_library:list_file", Aborts(), returns=bytes, library="it", path="model.h5")


def test_a_worker_that_died_is_replaced(path):
    with h5py.File(path, "w") as file:
        file["w"] = normal(4)
    load_checkpoint(path)
    isolation_worker.workers[os.getpid(), isolation_worker.FILE_READER]._process.send_signal(signal.SIGSEGV)
    assert list(tensors_of(path)) == ["w"]


@settings(max_examples=25)
@given(data=st.data())
def test_damage_gives_a_report_or_a_plain_error(path, monkeypatch, data):
    monkeypatch.setattr(isolation, "MAX_STEP_SECONDS", 0.3)
    write_every_layout(path, np.zeros((30, 11, 3), "f4"))
    path.write_bytes(data.draw(damaged(path.read_bytes())))
    assert_report_or_plain_error(path)


def test_a_worker_that_was_started_early_is_the_one_used(monkeypatch):
    monkeypatch.setattr(isolation, "workers", workers := {})
    monkeypatch.setattr(isolation_worker, "workers", workers)
    isolation_worker.start_for_hdf5()
    (early,) = workers.values()
    assert load_checkpoint(FIXTURES / "keras3/full.h5").tensors
    assert list(workers.values()) == [early]
    early.stop()
