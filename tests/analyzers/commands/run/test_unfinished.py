import json
import shutil
import time

import numpy as np
import pytest
import torch
from job_outputs import backdate, bar, steps, write
from training_runs import healthy_rows, tensors, trainer_run, trajectory, write_jsonl

import tfdebug

DAYS = 3 * 86_400


def planned_run(folder, saved=(100, 200), **state):
    trainer_run(folder, course=trajectory(saved))
    for path in folder.glob("*/trainer_state.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"max_steps": 400, "save_steps": 100} | state))
    return folder


def status(folder):
    report = tfdebug.run(folder)
    found = report.summary.ending.status
    assert any(f.rule == "unfinished" and f.severity == "warning" for f in report.findings) == (found == "unfinished")
    return found


@pytest.mark.parametrize(
    ("ages", "expected"),
    [((700, 100), "running"), ((DAYS + 600, DAYS), "unfinished"), ((DAYS + 86_400 * 2, DAYS), "running")],
)
def test_silence_is_judged_by_the_pace_of_the_run(tmp_path, ages, expected):
    for path, seconds in zip(sorted(planned_run(tmp_path).iterdir()), ages, strict=True):
        backdate(path, seconds)
    assert status(tmp_path) == expected
    assert "at step 200 of 400. " in tfdebug.run(tmp_path).summary.headline


def test_a_copy_without_its_dates_draws_no_claim_then_or_later(tmp_path, monkeypatch):
    assert status(planned_run(tmp_path)) == "unknown"
    later = time.time() + DAYS
    monkeypatch.setattr(time, "time", lambda: later)
    assert status(tmp_path) == "unknown"


@pytest.mark.parametrize(
    ("saved", "state", "expected"),
    [
        ((100, 200), {}, "unfinished"),
        ((300, 400), {}, "finished"),
        ((100, 200), {"stateful_callbacks": {"args": {"should_training_stop": True}}}, "finished"),
        ((100, 200), {"max_steps": 250}, "unknown"),
        ((200,), {}, "unknown"),
    ],
    ids=["short", "complete", "stopped early", "no save was due", "a lone checkpoint"],
)
def test_the_trainers_state(tmp_path, saved, state, expected):
    assert status(backdate(planned_run(tmp_path, saved, **state), DAYS)) == expected


def test_a_final_model_ends_a_run_unless_it_is_older_than_the_checkpoints(tmp_path):
    shutil.copy(planned_run(tmp_path) / "checkpoint-200/model.safetensors", tmp_path)
    assert status(backdate(tmp_path, DAYS)) == "finished"
    backdate(tmp_path / "model.safetensors", 2 * DAYS)
    assert status(tmp_path) == "unfinished"


def test_a_bar_shows_how_far_the_trainer_got_after_its_last_save(tmp_path):
    write(planned_run(tmp_path, (200,)), {"a.err": bar(1, 260, 400) + bar(1, 3, 8)})
    ending = tfdebug.run(backdate(tmp_path, DAYS)).summary.ending
    assert (ending.status, ending.step, ending.planned_steps) == ("unfinished", 260, 400)


def epochs(last, label="Epoch {}/9 step {}/50"):
    return "".join(f"{label.format(e, n)} loss {3 / e:.3f}\n" for e in range(1, last + 1) for n in range(1, 51))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (steps(1, 131), "unfinished"),
        (steps(1, 200), "finished"),
        (steps(1, 199), "finished"),
        (steps(1, 131) + "Early stopping at step 131\n", "finished"),
        (steps(1, 131) + "EarlyStopping counter: 1 out of 5\n", "unfinished"),
        (steps(1, 60) + "Training done\n" + steps(61, 131) + "Training done\n", "unfinished"),
        (steps(1, 131, 10_000_000), "unknown"),
        (steps(1, 131, None), "unknown"),
        (epochs(4), "unfinished"),
        (epochs(9), "finished"),
        (epochs(4, "Epoch {} step {}/50"), "unknown"),
        (epochs(1, "Epoch {} step {}/50"), "unknown"),
    ],
    ids=range(12),
)
def test_printed_counters(tmp_path, text, expected):
    assert status(backdate(write(tmp_path, {"train.log": text}), DAYS)) == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("max_steps: 1000", "unfinished"),
        ("trainer:\n  max_steps: 400", "finished"),
        ("max_steps: 1000\npatience: 5", "unknown"),
        ("max_steps: 1000\nepochs: 2", "unknown"),
        ("max_steps: 100", "unknown"),
        ("env:\n  max_steps: 1000", "unknown"),
        ("max_iters: 600000", "unknown"),
    ],
)
def test_settings(tmp_path, config, expected):
    write_jsonl(tmp_path / "log.jsonl", healthy_rows())
    assert status(backdate(write(tmp_path, {"config.yaml": config}), DAYS)) == expected


def test_a_schedule_that_has_run_out_shows_that_a_setting_is_only_a_cap(tmp_path):
    write_jsonl(tmp_path / "log.jsonl", healthy_rows(learning_rate=np.linspace(1e-3, 1e-6, 400)))
    assert status(backdate(write(tmp_path, {"config.yaml": "max_steps: 1000"}), DAYS)) == "unknown"


@pytest.mark.parametrize(("callbacks", "expected"), [({}, "unfinished"), ({"EarlyStopping{}": {}}, "unknown")])
def test_lightnings_state(tmp_path, callbacks, expected):
    ((step, weights),) = trajectory((400,))
    state = {"global_step": step, "lr_schedulers": [{"total_steps": 1000, "last_epoch": step}], "callbacks": callbacks}
    torch.save({"state_dict": tensors(weights), **state}, tmp_path / "epoch=3-step=400.ckpt")
    write_jsonl(tmp_path / "log.jsonl", healthy_rows())
    assert status(backdate(tmp_path, DAYS)) == expected


@pytest.mark.parametrize("total", [200, None])
def test_the_report_of_a_run_that_is_not_short_does_not_depend_on_the_time(tmp_path, monkeypatch, total):
    write(tmp_path, {"train.log": steps(1, 200, total), "old.err": ""})
    backdate(tmp_path / "old.err", 100)
    first, later = tfdebug.run(tmp_path), time.time() + DAYS
    monkeypatch.setattr(time, "time", lambda: later)
    assert tfdebug.run(tmp_path) == first
