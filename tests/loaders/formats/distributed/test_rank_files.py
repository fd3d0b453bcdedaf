import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from distributed_support import assert_identical, copy_of, damages, flaws, survives, unread, values
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from torch.distributed.tensor import Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch_versions import needs_mesh_layouts

import tfdebug
from tfdebug.loaders.checkpoints.folders import was_rotated_away
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.errors import DefectKind, TfdebugError
from tfdebug.loaders.formats.distributed.rank_files import load_optimizer_ranks
from tfdebug.loaders.formats.torch import dtensors

from support import FIXTURES, only, problems

SAVES = FIXTURES / "rank_files"
STEP = "global_step_20"
NAN = np.float32("nan").tobytes()


def verl_file(run, role, kind, rank):
    return run / STEP / role / f"{kind}_world_size_2_rank_{rank}.pt"


def overwrite(path, name, content):
    """Changes the first bytes of a tensor in place."""
    checkpoint = load_checkpoint(path)
    tensor = next(each for each in checkpoint.tensors + checkpoint.other_tensors if each.name == name)
    with path.open("r+b") as file:
        file.seek(tensor.boxes[0].offset)
        file.write(content)


def edit(path, change):
    """Loads one rank's file without a process group, and saves it changed."""
    state = torch.load(path, weights_only=False)
    change(state)
    torch.save(state, path)


@pytest.mark.parametrize(
    ("save", "reference"),
    [
        ("verl", "verl-merged"),
        (f"verl/{STEP}", "verl-merged"),
        (f"verl/{STEP}/actor", "verl-merged"),
        ("grid", "grid.safetensors"),
        ("fsdp1", "awkward.safetensors"),
    ],
)
def test_is_identical_with_the_copy_that_torch_gathered(save, reference):
    assert_identical(SAVES / reference, SAVES / save)
    tensors = load_checkpoint(SAVES / save).tensors
    assert pickle.loads(pickle.dumps(tensors)) == tensors


@needs_mesh_layouts
@given(st.integers(1, 40), st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3), st.integers(1, 3)), max_size=3))
def test_cuts_keep_the_rows_that_torch_keeps(size, cuts):
    cuts = [dtensors._Cut(0, ranks, rank % ranks, factor) for ranks, rank, factor in cuts]
    rows = torch.arange(size)
    for cut in cuts:
        placement = _StridedShard(0, split_factor=cut.split_factor) if cut.split_factor > 1 else Shard(0)
        rows = placement._split_tensor(rows, cut.ranks, with_padding=False)[0][cut.rank]
    shape, pieces = dtensors._cut((size,), tuple(cuts))
    kept = [(piece.within[0] + at, piece.origin[0] + at) for piece in pieces for at in range(piece.shape[0])]
    assert (shape, kept) == (rows.shape, list(enumerate(rows.tolist())))


@pytest.mark.parametrize(
    "mesh",
    [{"mesh": dtensors.Tensor("", None, (2, 6), (), "")}, {"_layout": {"shape": [2, [3, 2]]}}],
    ids=["a tensor of ranks", "one nested layout"],
)
def test_the_meshes_of_older_versions_of_torch(mesh):
    assert dtensors._mesh_sizes(mesh) == [2, 6]


@pytest.mark.parametrize(
    "name",
    ["model.rank{r}.pt", "ckpt-rank-{r:03}.bin", "shard_{r}.pth", "e7_{one}.pt", "rank{r}/model.pt", "dp{a}_tp{b}.pt"],
)
def test_the_files_may_have_any_name(tmp_path, name):
    for rank in range(4):
        path = tmp_path / name.format(r=rank, one=rank + 1, a=rank // 2, b=rank % 2)
        path.parent.mkdir(exist_ok=True)
        shutil.copy(SAVES / f"grid/rank_{3 - rank}.pt", path)
    assert_identical(SAVES / "grid.safetensors", tmp_path)


def test_files_without_shards_are_not_taken_for_ranks(tmp_path):
    for number in range(2):
        torch.save({"fc.weight": torch.randn(4, 4)}, tmp_path / f"model_{number}.pt")
    with pytest.raises(TfdebugError, match="several sets of weights"):
        load_checkpoint(tmp_path)


def test_partial_sums_are_unread():
    report = tfdebug.inspect(SAVES / "partial")
    assert (report.verdict, report.findings) == ("incomplete", [])
    assert "never reduced" in report.unread[0]


@pytest.mark.parametrize("rank", range(4))
def test_a_missing_rank_is_named_and_loses_only_what_has_no_copy(tmp_path, rank):
    folder = copy_of(SAVES / "grid", tmp_path)
    (folder / f"rank_{rank}.pt").unlink()
    finding = only(tfdebug.inspect(folder), "missing-shard", "error")
    assert f"rank_{rank}.pt is missing, from a checkpoint saved by 4 ranks" in finding.message
    assert "both.weight" in unread(folder)
    assert not unread(folder) & {"norm.weight", "columns.weight"}
    assert "missing-shard" in [finding.rule for finding in tfdebug.ranks(folder).findings]


def test_a_file_that_was_copied_over_another_leaves_a_gap(tmp_path):
    folder = copy_of(SAVES / "grid", tmp_path)
    shutil.copy(folder / "rank_0.pt", folder / "rank_3.pt")
    assert "both.weight leave a gap" in only(tfdebug.inspect(folder), "damaged-file", "error").message


@needs_mesh_layouts
def test_a_rank_of_another_model_is_a_finding(tmp_path):
    run = copy_of(SAVES / "verl", tmp_path)
    name = "model.norm.weight"
    edit(verl_file(run, "actor", "model", 1), lambda s: s.update({name: s["model.embed_tokens.weight"]}))
    message = only(tfdebug.inspect(run), "damaged-file", "error").message
    assert f"disagree: they give {name} as float32 [12] and float32 [128, 12]" in message
    assert unread(run) == {name}


@needs_mesh_layouts
def test_ranks_at_different_steps_are_a_finding(tmp_path):
    folder = copy_of(SAVES / "grid", tmp_path)
    for rank in range(4):
        edit(folder / f"rank_{rank}.pt", lambda state: state.update(step=200))
    assert flaws(folder) == []
    edit(folder / "rank_2.pt", lambda state: state.update(step=100))
    assert "different values for step" in only(tfdebug.inspect(folder), "damaged-file", "error").message


@needs_mesh_layouts
def test_copies_that_drifted_are_a_finding_and_ranks_measures_it(tmp_path):
    folder = copy_of(SAVES / "grid", tmp_path)
    assert problems(healthy := tfdebug.ranks(folder)) == []
    assert healthy.summary.compared >= 3
    edit(folder / "rank_3.pt", lambda state: state["columns.weight"]._local_tensor.add_(1))
    assert "copies of columns.weight differ" in only(tfdebug.inspect(folder), "damaged-file", "error").message
    (drift,) = tfdebug.ranks(folder).tensors
    assert (drift.name, {drift.reference, *drift.ranks}) == ("columns.weight", {"rank 1", "rank 3"})


def test_a_nan_in_a_later_copy_is_found(tmp_path):
    folder = copy_of(SAVES / "grid", tmp_path)
    overwrite(folder / "rank_2.pt", "norm.weight", NAN)
    assert only(tfdebug.inspect(folder), "non-finite", "error").tensors == ["rank_02/norm.weight"]


@needs_mesh_layouts
def test_different_tensors_under_one_name_on_two_meshes_stay_apart(tmp_path):
    folder = copy_of(SAVES / "grid", tmp_path)
    edit(folder / "rank_2.pt", lambda state: state["sub.weight"]._local_tensor.normal_())
    checkpoint = load_checkpoint(folder)
    assert (checkpoint.is_partition, flaws(folder)) == (True, [])
    assert "rank_02/sub.weight" in [tensor.name for tensor in checkpoint.tensors]


@pytest.mark.parametrize("place", ["verl", f"verl/{STEP}", f"verl/{STEP}/actor"])
def test_the_optimizer_joins_too(place):
    state = load_optimizer_ranks(str(SAVES / place)).tree
    for name, expected in load_file(SAVES / "verl-moments.safetensors").items():
        index, key = name.split(".")
        np.testing.assert_array_equal(values(state["state"][index][key]), expected)
    assert state["param_groups"][0]["lr"] == 3e-3
    assert load_optimizer_ranks(str(SAVES / "grid")) is None


def test_verls_config_describes_the_actor(tmp_path):
    run = copy_of(SAVES / "verl", tmp_path)
    path = run / STEP / "actor/huggingface/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_hidden_layers": 2}))
    assert "lacks block 1" in only(tfdebug.inspect(run), "missing-tensor", "error").message


def test_a_critic_needs_no_head_though_its_config_names_the_actors_class(tmp_path):
    critic = copy_of(SAVES / "verl", tmp_path) / STEP / "critic"
    path = critic / "huggingface/config.json"
    path.write_text(path.read_text().replace("LlamaForTokenClassification", "LlamaForCausalLM"))
    assert tfdebug.inspect(critic).verdict == "pass"


@pytest.mark.parametrize("role", ["actor", "critic"])
@pytest.mark.parametrize("kind", ["model", "optim", "extra_state"])
def test_any_missing_file_of_a_step_is_found(tmp_path, role, kind):
    run = copy_of(SAVES / "verl", tmp_path)
    (path := verl_file(run, role, kind, 1)).unlink()
    for report in (tfdebug.inspect(run), tfdebug.run(run, cache=False), tfdebug.ranks(run)):
        assert f"{path.name} is missing" in only(report, "missing-shard", "error").message


@pytest.mark.parametrize("role", ["actor", "critic"])
@pytest.mark.parametrize(("kind", "name"), [("model", "model.norm.weight"), ("optim", "state.1.exp_avg")])
def test_a_run_resumes_from_before_a_nan_in_any_part(tmp_path, role, kind, name):
    run = copy_of(SAVES / "verl", tmp_path)
    shutil.copytree(run / STEP, run / "global_step_10")
    overwrite(verl_file(run, role, kind, 1), name, NAN)
    report = tfdebug.run(run, cache=False)
    assert ([each.state for each in report.checkpoints], report.last_good_checkpoint) == (
        ["good", "non-finite"],
        "global_step_10",
    )


def test_a_pointer_to_a_step_that_is_gone(tmp_path):
    run = copy_of(SAVES / "verl", tmp_path)
    (run / "latest_checkpointed_iteration.txt").write_text("30\r\n")
    assert "global_step_30 is missing" in only(tfdebug.inspect(run), "missing-shard", "error").message


def test_the_data_loaders_state_is_no_model(tmp_path):
    step = copy_of(SAVES / "verl", tmp_path) / STEP
    assert not was_rotated_away(str(step))
    shutil.rmtree(step / "actor")
    shutil.rmtree(step / "critic")
    assert was_rotated_away(str(step))
    with pytest.raises(TfdebugError, match="holds no weights"):
        tfdebug.inspect(step)


def test_a_step_that_verl_rotated_away_is_no_damaged_checkpoint(tmp_path):
    run = copy_of(SAVES / "verl", tmp_path)
    shutil.copytree(run / STEP, run / "global_step_1", ignore=shutil.ignore_patterns("actor"))
    report = tfdebug.run(run, cache=False)
    assert (report.verdict, [each.name for each in report.checkpoints], report.runs) == ("pass", [STEP], [])


def test_supervised_training_saves_no_roles(tmp_path):
    shutil.copytree(SAVES / "verl" / STEP / "actor", tmp_path / STEP)
    shutil.copy(SAVES / "verl/latest_checkpointed_iteration.txt", tmp_path)
    assert tfdebug.optimizer(tmp_path).summary.step == tfdebug.optimizer(tmp_path / STEP).summary.step > 0


def test_a_cut_file_is_named(tmp_path):
    folder = copy_of(SAVES / "fsdp1", tmp_path)
    path = folder / "model_rank0.pt"
    path.write_bytes(path.read_bytes()[:100])
    assert flaws(folder) == [DefectKind.TRUNCATED]
    assert "embed.weight" in unread(folder)


@settings(max_examples=60)
@given(st.sampled_from(["grid", "fsdp1", f"verl/{STEP}/actor"]), damages)
def test_damage_gives_a_report_or_a_plain_error(tmp_path_factory, save, damage):
    assert survives(copy_of(SAVES / save, tmp_path_factory.mktemp("damaged")), damage)
