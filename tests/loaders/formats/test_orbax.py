import shutil
import sys

import numpy as np
import pytest
import tensorstore
from format_checks import check_is_judged_or_declined, mutated, relations, tensors_in, values_of
from hypothesis import given, settings
from hypothesis import strategies as st

import tfdebug
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats.orbax import zarr

from support import FIXTURES, normal, only, problems

FOLDER = FIXTURES / "jax"
LAYOUTS = ["ocdbt-zarr3", "folders-zarr", "folders-zarr3", "run/20", "run/20/params"]


def write(folder, arrays, chunks=None):
    for name, array in arrays.items():
        spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": f"file://{folder}/"}, "path": name}
        layout = tensorstore.ChunkLayout(chunk_shape=chunks or array.shape)
        stored = tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape, chunk_layout=layout)
        stored.result().write(array).result()
    return folder


def copy(layout, tmp_path):
    return shutil.copytree(FOLDER / layout, tmp_path / "copy")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_holds_the_same_healthy_parameters(layout):
    assert list(relations(FOLDER / "params.safetensors", FOLDER / layout).values()) == ["identical"] * 4
    report = tfdebug.inspect(FOLDER / layout)
    assert (problems(report), report.complete) == ([], True)


def test_a_steps_items_hold_what_flax_saved():
    ours, theirs = tensors_in(FOLDER / "run/20"), tensors_in(FOLDER / "state.msgpack")
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        np.testing.assert_array_equal(values_of(ours[name]), values_of(tensor))


@pytest.mark.parametrize("aggregated", ["some", "all"])
def test_arrays_that_older_versions_keep_in_msgpack(aggregated, tmp_path):
    folder = shutil.copytree(FIXTURES / "orbax-aggregate" / aggregated, tmp_path / "copy")
    expected = dict.fromkeys(("layers.0.bias", "layers.0.kernel"), "identical")
    assert relations(FIXTURES / "orbax-aggregate" / "none", folder) == expected
    assert tfdebug.inspect(folder).verdict == "pass"
    (folder / "checkpoint").write_bytes((folder / "checkpoint").read_bytes()[:-9])
    assert tfdebug.inspect(folder).verdict == "fail"
    (folder / "checkpoint").unlink()
    only(tfdebug.inspect(folder), "missing-shard", "error")


def test_nnx_variables_are_unwrapped():
    assert tensors_in(FOLDER / "nnx").keys() == {"kernel", "bias"}


@pytest.mark.parametrize(("key", "expected"), [("batch_stats", [("non-finite", "error")]), ("opt_state", [])])
def test_batch_statistics_are_checked(tmp_path, key, expected):
    arrays = {"params.fc.kernel": normal(8, 8), f"{key}.norm.mean": np.full(8, np.nan, np.float32)}
    assert problems(tfdebug.inspect(write(tmp_path, arrays))) == expected


@pytest.mark.parametrize("chunks", [(1, 1, 4), (2, 3, 2), (5, 2, 7), (5, 6, 7)])
def test_ranges_that_cross_slabs(tmp_path, monkeypatch, chunks):
    monkeypatch.setattr(zarr, "_SLAB_BYTES", 1)
    tensor = tensors_in(write(tmp_path, {"w": normal(5, 6, 7)}, chunks))["w"]
    for start, stop in [(0, 210), (5, 6), (41, 130), (209, 210)]:
        np.testing.assert_array_equal(values_of(tensor, start, stop), normal(5, 6, 7).ravel()[start:stop])


def test_the_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(TfdebugError, match="extra `orbax`"):
        tfdebug.inspect(FOLDER / "run/20")


@pytest.mark.parametrize(
    ("layout", "lost", "rule", "complaint"),
    [
        ("folders-zarr", "Dense_0.kernel/0.1", "damaged-file", "in Dense_0.kernel, a chunk cannot be read"),
        ("folders-zarr", "Dense_0.kernel", "missing-shard", "lacks 1 of the 4 arrays"),
        ("run/20", "batch_stats", "missing-shard", "the item batch_stats"),
        ("ocdbt-zarr3", "manifest.ocdbt", "missing-shard", "lacks 11 of the 11 arrays"),
        ("ocdbt-zarr3", "d", "damaged-file", "its list of arrays cannot be read"),
    ],
)
def test_a_lost_part_is_never_read_as_zeros(tmp_path, layout, lost, rule, complaint):
    folder = copy(layout, tmp_path)
    (folder / lost).rename(tmp_path / "lost")
    report = tfdebug.inspect(folder)
    assert complaint in only(report, rule, "error").message
    assert not report.complete


def test_a_lost_data_file(tmp_path):
    """Small arrays lie within the index, so only the largest is lost."""
    shutil.rmtree(copy("ocdbt-zarr3", tmp_path) / "ocdbt.process_0")
    report = tfdebug.inspect(tmp_path / "copy", key="opt_state")
    assert "Dense_0.kernel" in only(report, "damaged-file", "error").message


def test_arrays_are_read_despite_damaged_metadata(tmp_path):
    (copy("ocdbt-zarr3", tmp_path) / "_METADATA").write_text('{"tree_metadata": {')
    report = tfdebug.inspect(tmp_path / "copy")
    assert "_METADATA is damaged" in only(report, "damaged-file", "error").message
    assert len(report.tensors) == 4


def test_an_unfinished_save(tmp_path):
    folder = shutil.copytree(FOLDER / "run/20", tmp_path / "20.orbax-checkpoint-tmp-0")
    assert "never finished" in only(tfdebug.inspect(folder), "damaged-file", "error").message


@settings(max_examples=50)
@given(st.data())
def test_mutated_and_truncated_files(tmp_path_factory, data):
    folder = copy(data.draw(st.sampled_from(LAYOUTS[:4])), tmp_path_factory.mktemp("orbax"))
    names = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.stat().st_size)
    victim = folder / data.draw(st.sampled_from(names))
    victim.write_bytes(mutated(data, victim.read_bytes()))
    check_is_judged_or_declined(folder)
