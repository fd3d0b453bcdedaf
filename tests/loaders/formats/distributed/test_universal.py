import shutil

import pytest
import torch
from distributed_support import assert_identical, assert_moments, copy_of, damages, survives, unread
from hypothesis import given, settings
from hypothesis import strategies as st

import tfdebug
from tfdebug.loaders.checkpoints.load import load_checkpoint

from support import FIXTURES, only

ZERO = FIXTURES / "deepspeed"
STAGES = ["stage2", "stage3"]


def step_folder(stage, parent):
    return copy_of(ZERO / f"{stage}-universal/global_step3", parent)


@pytest.mark.parametrize("stage", STAGES)
def test_holds_the_weights_and_the_moments_of_the_save_that_it_was_made_from(stage):
    folder = ZERO / f"{stage}-universal"
    assert_identical(ZERO / f"{stage}.safetensors", folder)
    assert_moments(load_checkpoint(folder).tree["optimizer"], ZERO / f"{stage}-moments.safetensors")


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", ["up.weight", "up.weight/fp32.pt", "up.weight/exp_avg.pt"])
def test_a_missing_file_is_named(tmp_path, stage, name):
    folder = step_folder(stage, tmp_path)
    path = folder / "zero" / name
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert name in only(tfdebug.inspect(folder), "missing-shard", "error").message
    assert unread(folder) == (set() if "exp_avg" in name else {"up.weight"})


@pytest.mark.parametrize("name", ["up.weight", "frozen.weight"])
def test_a_nan_in_any_folder_is_found(tmp_path, name):
    folder = step_folder("stage2", tmp_path)
    state = torch.load(path := folder / "zero" / name / "fp32.pt")
    state["param"].detach()[0, 0] = torch.nan
    torch.save(state, path)
    assert only(tfdebug.inspect(folder), "non-finite", "error").tensors[0].endswith(name)


def test_a_flat_parameter_of_another_size_is_damage(tmp_path):
    folder = step_folder("stage3", tmp_path)
    torch.save(torch.ones(5), folder / "zero/up.weight/fp32.pt")
    assert "in zero/up.weight/, fp32.pt is damaged" in only(tfdebug.inspect(folder), "damaged-file", "error").message


@settings(max_examples=60)
@given(st.sampled_from(STAGES), damages)
def test_damage_gives_a_report_or_a_plain_error(tmp_path_factory, stage, damage):
    assert survives(step_folder(stage, tmp_path_factory.mktemp("damaged")), damage)
