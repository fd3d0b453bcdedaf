"""Megatron-LM's training loop needs a GPU, so the rank folders here are laid out by hand."""

import argparse
import os
import shutil

import numpy as np
import pytest
import torch
from distributed_support import assert_identical, damages, flaws, survives, values
from hypothesis import given, settings

import tfdebug
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.errors import DefectKind

from support import FIXTURES, decoder, only, problems

MODEL_FILE = "model_optim_rng.pt"
GRID = ["00_000", "00_001", "01_000", "01_001"]


def weights(seed):
    return {name: torch.from_numpy(value) for name, value in decoder(2, 8, 16, seed).items()}


def write(root, ranks=GRID, tensor=2, pipeline=2, expert=1):
    sizes = {"tensor": tensor, "pipeline": pipeline, "expert": expert}
    arguments = argparse.Namespace(**{f"{axis}_model_parallel_size": size for axis, size in sizes.items()})
    for seed, rank in enumerate(ranks):
        (folder := root / "iter_0000003" / f"mp_rank_{rank}").mkdir(parents=True)
        model = weights(seed) | {"model.layers.0.mlp._extra_state": torch.zeros(0, dtype=torch.uint8)}
        optimizer = {"optimizer": {"state": {}, "param_groups": []}, "fp32_from_fp16_params": [[torch.ones(8)]]}
        state = {"args": arguments, "iteration": 3, "model": model, "optimizer": optimizer}
        torch.save(state | {"rng_state": [{"torch_rng_state": torch.ones(8, dtype=torch.uint8)}]}, folder / MODEL_FILE)
    (root / "latest_checkpointed_iteration.txt").write_text("3\n")
    return root / "iter_0000003"


def test_each_rank_is_read_under_its_folders_name(tmp_path):
    iteration = write(tmp_path)
    torch.save({"exp_avg": torch.zeros(9)}, iteration / "mp_rank_00_000" / "distrib_optim.pt")
    expected = {f"mp_rank_{rank}/{name}": t for seed, rank in enumerate(GRID) for name, t in weights(seed).items()}
    for folder in (tmp_path, iteration):
        checkpoint = load_checkpoint(folder)
        assert checkpoint.is_partition
        assert [tensor.name for tensor in checkpoint.tensors] == list(expected)
        assert all(np.array_equal(values(tensor), expected[tensor.name]) for tensor in checkpoint.tensors)
        assert "mp_rank_00_000/distrib_optim/exp_avg" in {tensor.name for tensor in checkpoint.other_tensors}
        assert len(checkpoint.other_weights) == len(GRID)
        assert len(checkpoint.defects) <= 1
        assert problems(tfdebug.inspect(folder)) == []


def test_a_lone_rank_draws_no_alarm(tmp_path):
    folder = write(tmp_path) / "mp_rank_01_001"
    assert problems(tfdebug.inspect(folder)) == problems(tfdebug.inspect(folder / MODEL_FILE)) == []


@pytest.mark.parametrize(
    ("ranks", "sizes", "absent"),
    [
        (GRID[1:], (2, 2, 1), "mp_rank_00_000"),
        (["00", "02"], (None, None, None), "mp_rank_01"),
        (["00"], (2, 1, 1), "mp_rank_01"),
        (["00_000", "01_001", "01_003"], (2, 1, 4), "mp_rank_00_002"),
    ],
)
def test_a_gap_in_the_ranks_is_reported(tmp_path, ranks, sizes, absent):
    assert absent in only(tfdebug.inspect(write(tmp_path, ranks, *sizes)), "missing-shard", "error").message


def test_experts_need_not_pair_with_every_tensor_rank(tmp_path):
    assert flaws(write(tmp_path, ["00_000", "01_001", "00_002", "01_003"], 2, 1, 4)) == []


def test_an_empty_rank_and_a_truncated_one_are_named(tmp_path):
    iteration = write(tmp_path)
    (iteration / "mp_rank_00_001" / MODEL_FILE).unlink()
    os.truncate(iteration / "mp_rank_01_000" / MODEL_FILE, 900)
    messages = {finding.rule: finding.message for finding in tfdebug.inspect(tmp_path).findings}
    assert "mp_rank_00_001" in messages["missing-shard"]
    assert "mp_rank_01_000" in messages["damaged-file"]


def test_the_latest_iteration_must_exist(tmp_path):
    shutil.rmtree(write(tmp_path))
    assert flaws(tmp_path) == [DefectKind.MISSING_SHARD]


def test_torch_dist_is_joined_and_its_training_state_set_aside():
    assert_identical(FIXTURES / "megatron/torch_dist.safetensors", FIXTURES / "megatron/torch_dist")


@settings(max_examples=20)
@given(damages)
def test_damage_gives_a_report_or_a_plain_error(tmp_path_factory, damage):
    write(root := tmp_path_factory.mktemp("damaged"), ["00", "01"], 2, 1)
    assert survives(root, damage)
