"""What real jobs leave besides a tidy series: empty logs, failed saves, restarts and neighbours."""

import os

import numpy as np
import pytest
import torch
from training_logs import falling
from training_runs import from_step, poisoned_from, states, tensors, trainer_run, trajectory

import tfdebug
from tfdebug.loaders.io import fs
from tfdebug.loaders.training.runs import find

from support import note, problems, save


def write_csv(path, losses, first=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("step,loss\n" + "".join(f"{step},{loss}\n" for step, loss in enumerate(losses, first)))


def write_saves(folder, name, steps=(100, 200), spoilt_from=np.inf, written=None):
    folder.mkdir(parents=True, exist_ok=True)
    for step, weights in trajectory(steps):
        content = {"state_dict": tensors(poisoned_from(spoilt_from)(step, weights)), "global_step": step}
        torch.save(content, path := folder / name.format(step))
        if written:
            os.utime(path, (written + step, written + step))


def test_a_trainer_that_has_yet_to_log_is_sound(tmp_path):
    trainer_run(tmp_path, rows=[], course=trajectory((100, 200)))
    report = tfdebug.run(tmp_path)
    assert (report.verdict, report.last_good_checkpoint) == ("pass", "checkpoint-200")
    assert any("holds no logged metrics" in each.reason for each in report.skipped)
    with pytest.raises(tfdebug.TfdebugError, match="holds no logged metrics"):
        tfdebug.run(tmp_path, log=tmp_path / "checkpoint-200/trainer_state.json")


@pytest.mark.parametrize(
    ("steps", "killed", "expected"),
    [
        ((100,), (100,), ["damaged"]),
        ((100, 200, 300), (200, 300), ["good", "damaged", "damaged"]),
        ((100, 200), (100,), ["good", "good"]),
        ((100, 200), (100, 200), ["good", "good"]),
    ],
    ids=["first save", "twice in a row", "older one thinned", "all thinned"],
)
def test_saves_that_end_before_the_trainers_state(tmp_path, steps, killed, expected):
    trainer_run(tmp_path, course=trajectory(steps))
    for step in steps:
        torch.save({}, tmp_path / f"checkpoint-{step}/training_args.bin")
    for step in killed:
        (tmp_path / f"checkpoint-{step}/trainer_state.json").unlink()
    assert states(tfdebug.run(tmp_path)) == expected


def test_an_empty_adapter_in_the_newest_save(tmp_path):
    for step in (100, 200):
        factors = {
            f"base_model.model.fc.lora_{side}.weight": np.random.default_rng(rows).normal(0, 0.02, (rows, 36 - rows))
            for side, rows in (("A", 4), ("B", 32))
        }
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        save(folder / "adapter_model.safetensors", factors if step == 100 else {}, adapter_config={"r": 4})
    headline = tfdebug.run(tmp_path).summary.headline
    assert headline == "The adapter does nothing in checkpoint-200. Resume from checkpoint-100."


def test_a_checkpoint_that_cannot_be_listed_is_not_passed_over(tmp_path, monkeypatch):
    trainer_run(tmp_path, course=trajectory((100, 200)))
    names = fs.names

    def refusing(folder):
        if str(folder).endswith("checkpoint-200"):
            raise PermissionError(13, "Permission denied")
        return names(folder)

    monkeypatch.setattr(fs, "names", refusing)
    report = tfdebug.run(tmp_path)
    assert (report.verdict, states(report)) == ("incomplete", ["good", "unread"])


def test_a_second_start_in_one_folder_supersedes_the_steps_that_it_went_over(tmp_path):
    write_saves(tmp_path, "step={}.ckpt", (100, 200, 300), spoilt_from=200, written=1000)
    write_saves(tmp_path, "step={}-v1.ckpt", (200,), written=2000)
    write_saves(tmp_path, "step={}.ckpt", (250,), written=2000)
    run, _ = find.find_run(str(tmp_path))
    assert [each.name for each in run.checkpoints] == ["step=100.ckpt", "step=200-v1.ckpt", "step=250.ckpt"]
    assert "restarted" in run.remarks[0]


@pytest.mark.parametrize(("first_logged", "expected"), [(200, "version_0/checkpoints/step=200.ckpt"), (0, None)])
def test_a_resumed_version_falls_back_on_its_origin_and_a_fresh_one_does_not(tmp_path, first_logged, expected):
    write_saves(tmp_path / "version_0/checkpoints", "step={}.ckpt")
    write_saves(tmp_path / "version_1/checkpoints", "step={}.ckpt", (300,), spoilt_from=0)
    write_csv(tmp_path / "version_1/metrics.csv", from_step(250, falling(300), np.nan)[first_logged:], first_logged)
    report = tfdebug.run(tmp_path)
    assert report.last_good_path == (expected and str(tmp_path / expected))


def test_of_versions_without_numbered_saves_the_newest_is_read(tmp_path):
    for version, spoilt_from in ((9, 0), (10, np.inf)):
        write_saves(tmp_path / f"version_{version}/checkpoints", "last.ckpt", (100,), spoilt_from)
    assert tfdebug.run(tmp_path).last_good_path == str(tmp_path / "version_10/checkpoints/last.ckpt")


@pytest.mark.parametrize(
    ("own", "foreign", "other_saves"),
    [
        ("run/log.csv", "tried/log.csv", None),
        ("run/metrics.csv", "tried/metrics.csv", None),
        (None, "data/train.csv", None),
        (None, "tried/metrics.csv", "model_{}.pt"),
    ],
)
def test_a_neighbours_table_is_not_the_log(tmp_path, own, foreign, other_saves):
    write_saves(tmp_path / "run", "step_{}.pt")
    write_csv(tmp_path / foreign, from_step(50, falling(), np.nan))
    if own:
        write_csv(tmp_path / own, falling(200))
    if other_saves:
        write_saves((tmp_path / foreign).parent, other_saves, written=1000)
    report = tfdebug.run(tmp_path)
    assert (problems(report), report.summary.log) == ([], own and str(tmp_path / own))


def test_a_large_data_set_or_a_link_upward_does_not_stop_the_search(tmp_path, monkeypatch):
    monkeypatch.setattr(find, "MAX_FOLDERS", 10)
    for name in "abcdefghijkl":
        (tmp_path / "run/images" / name).mkdir(parents=True)
    with pytest.raises(tfdebug.TfdebugError, match="give the folder of one run"):
        find.find_run(str(tmp_path / "run"))
    write_saves(tmp_path / "run/saves", "step_{}.pt", written=1000)
    write_saves(tmp_path / "other", "step_{}.pt")
    (tmp_path / "run/up").symlink_to("..")
    run, _ = find.find_run(str(tmp_path / "run"))
    assert (run.checkpoints[-1].path, run.passed_over) == (str(tmp_path / "run/saves/step_200.pt"), [])
    assert "images" in run.remarks[0]


def test_two_saves_of_one_name_are_told_apart(tmp_path):
    write_saves(tmp_path / "saves", "step_{}.pt")
    write_saves(tmp_path / "saves", "last.pt", (300,))
    write_saves(tmp_path, "last.pt", (50,), spoilt_from=0)
    report = tfdebug.run(tmp_path)
    assert (report.last_good_checkpoint, report.last_good_path) == ("saves/last.pt", str(tmp_path / "saves/last.pt"))


def test_a_checkpoint_beside_a_model_file_is_checked_too(tmp_path):
    write_saves(tmp_path, "model.pt", (100,))
    write_saves(tmp_path, "checkpoint.pt", (200,), spoilt_from=0)
    assert states(tfdebug.run(tmp_path)) == ["good", "non-finite"]


def test_a_head_that_starts_at_zero_is_no_fault_of_a_short_recording(tmp_path):
    torch.manual_seed(0)
    blocks = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
    model = torch.nn.ModuleDict({"layers": blocks, "head": torch.nn.Linear(8, 2)})
    torch.nn.init.zeros_(model.head.weight)
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.05), torch.randn(16, 8)
    with tfdebug.record(model, tmp_path, optimizer=optimizer):
        for _ in range(12):
            (model.head(model.layers(batch)) - 1).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    report = tfdebug.run(tmp_path)
    assert problems(report) == []
    assert "initialised to zero" in note(report, "no-gradient").advice
