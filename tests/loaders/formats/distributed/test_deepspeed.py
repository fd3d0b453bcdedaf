import os
import shutil

import numpy as np
import pytest
import torch
from distributed_support import assert_identical, assert_moments, copy_of, damages, flaws, survives, unread, values
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import tfdebug
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.errors import DefectKind, TfdebugError

from support import FIXTURES, only, problems

ZERO = FIXTURES / "deepspeed"
STAGES = ["stage1", "stage2", "stage3"]
MODEL = "mp_rank_00_model_states.pt"


def optimizer_file(rank, model_rank=0):
    return f"bf16_zero_pp_rank_{rank}_mp_rank_{model_rank:02}_optim_states.pt"


def step_folder(stage, parent):
    return copy_of(ZERO / stage / "global_step3", parent)


def edit(path, change):
    """Loads a rank's file without DeepSpeed, whose classes become blanks, and saves it changed."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(Blank, name) for name in names]):
        state = torch.load(path)
    change(state.get("optimizer_state_dict", state))
    torch.save(state, path)


class Blank:
    def __init__(self, *_):
        pass


Blank.__module__ = "argparse"


@pytest.fixture(autouse=True)
def blanks_can_be_pickled(monkeypatch):
    monkeypatch.setattr("argparse.Blank", Blank, raising=False)


def assert_the_rest_is_right(stage, folder):
    reference = load_file(ZERO / f"{stage}.safetensors")
    read = [tensor for tensor in load_checkpoint(folder).tensors if not tensor.unreadable and tensor.name in reference]
    assert read
    for tensor in read:
        np.testing.assert_array_equal(values(tensor), reference[tensor.name].double(), tensor.name)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("within", ["", "global_step3"])
def test_is_identical_with_what_zero_to_fp32_gives(stage, within):
    omitted_by_the_script = ["frozen.weight"] if stage == "stage1" else []
    assert_identical(ZERO / f"{stage}.safetensors", ZERO / stage / within, omitted_by_the_script)


@pytest.mark.parametrize("stage", STAGES)
def test_the_optimizer_is_keyed_by_name(stage):
    tree = load_checkpoint(ZERO / stage).tree
    assert tree["global_steps"] == 3
    assert_moments(tree["optimizer"], ZERO / f"{stage}-moments.safetensors")


def test_the_half_precision_copy_is_other_weights():
    copies = {tensor.name: tensor.dtype.name for tensor in load_checkpoint(ZERO / "stage2").other_weights}
    assert copies["module.up.weight"] == "bfloat16"
    assert "module.shift" not in copies
    assert len(load_checkpoint(ZERO / "stage2", key="module").tensors) == 8


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_a_missing_rank_costs_only_what_it_held(tmp_path, stage, rank):
    (folder := step_folder(stage, tmp_path)).joinpath(optimizer_file(rank)).unlink()
    finding = only(tfdebug.inspect(folder), "missing-shard", "error")
    assert optimizer_file(rank) in finding.message
    assert set(finding.tensors) == unread(folder) != set()
    assert_the_rest_is_right(stage, folder)


def test_stage_3_needs_each_model_file_only_for_frozen_weights(tmp_path):
    (folder := step_folder("stage3", tmp_path)).joinpath(f"zero_pp_rank_1_{MODEL}").unlink()
    assert (flaws(folder), unread(folder)) == ([DefectKind.MISSING_SHARD], {"frozen.weight"})


def test_a_missing_model_file_is_reported(tmp_path):
    (folder := step_folder("stage2", tmp_path)).joinpath(MODEL).unlink()
    assert MODEL in only(tfdebug.inspect(folder), "missing-shard", "error").message


def test_without_any_partition_the_half_precision_copy_is_checked(tmp_path):
    folder = step_folder("stage2", tmp_path)
    for rank in range(3):
        (folder / optimizer_file(rank)).unlink()
    assert (flaws(folder), unread(folder)) == ([DefectKind.MISSING_SHARD], set())
    assert "up.weight" in {tensor.name for tensor in load_checkpoint(folder).tensors}

    edit(folder / MODEL, lambda state: state.update(param_shapes=None))  # as without ZeRO
    assert (flaws(folder), load_checkpoint(folder).is_partition) == ([], False)


def test_a_truncated_rank_is_named(tmp_path):
    os.truncate((folder := step_folder("stage2", tmp_path)) / optimizer_file(1), 2000)
    assert optimizer_file(1) in only(tfdebug.inspect(folder), "damaged-file", "error").message
    assert_the_rest_is_right("stage2", folder)


@pytest.mark.parametrize(
    ("stage", "key"), [("stage2", "single_partition_of_fp32_groups"), ("stage3", "fp32_flat_groups")]
)
def test_partitions_must_add_up(tmp_path, stage, key):
    folder = step_folder(stage, tmp_path)
    edit(folder / optimizer_file(1), lambda state: state[key].__setitem__(0, state[key][0][1:]))
    assert "do not add up" in only(tfdebug.inspect(folder), "damaged-file", "error").message
    assert "embed.weight" in unread(folder)
    assert_the_rest_is_right(stage, folder)


def test_a_rank_left_by_a_larger_run_is_reported_and_not_joined(tmp_path):
    folder = step_folder("stage2", tmp_path)
    edit(
        shutil.copy(folder / optimizer_file(1), folder / optimizer_file(3)), lambda s: s.update(partition_count=[4, 4])
    )
    assert (flaws(folder), unread(folder)) == ([DefectKind.MALFORMED], set())
    assert_the_rest_is_right("stage2", folder)


def test_values_offloaded_to_nvme_are_unread_and_no_fault(tmp_path):
    (folder := step_folder("stage3", tmp_path)).joinpath("offloaded_tensors").mkdir()
    assert flaws(folder) == []
    assert "up.weight" in unread(folder)


@pytest.mark.parametrize("stage", ["stage2", "stage3"])
def test_model_parallel_ranks_are_read_file_by_file(tmp_path, stage):
    folder = step_folder(stage, tmp_path)
    for path in list(folder.iterdir()):
        if "model_states" in path.name:
            edit(path, lambda state: state.update(mp_world_size=2))
    assert flaws(folder) == [DefectKind.MISSING_SHARD]
    for path in list(folder.iterdir()):
        shutil.copy(path, folder / path.name.replace("mp_rank_00", "mp_rank_01"))
    checkpoint = load_checkpoint(folder)
    assert checkpoint.is_partition
    assert problems(tfdebug.inspect(folder)) == []
    assert {
        "stage2": "mp_rank_01_model_states/up.weight",
        "stage3": "bf16_zero_pp_rank_2_mp_rank_01_optim_states/optimizer_state_dict.fp32_flat_groups.0",
    }[stage] in {tensor.name for tensor in checkpoint.tensors}


@pytest.mark.parametrize("name", ["layer_01-model_00-model_states.pt", "layer_0_expert_1_mp_rank_00_model_states.pt"])
def test_pipeline_layers_and_experts_are_read_file_by_file(tmp_path, name):
    torch.save({"weight": torch.randn(4, 4)}, (folder := step_folder("stage1", tmp_path)) / name)
    checkpoint = load_checkpoint(folder)
    assert (checkpoint.is_partition, flaws(folder)) == (True, [])
    assert f"{name[:-3]}/weight" in {tensor.name for tensor in checkpoint.tensors}


@pytest.mark.parametrize("path", sorted(ZERO.glob("stage[23]/*/*.pt")), ids=lambda path: path.name)
def test_a_lone_rank_draws_no_alarm(path):
    assert problems(tfdebug.inspect(path)) == []


@pytest.mark.parametrize(("word", "flaw"), [("global_step9", DefectKind.MISSING_SHARD), ("../x", DefectKind.MALFORMED)])
def test_latest_must_name_a_folder_beside_it(tmp_path, word, flaw):
    (tmp_path / "latest").write_text(word)
    assert flaws(tmp_path) == [flaw]


@pytest.mark.parametrize(("word", "is_followed"), [("global_step3", True), ("ckpt.pt", False), ("", False)])
def test_latest_outranks_a_checkpoint_only_if_it_names_a_folder(tmp_path, word, is_followed):
    folder = copy_of(ZERO / "stage2", tmp_path)
    (folder / "ckpt.pt").write_bytes((FIXTURES / "torch/legacy.pth").read_bytes())
    (folder / "latest").write_text(word)
    checkpoint = load_checkpoint(folder)
    assert checkpoint.tensors
    assert ("global_step3" in checkpoint.files[0].file.path) == is_followed


def test_a_folder_called_latest_is_no_pointer(tmp_path):
    (tmp_path / "latest").mkdir()
    with pytest.raises(TfdebugError, match="holds no weights"):
        load_checkpoint(tmp_path)


@settings(max_examples=40)
@given(st.sampled_from(STAGES), damages)
def test_damage_gives_a_report_or_a_plain_error(tmp_path_factory, stage, damage):
    assert survives(copy_of(ZERO / stage, tmp_path_factory.mktemp("damaged")), damage)


def test_an_elastic_save_has_state_without_settings(tmp_path):
    def make_elastic(state):
        moments = state["base_optimizer_state"]["state"].values()
        state["base_optimizer_state"] = [{key: each[key] for key in ("exp_avg", "exp_avg_sq")} for each in moments]
        state["base_optimizer_state_step"] = 3

    folder = step_folder("stage2", tmp_path)
    for rank in range(3):
        edit(folder / optimizer_file(rank), make_elastic)
    report = tfdebug.optimizer(folder)
    assert (len(report.parameters), report.summary.step, problems(report)) == (5, 3, [])
