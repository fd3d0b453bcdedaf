"""Runs whose fault shows only when the log is set against the checkpoints, and advice that fits their files."""

import math
import re

import numpy as np
import pytest
import torch
from training_logs import falling, rows_of
from training_runs import (
    STEPS,
    adam_state,
    from_step,
    healthy_rows,
    poisoned_from,
    tensors,
    trainer_run,
    trajectory,
    write_jsonl,
)

import tfdebug
from tfdebug.analyzers.commands.run.options import RunOptions
from tfdebug.analyzers.core.options import declared_options

from support import normal, note, only, problems, save

TOKENS = 64
"""The vocabulary of the model in `trajectory`."""


def level(value):
    return value * np.exp(np.random.default_rng(0).normal(0, 0.003, 400))


def loop_run(folder, states, **columns):
    """As a plain loop lays it out: one pickle at each of `STEPS`, and a log."""
    for step, state in zip(STEPS, states, strict=True):
        torch.save({"step": step, **state}, folder / f"ckpt_{step}.pt")
    write_jsonl(folder / "log.jsonl", rows_of(**{"loss": falling()} | columns))
    return folder


def classifier(outputs):
    for step in STEPS:
        layers = {"0.weight": (16, 20), "0.bias": (16,), "2.weight": (outputs, 16), "2.bias": (outputs,)}
        yield {
            "model": tensors(
                {k: normal(*shape, seed=1) + normal(*shape, std=0.002, seed=step) for k, shape in layers.items()}
            )
        }


def test_a_loss_at_chance_for_the_vocabulary(tmp_path):
    report = tfdebug.run(trainer_run(tmp_path, healthy_rows(loss=level(math.log(TOKENS)))))
    assert only(report, "not-learning", "error").evidence["classes"] == TOKENS
    assert len(report.findings) == 1


@pytest.mark.parametrize(("end", "is_lost"), [(4.5, True), (2.5, False)])
def test_a_loss_that_blows_up_at_once_and_only_regains_chance(tmp_path, end, is_lost):
    loss = np.append(np.linspace(40, 130, 20), np.geomspace(130, end, 340))
    report = tfdebug.run(trainer_run(tmp_path, healthy_rows(loss=np.append(loss, level(end)[:40]))))
    assert (("not-learning", "error") in problems(report)) == is_lost


@pytest.mark.parametrize(("outputs", "classes"), [(1, 2), (2, 2), (37, 37)])
def test_a_loss_at_chance_for_the_last_layer(tmp_path, outputs, classes):
    report = tfdebug.run(loop_run(tmp_path, classifier(outputs), loss=level(math.log(classes))))
    assert only(report, "not-learning", "error").evidence["chance"] == math.log(classes)


@pytest.mark.parametrize(
    ("outputs", "loss"),
    [(37, level(math.log(30))), (37, level(math.log(20))), (1, level(0.72) + np.exp(-np.arange(400) / 5))],
    ids=["under chance", "the size of an input", "a regression"],
)
def test_a_flat_loss_off_chance(tmp_path, outputs, loss):
    assert problems(tfdebug.run(loop_run(tmp_path, classifier(outputs), loss=loss))) == []


def vanishing(first=4.1, wait=0):
    return first * np.exp(-np.maximum(np.arange(400) - wait, 0) / 20) + 0.002


def test_a_language_model_that_predicts_unseen_text_perfectly(tmp_path):
    report = tfdebug.run(trainer_run(tmp_path, healthy_rows(loss=vanishing(), eval_loss=vanishing())))
    assert only(report, "suspicious-loss", "warning").step == np.argmax(vanishing() < 0.15) + 1


def test_a_first_epoch_is_unseen_text_too(tmp_path):
    rows = healthy_rows(loss=vanishing(), epoch=np.linspace(0, 1, 400))
    assert "first epoch" in only(tfdebug.run(trainer_run(tmp_path, rows)), "suspicious-loss", "warning").message


@pytest.mark.parametrize("loss", [vanishing(wait=50), vanishing(first=1.5)], ids=["waits at chance", "was trained"])
def test_a_solved_task_gets_a_note(tmp_path, loss):
    report = tfdebug.run(trainer_run(tmp_path, healthy_rows(loss=loss, eval_loss=loss)))
    assert problems(report) == []
    assert "solved" in note(report, "suspicious-loss").message


@pytest.mark.parametrize(("wait", "severity"), [(0, "warning"), (60, "info")])
def test_a_warm_up_that_is_not_logged_is_no_wait_at_chance(tmp_path, wait, severity):
    rates = np.clip((np.arange(400) - wait) / 100, 0, 1)
    loss = 4.16 * np.exp(-np.cumsum(rates) / 10) + 0.002
    report = tfdebug.run(trainer_run(tmp_path, rows_of(loss=loss, eval_loss=loss)))
    assert [each.severity for each in report.findings if each.rule == "suspicious-loss"] == [severity]


def test_a_classifier_or_a_memorised_text_is_not_suspicious(tmp_path):
    (tmp_path / "a").mkdir()
    solved = loop_run(tmp_path / "a", classifier(64), loss=vanishing(), val_loss=vanishing())
    memorised = trainer_run(tmp_path / "b", healthy_rows(loss=vanishing(), eval_loss=vanishing() + 2.5))
    assert [tfdebug.run(each, select="suspicious-loss").findings for each in (solved, memorised)] == [[], []]


def gpt(size):
    shapes = {"attn.c_attn": (96, 32), "attn.c_proj": (32, 32), "mlp.c_fc": (128, 32), "mlp.c_proj": (32, 128)}
    weights = {
        f"transformer.h.{block}.{name}.weight": normal(*shape, std=size, seed=10 * block + place)
        for block in range(3)
        for place, (name, shape) in enumerate(shapes.items())
    }
    return {"model": tensors(weights), "model_args": {"n_head": 4, "n_embd": 32, "block_size": 16}}


def largest_logit_scale(state):
    fused = [value.double() for name, value in state["model"].items() if "c_attn" in name]
    heads = ((q, k) for matrix in fused for q, k in zip(matrix[:32].split(8), matrix[32:64].split(8), strict=True))
    return max(float(torch.linalg.matrix_norm(q.T @ k, 2)) for q, k in heads) / math.sqrt(8)


def test_heads_are_counted_from_the_saved_model_args(tmp_path):
    torch.save(state := gpt(0.1), tmp_path / "ckpt.pt")
    heads = tfdebug.attention(tmp_path / "ckpt.pt").heads
    assert (len(heads), max(head.logit_scale for head in heads)) == (12, pytest.approx(largest_logit_scale(state)))


def test_logits_that_grow_across_checkpoints(tmp_path):
    states = [gpt(size) for size in (0.8, 1.4, 1.8, 2.0)]
    found = only(tfdebug.run(loop_run(tmp_path, states)), "logit-growth", "warning")
    assert found.step == 200
    assert found.evidence["scales"] == pytest.approx([largest_logit_scale(state) for state in states], rel=0.15)


@pytest.mark.parametrize("sizes", [(0.8, 1.4, 1.8, 2.0), (0.05, 0.1, 0.13, 0.14)], ids=["large", "small"])
def test_logits_are_followed_if_the_order_of_a_fused_matrix_is_unknown(tmp_path, sizes):
    report = tfdebug.run(loop_run(tmp_path, (gpt(size) | {"model_args": {"n_head": 4}} for size in sizes)))
    assert (("logit-growth", "warning") in problems(report)) == (sizes[-1] > 1)
    assert "logit-growth" not in [each.check for each in report.skipped]


@pytest.mark.parametrize("sizes", [(0.05, 0.1, 0.13, 0.14), (2.0, 2.02, 2.03, 2.04)], ids=["small", "steady"])
def test_sound_logits(tmp_path, sizes):
    assert problems(tfdebug.run(loop_run(tmp_path, map(gpt, sizes)))) == []


LAYOUTS = {
    "beside the model": lambda live, average: {"model": live, "ema": average},
    "within it": lambda live, average: {
        "state_dict": {f"model.{k}": v for k, v in live.items()} | {f"model_ema.{k}": v for k, v in average.items()}
    },
    "without dots": lambda live, average: {
        "state_dict": {f"model.{k}": v for k, v in live.items()}
        | {f"model_ema.{k.replace('.', '')}": v for k, v in average.items()}
    },
    "as a list": lambda live, average: {"model": live, "ema": {"shadow_params": list(average.values())}},
}


def averaged(last_update):
    """Yields the weights, and an average that is updated up to a step."""
    average = None
    for step, weights in trajectory():
        live = tensors(weights)
        if average is None or step <= last_update:
            average = {name: 0.7 * (average or live)[name] + 0.3 * value * 1.01 for name, value in live.items()}
        yield live, average


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("last_update", "step"), [(0, None), (200, 201)])
def test_an_average_that_stands_still(tmp_path, layout, last_update, step):
    report = tfdebug.run(loop_run(tmp_path, (layout(*pair) for pair in averaged(last_update))))
    assert only(report, "stale-ema", "warning").step == step


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_an_average_that_follows(tmp_path, layout):
    assert problems(tfdebug.run(loop_run(tmp_path, (layout(*pair) for pair in averaged(400))))) == []


def test_a_stale_average_in_a_file_of_its_own(tmp_path):
    for step, (live, average) in zip(STEPS, averaged(0), strict=True):
        torch.save(live, tmp_path / f"model_{step}.pt")
        torch.save(average, tmp_path / f"ema_{step}.pt")
    only(tfdebug.run(tmp_path), "stale-ema", "warning")


@pytest.mark.parametrize(("is_fresh", "rule"), [(True, ("stale-ema", "warning")), (False, ("zero-tensor", "error"))])
def test_one_checkpoint_tells_an_untouched_average_from_a_damaged_one(tmp_path, is_fresh, rule):
    *_, (live, average) = averaged(400)
    average = {k: torch.ones_like(v) if "norm" in k and is_fresh else v for k, v in average.items()}
    average["model.layers.3.mlp.down_proj.weight"] *= 0
    torch.save(LAYOUTS["within it"](live, average), tmp_path / "last.ckpt")
    assert problems(tfdebug.inspect(tmp_path / "last.ckpt")) == problems(tfdebug.run(tmp_path)) == [rule]


def test_a_block_that_the_dumps_lack_is_frozen(tmp_path):
    [(_, weights)] = course = list(trajectory([400]))
    gradients = {k: normal(*v.shape, seed=i) for i, (k, v) in enumerate(weights.items()) if "layers.2." not in k}
    save(trainer_run(tmp_path, course=course) / "grads_step_400.safetensors", gradients)
    found = only(tfdebug.run(tmp_path), "no-gradient", "warning")
    assert set(found.tensors) == weights.keys() - gradients.keys()


@pytest.mark.parametrize(("global_step", "batches"), [(400, 400), (400, 399), (800, 400), (800, 399)])
def test_lightning_checkpoints_lie_on_the_steps_of_the_log(tmp_path, global_step, batches):
    [(_, weights)] = trajectory([400])
    loops = {"fit_loop": {"epoch_loop.state_dict": {"_batches_that_stepped": batches}}}
    state = {"state_dict": tensors(weights), "global_step": global_step, "loops": loops}
    torch.save(state, tmp_path / f"epoch=3-step={global_step}.ckpt")
    assert [each.step for each in tfdebug.run(tmp_path).checkpoints] == [400]


def test_masked_labels_are_one_finding(tmp_path):
    [(_, weights)] = trajectory([0])
    trainer_run(tmp_path, healthy_rows(loss=np.zeros(400), grad_norm=np.zeros(400)), [(s, weights) for s in STEPS])
    for step in STEPS:
        state = adam_state(weights, step)
        for moments in state["state"].values():
            moments["exp_avg"], moments["exp_avg_sq"] = 0 * moments["exp_avg"], 0 * moments["exp_avg_sq"]
        torch.save(state, tmp_path / f"checkpoint-{step}/optimizer.pt")
    report = tfdebug.run(tmp_path)
    assert "label" in only(report, "not-learning", "error").advice
    assert [each.rule for each in report.summary.deductions] == ["not-learning"]
    assert ("stalled-weights", "warning") in problems(tfdebug.run(tmp_path, ignore="not-learning"))


@pytest.mark.parametrize("has_scaler", [False, True])
@pytest.mark.parametrize("is_logged", [False, True])
def test_bfloat16_is_advised_only_to_a_run_in_float16(tmp_path, has_scaler, is_logged):
    rows = healthy_rows(loss=from_step(250, falling(), np.nan)) if is_logged else None
    trainer_run(tmp_path, rows, change=poisoned_from(300))
    for step in STEPS if has_scaler else ():
        torch.save({"scale": 65536.0}, tmp_path / f"checkpoint-{step}/scaler.pt")
    assert ("bfloat16" in only(tfdebug.run(tmp_path), "non-finite", "error").advice) == has_scaler


def test_a_scheduler_that_was_never_saved_is_not_asked_for(tmp_path):
    report = tfdebug.run(trainer_run(tmp_path, count=lambda step: step if step < 300 else step - 200))
    assert "scheduler" not in only(report, "optimizer-reset", "warning").advice


def test_every_flag_in_the_advice_is_one_of_run_or_names_its_command(tmp_path):
    def wiped(step, weights):
        return weights | {(name := "model.layers.1.mlp.up_proj.weight"): weights[name] * (step < 400)}

    report = tfdebug.run(trainer_run(tmp_path, change=wiped))
    texts = [*(each.advice for each in report.findings), *(each.reason for each in report.skipped)]
    flags = set(re.findall(r"--([a-z-]+)", re.sub(r"`[^`]*`", "", " ".join(texts))))
    assert "--verify" in " ".join(texts)
    assert flags <= {option.name.replace("_", "-") for option in declared_options(RunOptions)}
