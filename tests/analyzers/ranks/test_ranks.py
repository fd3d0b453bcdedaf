import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from tfdebug._ranks import ranks

from support import FIXTURES, ROOT, cli, decoder, normal, note, only, problems, save

NORM = "model.layers.2.input_layernorm.weight"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    started = [subprocess.Popen([sys.executable, ROOT / "tests/two_ranks.py", str(rank), folder]) for rank in (0, 1)]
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
    assert ranks(FIXTURES / f"deepspeed/stage{stage}").verdict == "pass"


def test_missing_ranks_and_steps_that_disagree(tmp_path):
    only(ranks(numbered(tmp_path / "a", [decoder(1)] * 2), world_size=3), "missing-shard", "error")
    only(ranks(megatron(tmp_path, [sliced(0), sliced(1)], steps=(5, 4))), "step-mismatch", "error")


def test_logs_show_a_straggler_and_a_rank_that_stopped(tmp_path):
    for rank, (steps, forward) in enumerate([(20, 0.2), (20, 0.6), (12, 0.2)]):
        rows = ({"step": step, "loss": 1, "step_time": 1, "forward_time": forward} for step in range(steps))
        (tmp_path / f"rank{rank}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    report = ranks(tmp_path)
    assert only(report, "step-mismatch", "warning").evidence == {"rank 2": 11}
    assert note(report, "straggler").evidence == pytest.approx({"rank": "rank 1", "ratio": 3, "share": 0.4})


@pytest.mark.parametrize("path", ["demo", "megatron/torch_dist", "onnx/model.onnx", "absent"])
def test_what_has_no_ranks_is_exit_2(path):
    assert cli("ranks", FIXTURES / path).code == 2
