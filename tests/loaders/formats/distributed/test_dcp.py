import os
import pickle
import shutil
from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from distributed_support import assert_identical, assert_moments, copy_of, damages, flaws, survives, unread
from hypothesis import given, settings
from hypothesis import strategies as st

import tfdebug
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.errors import DefectKind, TfdebugError
from tfdebug.loaders.formats.distributed.dcp_metadata import Chunk, Extent, coverage_error

from support import FIXTURES, only, problems

DCP = FIXTURES / "dcp"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize(("save", "reference"), [("fsdp", "fsdp"), ("per-rank", "fsdp"), ("grid", "grid")])
def test_is_identical_with_the_copy_that_torch_gathered(save, reference):
    assert_identical(DCP / f"{reference}.safetensors", DCP / save)


@pytest.mark.parametrize("name", ["fsdp/__0_0.distcp", "fsdp/.metadata", "per-rank/__1.metadata"])
def test_one_file_of_a_save_is_declined(name):
    with pytest.raises(TfdebugError, match="one file of a distributed checkpoint; name its folder"):
        tfdebug.inspect(DCP / name)


@pytest.mark.parametrize("save", ["fsdp", "per-rank", "grid"])
def test_a_healthy_save_names_no_unknown_code(save):
    assert load_checkpoint(DCP / save).defects == []


def test_the_tree_holds_plain_values_and_the_optimizer_by_name():
    checkpoint = load_checkpoint(DCP / "fsdp")
    assert (checkpoint.wrapper, checkpoint.tree["step"]) == ("app.model.", 3)
    assert_moments(checkpoint.tree["app"]["optim"], DCP / "fsdp-moments.safetensors")
    assert "app.optim.state.up.weight.exp_avg" in {tensor.name for tensor in checkpoint.other_tensors}
    assert checkpoint.checksums
    assert pickle.loads(pickle.dumps(checkpoint.tensors)) == checkpoint.tensors


def test_a_flattened_optimizer_is_regrouped(tmp_path):
    weight = torch.randn(4, 3)
    optimizer = {"state.a.weight.exp_avg": weight, "state.a.weight.step": 2, "param_groups.a.weight.lr": 0.1}
    dcp.save({"a.weight": weight, "optimizer": optimizer}, checkpoint_id=tmp_path)
    checkpoint = load_checkpoint(tmp_path)
    assert [tensor.name for tensor in checkpoint.tensors] == ["a.weight"]
    assert checkpoint.tree["optimizer"]["param_groups"] == [{"lr": 0.1, "params": ["a.weight"]}]
    assert checkpoint.tree["optimizer"]["state"]["a.weight"]["exp_avg"].shape == (4, 3)


def test_a_copy_that_each_rank_saved_is_kept_as_other_weights():
    assert [tensor.name for tensor in load_checkpoint(DCP / "per-rank").other_weights] == ["rank_1/shift"]


def test_a_save_without_metadata_is_unfinished(tmp_path):
    (folder := copy_of(DCP / "fsdp", tmp_path)).joinpath(".metadata").unlink()
    assert "did not finish" in only(tfdebug.inspect(folder), "missing-shard", "error").message


def test_a_rank_without_metadata_is_missing(tmp_path):
    (folder := copy_of(DCP / "per-rank", tmp_path)).joinpath("__1.metadata").unlink()
    assert "__1.metadata" in only(tfdebug.inspect(folder), "missing-shard", "error").message
    assert "up.weight" in unread(folder)
    assert "shift" not in unread(folder)


def test_a_missing_file_costs_only_its_tensors(tmp_path):
    folder = copy_of(DCP / "grid", tmp_path)
    stored = pickle.loads((folder / ".metadata").read_bytes()).storage_data
    lost = {index.fqn for index, place in stored.items() if place.relative_path == "__0_0.distcp"}
    (folder / "__0_0.distcp").unlink()
    report = tfdebug.inspect(folder)
    assert set(only(report, "missing-shard", "error").tensors) == unread(folder) == lost
    assert len(lost) < len(report.tensors)
    assert not report.complete


def test_a_truncated_file_costs_only_its_last_chunks(tmp_path):
    folder = copy_of(DCP / "grid", tmp_path)
    os.truncate(folder / "__1_0.distcp", (folder / "__1_0.distcp").stat().st_size - 1)
    assert flaws(folder) == [DefectKind.TRUNCATED]
    assert len(unread(folder)) == 1


def test_swapped_files_are_not_joined(tmp_path):
    folder = copy_of(DCP / "fsdp", tmp_path)
    shutil.copy(folder / "__1_0.distcp", folder / "__0_0.distcp")
    assert flaws(folder) == [DefectKind.MALFORMED]


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (lambda chunks: chunks.pop(), "gap"),
        (lambda chunks: chunks.__setitem__(1, chunks[0]), "overlap"),
        (lambda chunks: setattr(chunks[0], "sizes", torch.Size([90, 1])), "outside"),
    ],
)
def test_chunks_must_tile_their_tensor(tmp_path, change, word):
    folder = copy_of(DCP / "grid", tmp_path)
    edit_metadata(folder, lambda metadata: change(metadata.state_dict_metadata["both.weight"].chunks))
    assert word in only(tfdebug.inspect(folder), "damaged-file", "error").message
    assert unread(folder) == {"both.weight"}


def test_coverage_error_agrees_with_counting_each_element():
    spans = [(start, size) for start in range(2) for size in range(1, 3 - start)]
    boxes = [Chunk(*zip(*pair, strict=True), Extent("", 0, 0)) for pair in product(spans, repeat=2)]
    for chunks in (each for count in range(5) for each in product(boxes, repeat=count)):
        covered = np.zeros((2, 2), int)
        for chunk in chunks:
            covered[tuple(slice(at, at + size) for at, size in zip(chunk.origin, chunk.shape, strict=True))] += 1
        assert (coverage_error((2, 2), chunks, "") is None) == (covered == 1).all()


def change_places(folder, **fields):
    edit_metadata(folder, lambda m: [vars(v).update(fields) for k, v in m.storage_data.items() if k.fqn == "count"])


def test_encoded_chunks_are_unread_and_no_fault(tmp_path):
    change_places(folder := copy_of(DCP / "grid", tmp_path), transform_descriptors=["stream.zstd/1"])
    report = tfdebug.inspect(folder)
    assert (problems(report), report.complete, unread(folder)) == ([], False, {"count"})


def test_a_file_outside_the_folder_is_not_opened(tmp_path):
    change_places(folder := copy_of(DCP / "grid", tmp_path), relative_path="../elsewhere.distcp")
    assert (flaws(folder), unread(folder)) == ([DefectKind.BAD_SHARD_NAME], {"count"})


def test_a_dangerous_call_in_a_value_is_reported_and_not_made(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    dcp.save({"weight": torch.randn(4, 4), "extra": MakesAFolder()}, checkpoint_id=tmp_path / "save")
    assert flaws(tmp_path / "save") == [DefectKind.UNSAFE_PICKLE]
    assert not (tmp_path / "ran").exists()


@settings(max_examples=60)
@given(st.sampled_from(["grid", "per-rank"]), damages)
def test_damage_gives_a_report_or_a_plain_error(tmp_path_factory, save, damage):
    assert survives(copy_of(DCP / save, tmp_path_factory.mktemp("damaged")), damage)
