"""Logs without a single training loss, the metrics that are charted, and numbers that were rounded."""

import numpy as np
import pytest
from training_logs import falling, rows_of

import tfdebug

from support import cli, only, problems

STEPS = 400
LOSS = falling(STEPS)
NOISE = np.random.default_rng(0).normal(0, 1, (3, STEPS))
REWARD = 0.8 * (1 - np.exp(-np.arange(STEPS) / 80)) + 0.05 * NOISE[0]


def judge(options=None, **columns):
    return tfdebug.dynamics(rows_of(**columns), **(options or {}))


def rules(report):
    return [finding.rule for finding in report.findings]


@pytest.mark.parametrize(
    ("names", "judged"),
    [
        (["loss_metrics/global_max_loss", "loss_metrics/global_avg_loss"], "loss_metrics/global_avg_loss"),
        (["box_loss", "cls_loss"], "box_loss + cls_loss"),
        (["ce_loss", "ce_loss_ema"], "ce_loss"),
        (["aux_loss", "total_train_loss"], "total_train_loss"),
        (["d_loss", "g_loss"], "g_loss"),
        (["D_real", "G_GAN"], "G_GAN"),
        (["val_loss", "val_score"], "val_loss"),
        (["ppl", "nll"], "nll"),
        (["actor/pg_loss", "critic/vf_loss", "critic/score/max", "critic/score/mean"], "critic/score/mean"),
        (["lm loss vs samples", "lm loss"], "lm loss"),
        (["loss", "score"], "loss"),
        (["value_loss", "score"], "value_loss"),
        (["mse_loss", "l_rate", "d_a", "g_l"], "mse_loss"),
        (["loss_2d", "loss_g"], "loss_2d + loss_g"),
    ],
)
def test_the_curve_that_is_judged(names, judged):
    summary = judge(**dict.fromkeys(names, LOSS)).summary
    assert (summary.judged_metric, summary.first_step, summary.last_step) == (judged, 1, STEPS)


def test_parts_are_added_up_and_a_nan_is_named_by_its_part():
    parts = {"train/box_loss": LOSS, "train/cls_loss": 2 * LOSS, "val/box_loss": LOSS, "val/cls_loss": LOSS}
    report = judge(**parts)
    assert (report.summary.best_loss, report.summary.best_eval_loss) == pytest.approx((3 * LOSS.min(), 2 * LOSS.min()))
    assert problems(report) == []
    broken = only(
        judge(**parts | {"train/cls_loss": np.where(np.arange(STEPS) < 99, LOSS, np.nan)}), "non-finite", "error"
    )
    assert (broken.step, broken.facts.metric) == (100, "train/cls_loss")


def test_a_generators_rising_loss_is_no_divergence():
    assert problems(judge(g_loss=LOSS[::-1], d_loss=LOSS)) == []
    only(judge(loss=LOSS[::-1]), "divergence", "error")


def test_a_loss_that_measures_no_progress_may_not_run_away_and_is_not_compared():
    runaway = LOSS * np.exp(np.maximum(np.arange(STEPS) - 300, 0) / 4)
    only(judge(g_loss=runaway, d_loss=LOSS), "divergence", "error")
    only(judge(reward=REWARD, policy_loss=LOSS, value_loss=runaway), "divergence", "error")
    assert problems(judge(reward=REWARD, policy_loss=LOSS, value_loss=np.linspace(0.01, 500, STEPS))) == []
    assert problems(judge({"against": rows_of(g_loss=LOSS, d_loss=LOSS)}, g_loss=2 * LOSS, d_loss=LOSS)) == []


def test_halvings_at_uneven_intervals_are_a_schedule():
    rate = np.repeat(0.1 / 2.0 ** np.arange(8), [100, 100, 100, 10, 40, 20, 20, 10])
    assert problems(judge(loss=LOSS, lr=rate)) == []


def test_an_evaluation_loss_alone_is_judged():
    assert judge(val_loss=LOSS).summary.headline.startswith("The evaluation loss falls")
    only(judge(val_loss=LOSS[::-1]), "divergence", "error")


@pytest.mark.parametrize("offset", [0, -1])
def test_a_reward_alone_is_judged_and_is_no_loss(offset):
    report = judge(reward=REWARD + offset)
    assert (report.verdict, report.summary.trend, report.summary.loss_metric) == ("pass", "increasing", None)
    assert (report.summary.best_loss, report.summary.headline[:16]) == (None, "The reward rises")
    collapsed = np.where(np.arange(STEPS) < 300, REWARD, 0.05 * NOISE[1]) + offset
    assert only(judge(reward=collapsed), "reward-collapse", "error").step == 301
    assert judge(reward=0.1 + NOISE[1]).verdict == "pass"
    assert judge(reward=REWARD[:3]).verdict == "incomplete"


def test_metrics_with_a_role_are_charted_and_others_on_request(tmp_path):
    columns = dict.fromkeys(["loss", "reward", "reward_std", "kl", "entropy", "val_acc", "eval_f1", "tokens"], LOSS)
    roles = {
        "loss": "loss",
        "reward": "reward",
        "kl": "kl",
        "entropy": "entropy",
        "val_acc": "accuracy",
        "eval_f1": "score",
    }
    report = judge(**columns)
    assert ({curve.name: curve.kind for curve in report.curves}, report.summary.metrics) == (roles, list(columns))
    assert {curve.name for curve in judge({"metric": "Tok*"}, **columns).curves} == {*roles, "tokens"}
    assert {curve.name for curve in judge({"all": True}, **columns).curves} == set(columns)
    with pytest.raises(tfdebug.TfdebugError, match="'speed' matches none of 'loss', "):
        judge({"metric": "speed"}, **columns)
    (log := tmp_path / "train.log").write_text("".join(f"step {s} loss {x} mfu {x}\n" for s, x in enumerate(LOSS)))
    for command, source in (("dynamics", log), ("run", tmp_path)):
        assert "\nmfu\n" not in cli(command, source).out
        assert "\nmfu\n" in cli(command, source, "--metric", "mfu").out
    assert ">mfu<" in cli("dynamics", log, "--all", "--format", "html").out


@pytest.mark.parametrize(
    "rate",
    [
        np.repeat([2e-4, 2e-5, 2e-6], [280, 80, 40]),
        np.append(np.linspace(0, 6e-5, 40), np.linspace(6e-5, 0, 360)),
        3e-5 * (1 + np.cos(np.linspace(0, np.pi, STEPS))),
        np.full(STEPS, 2e-6),
    ],
    ids=["step", "linear", "cosine", "constant"],
)
def test_a_rounded_rate_is_neither_zero_nor_broken(rate):
    assert problems(judge(loss=LOSS, lr=rate.round(5))) == []


@pytest.mark.parametrize(
    "rate",
    [np.repeat([1e-4, 0], [300, 100]), np.maximum(3e-3 - 1e-5 * np.arange(STEPS), 0).round(5), np.zeros(STEPS)],
    ids=["constant", "linear", "never above"],
)
def test_a_rate_that_is_really_zero_is_still_found(rate):
    only(judge(loss=2 + 0.02 * NOISE[0], lr=rate), "lr-zero", "warning")


def test_a_rounded_loss_does_not_spike_by_its_last_digit():
    loss = np.full(STEPS, 0.002)
    loss[:40], loss[200:203] = 0.003, 0.004
    loss[100] = 0.001
    assert problems(judge(loss=loss)) == []
    loss[200:203] = 0.02
    only(judge(loss=loss), "loss-spike", "warning")


def test_the_headline_gives_the_level_of_a_noisy_curve():
    loss = np.exp(0.3 * NOISE[0, :40])
    loss[-2:] = 0.55
    assert f"stays at about {np.median(loss):.3g}:" in judge(loss=loss).summary.headline


def test_a_smoothed_loss_that_starts_low_does_not_diverge():
    level = np.linspace(2.4, 1.35, STEPS)
    assert problems(judge(loss=level - 1.1 * 0.6 ** np.arange(STEPS))) == []
    only(judge(loss=level + 3 - 4.1 * 0.6 ** np.arange(STEPS)), "divergence", "error")


def test_a_plateau_is_a_stall_at_a_high_rate_in_which_nothing_improves():
    flat = np.append(np.linspace(4, 2, 100), np.full(300, 2.0)) * (1 + 0.02 * NOISE[0])
    high, annealed = np.full(STEPS, 1e-3), 1e-3 * np.exp(-np.arange(STEPS) / 100)
    assert rules(judge(loss=flat, lr=high)) == ["plateau"]
    assert rules(judge(loss=flat, lr=annealed)) == []
    assert rules(judge(loss=flat, lr=high, val_loss=np.linspace(1.9, 1.5, STEPS))) == []
    assert rules(judge(loss=flat, lr=high, accuracy=np.linspace(0.5, 0.6, STEPS))) == []
    assert "plateau" not in rules(judge(loss=flat * np.exp(0.4 * NOISE[1]), lr=high))
