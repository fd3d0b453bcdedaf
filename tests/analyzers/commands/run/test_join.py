import shutil

import numpy as np
import pytest
import torch
from training_logs import falling, norms
from training_runs import (
    adam_state,
    from_step,
    healthy_rows,
    poisoned_from,
    states,
    tensors,
    trainer_run,
    trajectory,
    write_jsonl,
)

import tfdebug
from tfdebug import Finding
from tfdebug.analyzers.commands.run.causal_chains import order_by_cause
from tfdebug.analyzers.core.report import Report, SourceFile
from tfdebug.cli.reporters.phrases import place_phrase

from support import only, problems, save


def diverging(first=250, every=1):
    rows = healthy_rows(
        loss=from_step(first + 1, falling(), 40 * norms()),
        grad_norm=from_step(first + 1, norms(), 50 * norms()),
        learning_rate=from_step(first, np.full(400, 1e-3), 0.5),
    )
    return [row for row in rows if row["step"] % every == 0]


def test_a_healthy_run_is_quiet_and_its_figures_match_numpy(tmp_path):
    report = tfdebug.run(trainer_run(tmp_path))
    assert (report.verdict, report.last_good_checkpoint, states(report)) == ("pass", "checkpoint-400", ["good"] * 4)
    (_, before), (_, after), *_ = trajectory()

    def change(start):
        names = [name for name in before if name.startswith(start)]
        old, new = (np.concatenate([side[name].ravel() for name in names]).astype(float) for side in (before, after))
        return np.linalg.norm(new - old) / np.linalg.norm(old)

    second = report.checkpoints[1]
    assert second.change == pytest.approx(change(""))
    assert second.block_changes == pytest.approx([change(f"{block}.") for block in report.summary.blocks])
    assert (second.optimizer_step, second.loss) == (200, pytest.approx(np.median(falling()[195:200])))


def test_a_nan_is_one_finding_from_the_log_and_the_checkpoints(tmp_path):
    rows = healthy_rows(loss=from_step(251, falling(), 0), grad_norm=from_step(250, norms(), np.nan))
    report = tfdebug.run(trainer_run(tmp_path, rows, change=poisoned_from(300)))
    finding = only(report, "non-finite", "error")
    assert (finding.step, finding.tensors) == (250, ["model.layers.1.mlp.up_proj.weight"])
    assert report.summary.headline == (
        "The gradient norm went NaN at step 250. checkpoint-300 and later hold NaN in "
        "model.layers.1.mlp.up_proj.weight. Resume from checkpoint-200."
    )
    assert states(report) == ["good", "good", "non-finite", "non-finite"]


def test_a_nan_that_cannot_reach_the_loss_casts_no_doubt_on_the_log(tmp_path):
    def spoil(step, weights):
        return weights | {"bn.running_mean": np.array([0.1, np.nan if step >= 300 else 0.2], np.float32)}

    assert "trusted" not in only(tfdebug.run(trainer_run(tmp_path, change=spoil)), "non-finite", "error").message


def test_gradients_that_explode_long_after_a_divergence_are_part_of_its_story():
    steps = {"exploding-gradients": 300, "divergence": 250}
    findings = [Finding(rule=rule, severity="error", message="", advice="", step=step) for rule, step in steps.items()]
    told = [(finding.rule, finding.follows) for finding in order_by_cause(findings, 400, 1)]
    assert told == [("divergence", None), ("exploding-gradients", "divergence")]


def test_a_log_that_looks_healthy_over_nan_weights(tmp_path):
    report = tfdebug.run(trainer_run(tmp_path, change=poisoned_from(300)))
    assert "do not trust it" in only(report, "non-finite", "error").message
    assert (report.last_good_checkpoint, report.summary.first_fault_step) == ("checkpoint-200", 300)


def test_a_nan_in_the_optimizer_alone_spoils_a_checkpoint(tmp_path):
    path = trainer_run(tmp_path) / "checkpoint-400/optimizer.pt"
    saved = torch.load(path)
    saved["state"][3]["exp_avg"][0] = torch.nan
    torch.save(saved, path)
    report = tfdebug.run(tmp_path)
    assert "optimizer's state" in only(report, "non-finite", "error").message
    assert report.last_good_checkpoint == "checkpoint-300"


@pytest.mark.parametrize("quietened", [{"ignore": "non-finite"}, {"select": "overfitting"}, {"fail_on": "never"}])
def test_quietening_the_report_makes_no_checkpoint_good(tmp_path, quietened):
    report = tfdebug.run(trainer_run(tmp_path, change=poisoned_from(100)), **quietened)
    assert (report.exit_code, report.last_good_checkpoint) == (0, None)


def test_a_waiver_does(tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text('[[waivers]]\nrule = "non-finite"\ntensors = ["*.up_proj.weight"]\nreason = "unused"')
    report = tfdebug.run(trainer_run(tmp_path / "run", change=poisoned_from(300)), config=policy)
    assert (report.verdict, report.last_good_checkpoint) == ("pass", "checkpoint-400")
    assert [f.suppressed for f in report.findings if f.rule in ("non-finite", "unused-waiver")] == ["waiver"]


def test_a_jump_a_spike_and_a_divergence_are_one_story(tmp_path):
    report = tfdebug.run(trainer_run(tmp_path, diverging()))
    assert [(f.rule, f.step, f.follows) for f in report.findings[:3]] == [
        ("lr-discontinuity", 250, None),
        ("gradient-spike", 251, "lr-discontinuity"),
        ("divergence", 250, "lr-discontinuity"),
    ]
    assert (report.exit_code, states(report)) == (1, ["good", "good", "after-fault", "after-fault"])


def test_files_of_one_name_are_shown_with_their_folders():
    files = [f"out/checkpoint-{step}/model.safetensors" for step in (100, 200)]
    report = Report(inputs=["out"], sources=[SourceFile(path, "safetensors", 1) for path in files])
    finding = Finding(rule="zero-tensor", severity="error", message="", advice="", files=files)
    assert place_phrase(report, finding) == "checkpoint-100/model.safetensors and checkpoint-200/model.safetensors"


def test_a_divergence_that_ends_in_nan_keeps_its_place_in_the_story(tmp_path):
    rows = [row | {"loss": np.nan} if row["step"] >= 330 else row for row in diverging()]
    report = tfdebug.run(trainer_run(tmp_path, rows))
    told = [(f.rule, f.step, f.follows) for f in report.findings if f.severity == "error"]
    assert told == [("divergence", 250, "lr-discontinuity"), ("non-finite", 330, "lr-discontinuity")]
    assert report.last_good_checkpoint == "checkpoint-200"


def test_a_divergence_may_have_begun_anywhere_since_the_last_logged_step(tmp_path):
    course = trajectory((100, 245, 400))
    assert tfdebug.run(trainer_run(tmp_path, diverging(243, 10), course)).last_good_checkpoint == "checkpoint-100"


def test_faults_far_apart_are_separate_stories(tmp_path):
    loss = from_step(350, falling(), np.nan)
    loss[150:152] = 9
    report = tfdebug.run(trainer_run(tmp_path, healthy_rows(loss=loss)))
    assert [(f.rule, f.follows) for f in report.findings[:2]] == [("non-finite", None), ("loss-spike", None)]


@pytest.mark.parametrize(("last", "step"), [(0, None), (200, 201)])
def test_a_block_that_stands_still(tmp_path, last, step):
    finding = only(
        tfdebug.run(trainer_run(tmp_path, course=trajectory(frozen={"model.layers.2.": last}))),
        "unchanged-tensors",
        "warning",
    )
    assert set(finding.tensors) == {name for name in next(trajectory())[1] if name.startswith("model.layers.2.")}
    assert finding.step == step


def test_gradual_unfreezing_and_a_fixed_table_are_fine(tmp_path):
    start = next(trajectory())[1]

    def held(step, weights):
        fixed = ("model.embed", "model.layers.0.") if step <= 300 else ("model.embed",)
        return weights | {name: value for name, value in start.items() if name.startswith(fixed)}

    assert problems(tfdebug.run(trainer_run(tmp_path, change=held))) == []


def test_weights_that_stall_follow_a_rate_of_zero(tmp_path):
    rows = healthy_rows(learning_rate=from_step(190, np.full(400, 1e-3), 0))
    report = tfdebug.run(trainer_run(tmp_path, rows, trajectory(frozen={"": 200})))
    assert [(f.rule, f.follows) for f in report.findings[:2]] == [("lr-zero", None), ("stalled-weights", "lr-zero")]
    assert "checkpoint-100" in report.findings[0].advice


def test_a_final_save_just_after_the_last_one_is_no_stall(tmp_path):
    assert problems(tfdebug.run(trainer_run(tmp_path, course=trajectory((100, 399, 400), {"": 399})))) == []


@pytest.mark.parametrize(("sizes", "grows"), [((1, 2, 4, 8), True), ((1, 4, 7, 10), True), ((1, 5, 7, 8), False)])
def test_growth_counts_if_it_does_not_slow(tmp_path, sizes, grows):
    def grown(step, weights):
        return weights | {name: value * sizes[step // 100 - 1] for name, value in weights.items() if "q_proj" in name}

    report = tfdebug.run(trainer_run(tmp_path, change=grown))
    assert problems(report) == [("weight-growth", "warning")] * grows


def test_a_reset_is_reported_once_before_the_warm_up_that_it_explains(tmp_path):
    rate = np.concatenate([np.linspace(1e-3, 6e-4, 230), np.linspace(0, 1e-3, 20), np.linspace(1e-3, 8e-4, 150)])
    run = trainer_run(tmp_path, healthy_rows(learning_rate=rate), count=lambda step: step - 230 * (step > 230))
    told = [(f.rule, f.step, f.follows) for f in tfdebug.run(run).findings if f.severity != "info"]
    assert told == [("optimizer-reset", 231, None), ("lr-discontinuity", 231, "optimizer-reset")]


def plain_run(folder, counts=(50, 100, 150, 200), extra=lambda epoch, weights: {}):
    for (epoch, weights), count in zip(trajectory(range(1, 5)), counts, strict=True):
        saved = {"model": tensors(weights), "optimizer": adam_state(weights, count), "epoch": epoch}
        torch.save(saved | extra(epoch, weights), folder / f"epoch_{epoch}.pt")
    return tfdebug.run(folder)


def test_a_reset_that_no_single_checkpoint_shows(tmp_path):
    assert "100 steps in epoch_2.pt and 50 in epoch_3.pt" in (
        only(plain_run(tmp_path, (50, 100, 50, 100)), "optimizer-reset", "warning").message
    )


def test_optimizer_parameters_that_change_order(tmp_path):
    def reordered(epoch, weights):
        return {"optimizer": adam_state(dict(reversed(weights.items())), 50 * epoch)} if epoch > 2 else {}

    assert "parameter 0" in only(plain_run(tmp_path, extra=reordered), "optimizer-changed", "warning").message


@pytest.mark.parametrize("collapses", [True, False])
def test_an_average_that_collapses_onto_the_model(tmp_path, collapses):
    def average(epoch, weights):
        lag = 1.0001 if collapses and epoch == 4 else 1 + 0.1 / epoch
        return {"ema": tensors({name: value * lag for name, value in weights.items()})}

    assert problems(plain_run(tmp_path, extra=average)) == [("ema-reset", "warning")] * collapses


def cut(name):
    return lambda path: (path / name).write_bytes((path / name).read_bytes()[:-500])


@pytest.mark.parametrize(
    "interrupt",
    [
        cut("model.safetensors"),
        cut("optimizer.pt"),
        cut("trainer_state.json"),
        lambda path: (path / "optimizer.pt").unlink(),
        lambda path: (path / "model.safetensors").unlink(),
        lambda path: [file.unlink() for file in path.iterdir()],
        lambda path: (path / "scheduler.pt").touch(),
    ],
)
def test_a_half_written_newest_checkpoint(tmp_path, interrupt):
    interrupt(trainer_run(tmp_path) / "checkpoint-400")
    report = tfdebug.run(tmp_path)
    assert set(problems(report)) == {("damaged-file", "error")}
    assert report.summary.headline == "checkpoint-400 is damaged. Resume from checkpoint-300."
    assert report.summary.dynamics.last_step >= 300


def test_a_damaged_or_thinned_older_checkpoint_spoils_only_itself(tmp_path):
    cut("model.safetensors")(trainer_run(tmp_path) / "checkpoint-200")
    (tmp_path / "checkpoint-300/optimizer.pt").unlink()
    report = tfdebug.run(tmp_path)
    assert (states(report), problems(report)) == (["good", "damaged", "good", "good"], [("damaged-file", "error")])
    assert report.checkpoints[2].change > report.checkpoints[3].change  # measured over two intervals


def test_a_checkpoint_that_cannot_be_judged_is_never_good(tmp_path):
    newest = trainer_run(tmp_path) / "checkpoint-400"
    shutil.copy(newest / "model.safetensors", newest / "decoder.safetensors")
    (newest / "model.safetensors").rename(newest / "encoder.safetensors")
    shutil.rmtree(tmp_path / "checkpoint-300")
    report = tfdebug.run(tmp_path, ignore="damaged-file")
    assert (report.verdict, report.exit_code, report.last_good_checkpoint) == ("incomplete", 2, "checkpoint-200")


def test_the_best_checkpoint_is_by_evaluation(tmp_path):
    rows = healthy_rows()
    for step in range(20, 401, 20):
        rows[step - 1]["eval_loss"] = 2 + ((step - 190) / 150) ** 2
    report = tfdebug.run(trainer_run(tmp_path, rows))
    only(report, "overfitting", "warning")
    assert (report.best_checkpoint, report.last_good_checkpoint) == ("checkpoint-200", "checkpoint-400")


def test_gradient_dumps_join_the_timeline(tmp_path):
    for step, weights in trajectory((248, 249, 250)):
        save(tmp_path / f"gradients/step_{step}.safetensors", poisoned_from(250)(step, weights))
    report = tfdebug.run(trainer_run(tmp_path, change=poisoned_from(300, "model.norm.weight")))
    finding = only(report, "non-finite", "error")
    assert (finding.step, finding.tensors[0], report.summary.gradient_dumps) == (
        250,
        "model.layers.1.mlp.up_proj.weight",
        3,
    )


def test_against_finds_the_regression_and_where_the_runs_part(tmp_path):
    def nudged(step, weights):
        return weights | (
            {"model.layers.3.mlp.up_proj.weight": 1.5 * weights["model.layers.3.mlp.up_proj.weight"]}
            if step > 200
            else {}
        )

    other = trainer_run(tmp_path / "other")
    worse = trainer_run(
        tmp_path / "worse", healthy_rows(loss=from_step(221, falling(), 1.12 * falling())), change=nudged
    )
    report = tfdebug.run(worse, against=other)
    assert ("regression", "error") in problems(report)
    assert report.against.losses_differ_from == 221
    assert next((gap.step, gap.farthest) for gap in report.against.gaps if gap.relative_l2) == (
        300,
        "model.layers.3.mlp.up_proj.weight",
    )
    assert [f.rule for f in tfdebug.run(other, against=other).findings if f.rule != "plateau"] == []


def test_a_log_alone_is_judged_and_an_empty_folder_is_not(tmp_path):
    with pytest.raises(tfdebug.TfdebugError, match="holds no checkpoint, log or gradient dump"):
        tfdebug.run(tmp_path)
    write_jsonl(tmp_path / "log.jsonl", healthy_rows())
    report = tfdebug.run(tmp_path)
    assert (report.verdict, report.last_good_checkpoint) == ("pass", None)
    assert "checkpoints" in [each.check for each in report.skipped]
