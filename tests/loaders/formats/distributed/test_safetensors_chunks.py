import pytest
import torch
import torch.distributed.checkpoint as dcp
from distributed_support import assert_identical, copy_of, damages, flaws, survives, unread
from hypothesis import given, settings
from hypothesis import strategies as st

import tfdebug
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.errors import DefectKind

from support import FIXTURES, only

SAVES = FIXTURES / "rank_files"
WRITERS = ["dcp-safetensors", "hugging-face"]
FIRST_RANK = "shard-00001-model-00001-of-00001.safetensors"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.mark.parametrize("save", WRITERS)
def test_is_identical_with_the_copy_that_torch_gathered(save):
    assert_identical(SAVES / "awkward.safetensors", SAVES / save)


def test_plain_values_lie_before_the_safetensors():
    assert load_checkpoint(SAVES / "dcp-safetensors").tree["step"] == 3


@pytest.mark.parametrize(("save", "name"), [("dcp-safetensors", "__1_0.distcp"), ("hugging-face", FIRST_RANK)])
def test_a_cut_file_is_a_finding(tmp_path, save, name):
    path = copy_of(SAVES / save, tmp_path) / name
    path.write_bytes(path.read_bytes()[:-8])
    assert flaws(path.parent) == [DefectKind.TRUNCATED]
    assert unread(path.parent)


def test_a_missing_rank_leaves_a_gap(tmp_path):
    folder = copy_of(SAVES / "hugging-face", tmp_path)
    (folder / FIRST_RANK).unlink()
    assert "leave a gap" in only(tfdebug.inspect(folder), "damaged-file", "error").message


def test_a_missing_number_is_a_finding(tmp_path):
    folder = copy_of(SAVES / "hugging-face", tmp_path)
    for path in list(folder.iterdir()):
        path.rename(folder / path.name.replace("of-00001", "of-00002"))
    assert "model-00002-of-00002" in only(tfdebug.inspect(folder), "missing-shard", "error").message


@pytest.mark.skipif(not hasattr(dcp, "HuggingFaceStorageWriter"), reason="this torch has no such writer")
def test_only_a_ranks_file_is_a_part(tmp_path):
    dcp.save({"fc.weight": torch.randn(4, 4)}, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path)))
    assert not load_checkpoint(tmp_path).is_partition
    assert all(load_checkpoint(path).is_partition for path in (SAVES / "hugging-face").iterdir())


@settings(max_examples=60)
@given(st.sampled_from(WRITERS), damages)
def test_damage_gives_a_report_or_a_plain_error(tmp_path_factory, save, damage):
    assert survives(copy_of(SAVES / save, tmp_path_factory.mktemp("damaged")), damage)
