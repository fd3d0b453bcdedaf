import os
import shutil

import numpy as np
import pytest
import torch
from training_logs import falling
from training_runs import from_step, healthy_rows, poisoned_from, states, tensors, trainer_run, trajectory, write_jsonl

import tfdebug
from tfdebug.loaders.training.runs.find import find_run

from support import FIXTURES, problems, save


@pytest.mark.parametrize(
    "names",
    [
        ["epoch_2.pt", "epoch_10.pt", "epoch_100.pt"],
        ["epoch=0-step=90.ckpt", "epoch=1-step=180-v1.ckpt"],
        ["epoch=8-val_loss=0.91.ckpt", "epoch=9-val_loss=0.35.ckpt", "epoch=10-val_loss=nan.ckpt"],
        ["weights.09-0.52.h5", "weights.10-0.48.h5"],
        ["resnet50_9.pth", "resnet50_10.pth"],
        ["model_seed3_900.safetensors", "model_seed3_1000.safetensors"],
        ["ckpt/9/model.safetensors", "ckpt/10/model.safetensors"],
        ["iter_0000900/model.pt", "iter_0001000/model.pt"],
        ["checkpoint-900/unet/model.safetensors", "checkpoint-1000/unet/model.safetensors"],
    ],
    ids=lambda names: names[0],
)
def test_checkpoints_are_found_in_order_among_other_files(tmp_path, names):
    for name in [*reversed(names), "samples/step_5/image.png", "ema_3.pt", "optimizer_9.pt", "features_1.npy"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    run, _ = find_run(str(tmp_path))
    assert all(str(tmp_path / name).startswith(save.path) for name, save in zip(names, run.checkpoints, strict=True))
    assert run.passed_over == [str(tmp_path / "ema_3.pt")]


def test_variant_picks_another_series(tmp_path):
    for step, weights in trajectory():
        save(tmp_path / f"model_{step}.safetensors", weights)
        save(tmp_path / f"ema_{step}.safetensors", poisoned_from(300)(step, weights))
    assert tfdebug.run(tmp_path).summary.other_weights == [str(tmp_path / "ema_400.safetensors")]
    assert tfdebug.run(tmp_path, variant="ema").last_good_checkpoint == "ema_200.safetensors"


def test_an_exported_model_is_checked_and_never_resumed_from(tmp_path):
    save(
        trainer_run(tmp_path), next(trajectory())[1], trainer_state={"global_step": 400, "log_history": healthy_rows()}
    )
    report = tfdebug.run(tmp_path)
    assert (report.verdict, report.last_good_checkpoint, report.checkpoints[-1].step) == (
        "pass",
        "checkpoint-400",
        None,
    )
    save(tmp_path, poisoned_from(0)(1, next(trajectory())[1]))
    report = tfdebug.run(tmp_path)
    assert (report.verdict, report.last_good_checkpoint) == ("fail", "checkpoint-400")


def test_one_checkpoint_is_a_run_too(tmp_path):
    report = tfdebug.run(trainer_run(tmp_path) / "checkpoint-300")
    assert (report.last_good_checkpoint, report.checkpoints[0].optimizer_step) == ("checkpoint-300", 300)


def lightning_version(folder, loss):
    (folder / "checkpoints").mkdir(parents=True)
    for step, weights in trajectory():
        name = "last.ckpt" if step == 400 else f"epoch={step // 100 - 1}-step={step}.ckpt"
        torch.save({"state_dict": tensors(weights), "global_step": step}, folder / "checkpoints" / name)
    (folder / "metrics.csv").write_text("step,train_loss\n" + "".join(f"{s},{v}\n" for s, v in enumerate(loss)))


def test_of_lightnings_versions_the_newest_is_read_with_its_own_log(tmp_path):
    lightning_version(tmp_path / "lightning_logs/version_9", from_step(50, falling(), np.nan))
    lightning_version(tmp_path / "lightning_logs/version_10", falling())
    report = tfdebug.run(tmp_path)
    assert (report.verdict, report.last_good_checkpoint) == ("pass", "last.ckpt")
    assert "version_10" in report.summary.remarks[0]
    assert [each.step for each in report.checkpoints] == [100, 200, 300, 400]


@pytest.mark.parametrize(("first_logged", "first_named"), [(0, 0), (1, 1), (0, 1), (1, 0)])
def test_epochs_are_placed_on_the_logs_steps(tmp_path, first_logged, first_named):
    rows = healthy_rows(loss=from_step(250, falling(), 30), epoch=np.arange(400) // 100 + first_logged)
    write_jsonl(tmp_path / "log.jsonl", rows)
    for epoch, weights in trajectory(range(first_named, first_named + 4)):
        torch.save(tensors(weights), tmp_path / f"epoch_{epoch}.pt")
    report = tfdebug.run(tmp_path)
    assert [each.step for each in report.checkpoints] == [100, 200, 300, 400]
    assert report.last_good_checkpoint == f"epoch_{first_named + 1}.pt"


def test_epochs_that_cannot_be_placed_are_not_vouched_for_after_a_divergence(tmp_path):
    write_jsonl(tmp_path / "log.jsonl", healthy_rows(loss=from_step(250, falling(), 30)))
    for epoch, weights in trajectory(range(4)):
        torch.save(tensors(weights), tmp_path / f"epoch_{epoch}.pt")
    report = tfdebug.run(tmp_path)
    assert report.last_good_checkpoint is None
    assert "order" in [each.check for each in report.skipped]


def test_keras_numbers_its_files_from_one_and_its_log_from_zero(tmp_path):
    losses = "".join(f"{epoch},{'nan' if epoch >= 7 else 3 - epoch / 5}\n" for epoch in range(12))
    (tmp_path / "training.csv").write_text(f"epoch,loss\n{losses}")
    for epoch in (7, 8):
        shutil.copy(FIXTURES / "keras3/adam.keras", tmp_path / f"model.{epoch:02}.keras")
    assert tfdebug.run(tmp_path).last_good_checkpoint == "model.07.keras"


def test_the_log_that_reaches_furthest_is_read(tmp_path):
    trainer_run(tmp_path, course=trajectory((100, 200)))
    losses = from_step(290, falling(300), np.nan)
    (tmp_path / "metrics.csv").write_text("step,loss\n" + "".join(f"{s},{v}\n" for s, v in enumerate(losses, 1)))
    report = tfdebug.run(tmp_path)
    assert (report.findings[0].step, report.last_good_checkpoint) == (290, "checkpoint-200")


def test_a_log_that_cannot_be_read_leaves_the_run_incomplete(tmp_path):
    for step, weights in trajectory():
        save(tmp_path / f"step_{step}.safetensors", weights)
    (tmp_path / "predictions.csv").write_text("id,label\n1,2\n")
    assert tfdebug.run(tmp_path).verdict == "pass"
    (tmp_path / "metrics.csv").write_bytes(os.urandom(500))
    report = tfdebug.run(tmp_path)
    assert (report.verdict, states(report)) == ("incomplete", ["good"] * 4)


def distributed_saves():
    zero = [path for path in sorted((FIXTURES / "deepspeed").glob("*/global_step*")) if path.is_dir()]
    zero = [path for path in zero if not (path / "zero").exists()]  # a universal save has no ranks
    return [*zero, *sorted(path.parent for path in (FIXTURES / "dcp").glob("fsdp*/.metadata"))]


@pytest.mark.parametrize("source", distributed_saves(), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_distributed_saves_with_a_lost_rank(tmp_path, source):
    for step in (1, 2):
        shutil.copytree(source, tmp_path / f"global_step{step}")
    (tmp_path / "latest").write_text("global_step2")
    report = tfdebug.run(tmp_path, ignore="optimizer-reset")
    assert (problems(report), report.last_good_checkpoint) == ([], "global_step2")
    assert report.checkpoints[1].optimizer_step
    max((tmp_path / "global_step2").iterdir(), key=lambda path: ("optim" in path.name, path.name)).unlink()
    assert tfdebug.run(tmp_path).last_good_checkpoint == "global_step1"


EVENTS = "events.out.tfevents.1.host"


def runs_among(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return [os.path.relpath(place.path, folder) for place in find_run(str(folder))[0].runs]


@pytest.mark.parametrize(
    "names",
    [
        ["checkpoints/step_1.pt", "logs/train.log", "eval/results.csv"],
        ["checkpoint-1/model.safetensors", f"runs/Jan01_host/{EVENTS}", f"runs/Jan02_host/{EVENTS}"],
        ["out/checkpoint-1/model.safetensors", f"logs/Jan01_host/{EVENTS}", f"logs/Jan02_host/{EVENTS}"],
        ["out/checkpoint-1/model.safetensors", "cluster_stuff/slurm-1.out", "base/model.safetensors"],
        ["my_saves/step_1.pt", f"my_board/{EVENTS}"],
        [f"logs/train/{EVENTS}", f"logs/validation/{EVENTS}"],
        ["rank_0/train.log", "rank_1/train.log"],
        ["generator/epoch_1.pt", "discriminator/epoch_1.pt", "log.csv"],
        ["csv/version_0/metrics.csv", f"tb/version_0/{EVENTS}", "tb/version_0/checkpoints/last.ckpt"],
        ["100/model.safetensors", "100/metrics.csv", "200/model.safetensors", "200/metrics.csv", "train.log"],
        ["ckpt.pt", "wandb/run-1/files/output.log", "wandb/run-2/files/output.log"],
        ["unet/model.safetensors", "vae/model.safetensors"],
    ],
    ids=lambda names: "+".join(names[:2]),
)
def test_the_parts_of_one_run_are_not_several(tmp_path, names):
    assert runs_among(tmp_path, names) == []


@pytest.mark.parametrize(
    ("runs", "inside"),
    [
        (["lr1/seed0", "lr1/seed1", "lr2/seed0"], ["ckpt.pt", "log.csv"]),
        (["runs/detect/train", "runs/detect/train2"], ["weights/last.pt", "results.csv"]),
        (["lightning_logs/version_2", "lightning_logs/version_10"], ["metrics.csv"]),
        (["bs_32", "bs_64"], ["model.safetensors", f"runs/Jan01/{EVENTS}"]),
        (["baseline", "ema"], [f"logs/train/{EVENTS}", f"logs/validation/{EVENTS}"]),
        (["a", "b"], ["checkpoint-1/model.safetensors", f"runs/Jan01/{EVENTS}", f"runs/Jan02/{EVENTS}"]),
        (["a", "b"], ["my_saves/step_1.pt", "my_notes/train.log"]),
        (["a", "b"], ["epoch_1.pt"]),
    ],
    ids=lambda names: names[0],
)
def test_runs_are_told_apart(tmp_path, runs, inside):
    names = [f"{run}/{name}" for run in runs for name in inside]
    assert runs_among(tmp_path, [*names, "slurm-1.out", "results.csv", "base/model.safetensors"]) == runs


@pytest.mark.parametrize(("counts", "is_reset"), [((30, 60, 21), True), ((30, 60, 60), False), ((0, 0, 21), False)])
def test_one_of_two_optimizers_may_pause_or_start_late_but_not_count_afresh(tmp_path, counts, is_reset):
    torch.manual_seed(0)
    models = {"generator": torch.nn.Linear(8, 16), "discriminator": torch.nn.Linear(16, 4)}
    for step, count in zip((30, 60, 90), counts, strict=True):
        saved = {"step": step}
        for (name, model), steps in zip(models.items(), (step, count), strict=True):
            optimizer = torch.optim.Adam(model.parameters(), 1e-4)
            for _ in range(steps):
                for weight in model.parameters():
                    weight.grad = torch.randn_like(weight)
                optimizer.step()
            saved |= {name: model.state_dict(), f"optimizer_{name}": optimizer.state_dict()}
        torch.save(saved, tmp_path / f"step_{step}.pt")
    resets = [each.step for each in tfdebug.run(tmp_path).findings if each.rule == "optimizer-reset"]
    assert resets == [70] * is_reset
