import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import tfdebug
from tfdebug import ranks

from support import FIXTURES, ROOT, cli, decoder, normal, note, only, problems, save

NORM = "model.layers.2.input_layernorm.weight"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    started = [
        subprocess.Popen([sys.executable, ROOT / "tests/helpers/two_ranks.py", str(rank), folder]) for rank in (0, 1)
    ]
    assert [process.wait(timeout=300) for process in started] == [0, 0]
    return folder


def test_a_real_job_in_step_passes_although_its_statistics_differ(job):
    a, b = (torch.load(job / f"step3/rank_{rank}.pt")["model"] for rank in (0, 1))
    assert not a["blocks.0.1.running_mean"].equal(b["blocks.0.1.running_mean"])
    report = ranks(job / "step3")
    assert (problems(report), report.summary.layout, report.summary.compared) == ([], "data", 14)


def test_a_real_desynchronisation_is_found_and_dated(job):
    a, b = (torch.load(job / f"step6/rank_{rank}.pt")["model"]["head.bias"].double() for rank in (0, 1))
    report = ranks(job / "step6", job / "step3")
    found = only(report, "replica-drift", "error")
    assert (found.tensors, found.step) == (["head.bias"], 6)
    assert "equal at step 3" in found.message
    assert report.tensors[0].relative_l2 == pytest.approx(((b - a).norm() / a.norm()).item())


def test_a_recording_names_the_first_rank_with_a_nan(job):
    report = ranks(job / "debug")
    assert problems(report) == [("non-finite", "error"), ("replica-drift", "error")]
    assert (report.findings[0].step, report.findings[0].evidence) == (8, {"ranks": ["rank 1"]})
    assert all(cli("ranks", job / "debug", "--format", each).code == 1 for each in ("table", "html", "json"))


def sliced(rank, everything=False):
    """Tensor parallelism cuts all but the norms, and FSDP cuts those too."""
    return {
        name: value
        if "norm" in name and not everything
        else np.split(value, 2, axis=int(("o_proj" in name or "down" in name) and not everything))[rank].copy()
        for name, value in decoder().items()
    }


def megatron(folder, parts, steps=(5, 5)):
    for rank, (part, step) in enumerate(zip(parts, steps, strict=True)):
        (own := folder / f"mp_rank_{rank:02}").mkdir(exist_ok=True)
        model = {name: torch.from_numpy(value) for name, value in part.items()}
        torch.save({"model": model, "iteration": step}, own / "model_optim_rng.pt")
    return folder


def numbered(folder, parts):
    for rank, part in enumerate(parts):
        save(folder / f"rank_{rank}", part)
    return folder


@pytest.mark.parametrize("write", [megatron, numbered])
def test_slices_are_left_alone_and_one_bit_of_a_norm_is_not(tmp_path, write):
    parts = [sliced(0), sliced(1)]
    report = ranks(write(tmp_path, parts))
    assert (problems(report), report.summary.layout, report.summary.compared) == ([], "tensor", 13)
    parts[1][NORM][3] = np.nextafter(parts[1][NORM][3], 9)
    assert only(ranks(write(tmp_path, parts)), "replica-drift", "error").tensors == [NORM]


def test_partitions_are_not_drift_unless_said_to_be_copies(tmp_path):
    report = ranks(numbered(tmp_path, [sliced(rank, everything=True) for rank in (0, 1)]))
    assert (problems(report), report.summary.layout, report.summary.compared) == ([], "partitioned", 0)
    only(ranks(tmp_path, layout="data"), "replica-drift", "error")


def test_the_odd_rank_of_a_grid_is_named(tmp_path):
    parts = [sliced(rank % 2) for rank in range(6)]
    parts[0]["model.layers.1.mlp.up_proj.weight"] += normal(128, 64, std=1e-4)
    assert only(ranks(numbered(tmp_path, parts)), "replica-drift", "error").evidence["ranks"] == ["rank 0"]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_saves_pass(stage):
    report = ranks(FIXTURES / f"deepspeed/stage{stage}")
    assert report.verdict == "pass"
    assert f"{6 if stage == 3 else 4} per-rank files" in report.summary.headline  # of three ranks


def test_missing_ranks_and_steps_that_disagree(tmp_path):
    only(ranks(numbered(tmp_path / "a", [decoder(1)] * 2), world_size=3), "missing-shard", "error")
    only(ranks(megatron(tmp_path, [sliced(0), sliced(1)], steps=(5, 4))), "step-mismatch", "error")


def log(folder, rank, steps=20, **times):
    rows = ({"step": step, "loss": 1} | times for step in range(steps))
    (folder / f"rank{rank}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_logs_show_a_straggler_and_a_rank_that_stopped(tmp_path):
    for rank, (steps, forward) in enumerate([(20, 0.2), (20, 0.6), (12, 0.2)]):
        log(tmp_path, rank, steps, step_time=1, forward_time=forward)
    report = ranks(tmp_path)
    assert only(report, "step-mismatch", "warning").evidence == {"rank 2": 11}
    assert note(report, "straggler").evidence == pytest.approx({"rank": "rank 1", "ratio": 3, "share": 0.4})


@pytest.mark.parametrize("path", ["demo", "megatron/torch_dist", "onnx/model.onnx", "absent"])
def test_what_has_no_ranks_is_exit_2(path):
    assert cli("ranks", FIXTURES / path).code == 2


def test_ranks_at_one_pace_pass_on_their_own_work_and_not_on_whole_steps(tmp_path):
    for rank in (0, 1):
        log(tmp_path, rank, step_time=1 + rank / 50, data_time=0.2)
    report = ranks(tmp_path)
    assert (report.findings, report.summary.time_column) == ([], "data_time")
    assert [each.check for each in report.skipped] == ["replica-drift"]
    assert "includes waiting" in ranks(tmp_path, time="step_time").skipped[1].reason
    assert cli("ranks", tmp_path, "--time", "absent").code == 2


def test_a_folder_of_saves_dates_the_drift_by_their_names(tmp_path):
    numbered(tmp_path / "step_10", [decoder(1)] * 2)
    assert ranks(tmp_path).findings == []
    numbered(tmp_path / "step_20", [decoder(1), decoder(1) | {"model.norm.weight": normal(64) + 1}])
    found = only(ranks(tmp_path), "replica-drift", "error")
    assert (found.step, "equal at step 10" in found.message) == (20, True)


def test_ranks_that_trained_apart_from_one_start_are_not_taken_for_partitions(tmp_path):
    start = decoder(2)
    parts = [{name: value + 0.6 * decoder(2, seed=seed)[name] for name, value in start.items()} for seed in (1, 2)]
    report = ranks(numbered(tmp_path, parts))
    assert (len(only(report, "replica-drift", "error").tensors), report.summary.layout) == (len(start), "data")


def test_a_table_that_tensor_parallelism_left_whole_must_not_drift(tmp_path):
    name = "model.embed_tokens.weight"
    parts = [sliced(rank) | {name: decoder()[name]} for rank in (0, 1)]
    assert problems(ranks(numbered(tmp_path, parts))) == []
    parts[1][name][0, 0] += 1e-3
    assert only(ranks(numbered(tmp_path, parts)), "replica-drift", "error").tensors == [name]


def test_experts_of_their_own_pass_and_those_that_began_alike_are_a_warning(tmp_path):
    name, expert = "model.layers.0.mlp.experts.0.weight", normal(64, 64, seed=1)
    assert problems(ranks(numbered(tmp_path, [decoder(1) | {name: each} for each in (expert, normal(64, 64))]))) == []
    parts = [decoder(1) | {name: each} for each in (expert, expert + normal(64, 64, std=1e-3))]
    only(ranks(numbered(tmp_path, parts)), "replica-drift", "warning")


def test_named_files_are_numbered_by_their_own_names(tmp_path):
    paths = [save(tmp_path / f"rank8_run/rank_{rank}.safetensors", decoder(1)) for rank in (0, 2)]
    assert "rank 1" in only(ranks(*paths), "missing-shard", "error").message


def test_a_bad_argument_is_named(tmp_path):
    one = numbered(tmp_path, [decoder(1)] * 2) / "rank_0"
    assert "absent: no such file" in cli("ranks", tmp_path, "absent").err
    assert "named twice" in cli("ranks", one, one).err
    with pytest.raises(tfdebug.TfdebugError, match="layout is 'pipeline'"):
        ranks(tmp_path, layout="pipeline")


def test_findings_reach_the_session(tmp_path):
    spoilt = decoder(3) | {NORM: np.full(64, np.nan, np.float32)}
    with tfdebug.DebugSession() as session:
        session.distributed_debugger.analyze(numbered(tmp_path, [decoder(3), spoilt]))
    assert only(session.report, "non-finite", "error").evidence == {"ranks": ["rank 1"]}
