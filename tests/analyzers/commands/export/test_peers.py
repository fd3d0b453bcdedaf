"""`export` against the converters that people run today, bit for bit."""

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from written import assert_same_bits, weights_in

import tfdebug

from support import FIXTURES


def exported(source, tmp_path, **options):
    assert tfdebug.export(FIXTURES / source, tmp_path / "out", **options).written
    return weights_in(tmp_path / "out")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("source", ["dcp/fsdp", "dcp/grid"])
def test_equals_dcp_to_torch_save(source, tmp_path):
    dcp_to_torch_save(FIXTURES / source, tmp_path / "theirs.pt")
    theirs = torch.load(tmp_path / "theirs.pt")
    assert_same_bits(exported(source, tmp_path), theirs["app"]["model"] if "app" in theirs else theirs)


@pytest.mark.parametrize(
    ("source", "gathered"), [("dcp/per-rank", "dcp/fsdp"), ("rank_files/dcp-safetensors", "rank_files/awkward")]
)
def test_equals_what_torch_gathered_where_its_converter_fails(source, gathered, tmp_path):
    """`dcp_to_torch_save` reads only the first rank of one, and raises on the other."""
    assert_same_bits(exported(source, tmp_path), load_file(FIXTURES / f"{gathered}.safetensors"))


@pytest.mark.parametrize("source", ["stage2", "stage3", "stage3/global_step3"])
def test_equals_zero_to_fp32(source, tmp_path):
    """The model has a tied weight, a buffer that both widen, and a frozen weight that both leave in bfloat16."""
    theirs = load_file(FIXTURES / f"deepspeed/{source.partition('/')[0]}.safetensors")
    assert_same_bits(exported(f"deepspeed/{source}", tmp_path), theirs)


def test_keeps_the_frozen_weight_that_zero_to_fp32_loses_in_stage_1(tmp_path):
    frozen = torch.load(FIXTURES / "deepspeed/stage1/global_step3/mp_rank_00_model_states.pt")["module"][
        "frozen.weight"
    ]
    theirs = load_file(FIXTURES / "deepspeed/stage1.safetensors")
    assert_same_bits(exported("deepspeed/stage1", tmp_path), theirs | {"frozen.weight": frozen})


def test_verls_ranks_equal_the_model_that_torch_gathers_and_transformers_saves(tmp_path):
    assert_same_bits(exported("rank_files/verl", tmp_path), weights_in(FIXTURES / "rank_files/verl-merged"))
