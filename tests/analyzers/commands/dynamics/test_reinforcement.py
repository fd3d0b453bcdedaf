"""Reinforcement learning and preference training: collapses, runs with no signal, and their sound twins."""

import math

import numpy as np
import pytest
from training_logs import rows_of, series
from training_runs import states, trainer_run, write_jsonl

import tfdebug
from tfdebug.analyzers.commands.dynamics.reinforcement.shifts import find_shift

from support import cli, only, problems

STEPS = np.arange(1, 401)
NOISE = np.random.default_rng(0).normal(0, 1, (8, len(STEPS)))
ZEROS = np.zeros(len(STEPS))

TRL = {
    "reward": "reward",
    "entropy": "entropy",
    "kl": "kl",
    "clip": "clip_ratio/region_mean",
    "length": "completions/mean_length",
    "truncated": "completions/clipped_ratio",
    "gap": "sampling/sampling_logp_difference/mean",
    "loss": "loss",
}
VERL = {
    "reward": "critic/score/mean",
    "entropy": "actor/entropy",
    "kl": "actor/kl_loss",
    "clip": "actor/pg_clipfrac",
    "length": "response_length/mean",
    "truncated": "response_length/clip_ratio",
    "gap": "training/rollout_probs_diff_mean",
    "loss": "actor/pg_loss",
}
OPENRLHF = {
    "reward": "train/reward",
    "entropy": "train/entropy_loss",
    "kl": "train/kl",
    "clip": "train/ppo_clip_ratio",
    "length": "train/response_length",
    "truncated": "train/truncated",
    "gap": "train/vllm_kl",
    "loss": "train/policy_loss",
}
NAMES = {"trl": TRL, "trl's events": {key: f"train/{name}" for key, name in TRL.items()}, "verl": VERL}
NAMES["openrlhf"] = OPENRLHF


def towards(first, last, pace):
    return last + (first - last) * np.exp(-(STEPS - 1) / pace)


def moved(values, step, level, pace=3):
    """The values, which head for a level from a step on."""
    return level + (values - level) * np.exp(-np.maximum(STEPS - step + 1, 0) / pace)


SOUND = {
    "reward": towards(0.1, 0.7, 60) + 0.03 * NOISE[0],
    "entropy": towards(0.6, 0.3, 80) * np.exp(0.05 * NOISE[1]),
    "kl": towards(0, 0.15, 150) * np.exp(0.2 * NOISE[2]),
    "clip": 0.003 * np.exp(0.3 * NOISE[3]),
    "length": towards(200, 500, 150) * np.exp(0.05 * NOISE[4]),
    "truncated": towards(0.01, 0.1, 150) * np.exp(0.2 * NOISE[5]),
    "gap": 0.008 * np.exp(0.1 * NOISE[6]),
    "loss": 0.02 * NOISE[7],
}
SOUND_DPO = {
    "loss": towards(math.log(2), 0.4, 100) * np.exp(0.03 * NOISE[0]),
    "rewards/chosen": towards(0, -1.5, 100),
    "rewards/margins": towards(0, 1.2, 100) + 0.05 * NOISE[1],
    "rewards/accuracies": towards(0.5, 0.8, 50) + 0.03 * NOISE[2],
    "logps/chosen": towards(-200, -450, 100) * np.exp(0.1 * NOISE[3]),
    "logps/rejected": towards(-220, -650, 100) * np.exp(0.1 * NOISE[4]),
}


def policy_rows(names=TRL, **changes):
    return rows_of(**{names.get(key, key): values for key, values in (SOUND | changes).items()})


def policy(names=TRL, **changes):
    return tfdebug.dynamics(policy_rows(names, **changes))


def preference(**changes):
    return tfdebug.dynamics(rows_of(**SOUND_DPO | changes))


def onsets(finding):
    return {each["metric"]: each["step"] for each in finding.evidence["signals"]}


@pytest.mark.parametrize("names", NAMES.values(), ids=NAMES)
def test_the_signals_of_a_collapse_are_given_in_order(names):
    assert problems(policy(names)) == []
    moves = {"gap": (250, 0.2), "kl": (260, 5), "clip": (265, 0.3), "entropy": (270, 4), "length": (275, 2000)}
    moves |= {"truncated": (280, 1), "reward": (290, 0.45)}
    report = policy(names, **{key: moved(SOUND[key], *move) for key, move in moves.items()})
    found = only(report, "policy-collapse", "warning")
    assert list(onsets(found)) == [names[key] for key in moves]
    assert list(onsets(found).values()) == pytest.approx([step for step, _ in moves.values()], abs=2)
    assert (found.step, report.summary.headline) == (250, "The policy collapses at step 250: 1 warning.")
    assert found.message.startswith(f"First, at step 250, {names['gap']} rises")
    assert names["reward"] in found.message
    assert "rollout engine" in found.advice
    assert {curve.name for curve in report.curves} >= set(onsets(found))


@pytest.mark.parametrize(
    ("key", "level"),
    [("reward", 0.45), ("entropy", 0.01), ("entropy", 4), ("kl", 5), ("clip", 0.3), ("length", 5), ("gap", 0.2)],
)
def test_one_signal_alone_is_no_collapse(key, level):
    assert problems(policy(**{key: moved(SOUND[key], 250, level)})) == []


def test_answers_that_turn_empty_are_damage_unless_the_reward_gains_by_it():
    changes = {"length": moved(SOUND["length"], 250, 3), "kl": moved(SOUND["kl"], 250, 5)}
    assert only(policy(reward=0.1 + 0.03 * NOISE[0], **changes), "policy-collapse", "warning").step == 250
    assert problems(policy(reward=moved(SOUND["reward"], 250, 0.95), **changes)) == []


def test_an_early_move_that_the_reward_asked_for_is_not_the_onset_of_a_later_collapse():
    report = policy(**COLLAPSED, truncated=towards(0.1, 0.95, 20))
    assert min(finding.step for finding in report.findings) == 250


def test_an_evaluation_that_falls_under_a_rising_reward_is_damage():
    changes = {"val-core/gsm8k/reward/mean@1": moved(SOUND["reward"], 250, 0.1), "kl": moved(SOUND["kl"], 240, 5)}
    assert only(policy(VERL, **changes), "policy-collapse", "warning").step == 240


def locking(pace, reward=1.0):
    """A policy that loses all its entropy, with no gradient once it has."""
    left = np.where(5 * pace > STEPS, towards(1, 0, pace), 0)
    return {
        "reward": reward - 0.7 * left,
        "entropy": 0.02 + 2 * left,
        "frac_reward_zero_std": 1 - left,
        "grad_norm": left,
        "loss": SOUND["loss"] * left,
    }


@pytest.mark.parametrize("groups", ["frac_reward_zero_std", "reward_std", "group_reward_std", "critic/advantages/max"])
def test_a_policy_that_locks_in_at_once_has_collapsed_and_one_that_solves_its_task_has_not(groups):
    def run(pace):
        columns = locking(pace)
        equal = columns.pop("frac_reward_zero_std")
        return policy(**columns, **{groups: equal if groups.startswith("frac") else 1 - equal})

    found = only(run(pace=3), "policy-collapse", "warning")
    assert (found.step, set(onsets(found))) == (2, {"entropy", groups})
    assert problems(run(pace=40)) == []


def test_a_lock_in_counts_although_the_entropy_drifts_back():
    columns = locking(2)
    columns["entropy"] = moved(columns["entropy"], 30, 1, pace=50)
    assert only(policy(**columns), "policy-collapse", "warning").step == 2


def test_entropy_may_go_at_once_when_the_task_is_all_but_solved():
    entropy = moved(ZEROS + 1, 100, 0.02)
    columns = {"reward": np.minimum(0.3 + STEPS / 150, 1), "entropy": entropy, "frac_reward_zero_std": 1 - entropy}
    assert problems(policy(**columns)) == []


def test_a_collapse_dates_from_a_fall_that_the_reward_came_part_way_back_from():
    reward = np.select([STEPS < 150, STEPS < 260], [0.7, 0.1], 0.6) + 0.1 * NOISE[0]
    entropy = moved(ZEROS + 1, 260, 0.02)
    found = only(policy(reward=reward, entropy=entropy, frac_reward_zero_std=1 - entropy), "policy-collapse", "warning")
    assert found.step == 150


def test_a_policy_that_locks_in_slowly_with_prompts_unsolved_has_collapsed():
    columns = locking(40) | {"reward": np.clip(towards(0.3, 0.5, 40) + 0.2 * NOISE[0], 0, 1)}
    assert 40 < only(policy(**columns), "policy-collapse", "warning").step < 100


def test_gradients_that_stop_short_of_a_solution_are_still_found():
    norm = np.where(STEPS < 300, 1.0, 0)
    assert only(policy(reward=0.4 + 0.1 * NOISE[0], grad_norm=norm), "no-gradient", "warning").step == 300


COLLAPSED = {
    "entropy": moved(SOUND["entropy"], 250, 0.005),
    "reward": moved(SOUND["reward"], 270, 0),
    "grad_norm": np.where(STEPS < 290, np.exp(0.1 * NOISE[0]), 0),
}


def test_a_reward_that_collapses_is_an_error_that_names_what_came_first():
    report = policy(**COLLAPSED)
    assert (report.verdict, {f.rule for f in report.findings} - {"policy-collapse"}) == ("fail", {"reward-collapse"})
    assert sum("entropy falls" in finding.message for finding in report.findings) == 1
    found = only(tfdebug.dynamics(policy_rows(**COLLAPSED), ignore="policy-collapse"), "reward-collapse", "error")
    assert (found.step, onsets(found)) == (250, {"entropy": 250, "reward": 270})


@pytest.mark.parametrize("names", [TRL, VERL], ids=["trl", "verl"])
def test_a_jump_in_the_rate_is_named_once(names):
    rows = policy_rows(names, **COLLAPSED, lr=np.where(STEPS < 247, 1e-6, 1e-4))
    found = only(tfdebug.dynamics(rows, ignore="reward-collapse"), "policy-collapse", "warning")
    assert (found.step, "jumped from 1e-06 to 0.0001 at step 247" in found.message) == (247, True)


@pytest.mark.parametrize("names", [TRL, VERL], ids=["trl", "verl"])
def test_a_run_resumes_from_before_the_first_signal(tmp_path, names):
    rows = policy_rows(names, **COLLAPSED)
    report = tfdebug.run(trainer_run(tmp_path, rows))
    assert [(f.rule, f.follows) for f in report.findings] == [
        ("policy-collapse", None),
        ("reward-collapse", "policy-collapse"),
    ]
    before = max((each for each in report.checkpoints if each.step < 250), key=lambda each: each.step)
    assert report.last_good_checkpoint == before.name
    assert before.name in report.findings[0].advice
    assert set(states(report)) == {"good", "after-fault"}


def test_the_reward_has_the_main_chart_and_each_signal_is_marked_at_its_onset(tmp_path):
    write_jsonl(log := tmp_path / "log.jsonl", policy_rows(**COLLAPSED))
    out = cli("dynamics", log).out
    assert out.index("\nReward\n") < out.index("\nLoss\n")
    assert "Clipped" not in out
    assert "-collapse at 250" in out.partition("\nEntropy")[2].partition("\nKL")[0]


@pytest.mark.parametrize("seed", range(10))
def test_noise_is_no_collapse(seed):
    random = np.random.default_rng(seed)
    for count in (8, 30, 400):
        sparse = random.binomial(1, 0.5, count) * 1.0
        rare = np.append(1, random.binomial(1, 0.05, count - 1)) * 1.0
        smoothed = np.convolve(random.normal(10, 20, count + 19), np.ones(20) / 20, "valid")
        for reward in (sparse, rare, smoothed + 20):
            rows = rows_of(reward=reward, kl=random.lognormal(-3, 1.5, count), frac_reward_zero_std=sparse[::-1])
            assert problems(tfdebug.dynamics(rows)) == []


def test_a_collapse_that_the_run_came_back_from_is_none():
    dip = np.where((STEPS > 200) & (STEPS < 260), 0.02, 1)
    assert problems(policy(reward=SOUND["reward"] * dip, entropy=SOUND["entropy"] * dip)) == []


def test_the_onset_is_where_a_drift_turns_into_a_leap():
    drift = np.linspace(0, 0.4, len(STEPS)) + 0.02 * NOISE[0]
    assert find_shift(series("x", moved(drift, 300, 1)), 1).step == 300
    assert find_shift(series("x", drift), 1).step < 60
    assert find_shift(series("x", drift), -1) is None


def test_preference_training_is_told_by_its_margin():
    report = preference()
    assert problems(report) == []
    assert report.summary.headline.startswith("The margin rises from")
    assert "80% of the last pairs" in report.summary.headline
    assert {curve.kind for curve in report.curves} >= {"margin", "log_probability"}
    rows = rows_of(loss=SOUND_DPO["loss"], chosen_reward=-STEPS / 400, reject_reward=-STEPS / 200)
    assert tfdebug.dynamics(rows).summary.headline.startswith("The margin rises")


def test_chosen_answers_that_become_unlikely_are_a_collapse():
    changes = {name: moved(SOUND_DPO[name], 200, -5000, pace=30) for name in ("logps/chosen", "logps/rejected")}
    found = only(preference(**changes), "policy-collapse", "warning")
    assert (195 <= found.step <= 205, "logps/chosen falls" in found.message, "beta" in found.advice) == (True,) * 3
    assert problems(preference(**{"logps/rejected": changes["logps/rejected"]})) == []
    assert ("divergence", "error") in problems(preference(**changes, loss=moved(SOUND_DPO["loss"], 200, 9)))


def test_a_reward_models_mean_reward_may_drift():
    rows = rows_of(loss=SOUND_DPO["loss"], mean_reward=towards(1, -2, 100), margin=towards(0, 1, 100))
    report = tfdebug.dynamics(rows)
    assert (problems(report), report.summary.headline[:14]) == ([], "The loss falls")


@pytest.mark.parametrize(
    ("reward", "equal", "says"),
    [
        (ZEROS, ZEROS + 1, "is 0 at every step"),
        (np.where(STEPS % 150, 0, 0.03), np.where(STEPS % 150, 1, 0.75), "for nearly all completions"),
        (0.5 + 0.1 * NOISE[0], ZEROS + 1, "only from prompt to prompt"),
    ],
)
def test_a_reward_that_never_varies_teaches_nothing(reward, equal, says):
    report = tfdebug.dynamics(rows_of(loss=ZEROS, grad_norm=ZEROS, reward=reward, frac_reward_zero_std=equal))
    assert says in only(report, "not-learning", "error").message


def test_a_part_of_the_reward_that_never_fires_gets_a_remark():
    report = policy(**{"rewards/correct/mean": ZEROS, "rewards/format/mean": SOUND["reward"]})
    assert problems(report) == []
    assert report.summary.remarks == ["nothing is learned from rewards/correct/mean, which never varies"]


def test_a_constant_mean_reward_may_be_sound():
    assert problems(tfdebug.dynamics(rows_of(reward=ZEROS, reward_std=ZEROS + 1))) == []
    assert problems(tfdebug.dynamics(rows_of(reward=ZEROS)[:8])) == []
    assert problems(tfdebug.dynamics(rows_of(reward=ZEROS + 1)[200:])) == []


def test_preference_training_with_no_margin_learns_nothing():
    def run(margin, **columns):
        return tfdebug.dynamics(rows_of(loss=np.log1p(np.exp(-margin)), **{"rewards/margins": margin}, **columns))

    assert "ln 2" in only(run(ZEROS), "not-learning", "error").message
    assert "margins" in only(run(0.01 * NOISE[0]), "not-learning", "warning").message
    only(run(0.01 * NOISE[0], lr=np.linspace(1e-6, 0, len(STEPS))), "not-learning", "error")
    assert problems(run(0.01 * NOISE[0] + STEPS / 4000)) == []


def test_runs_are_compared_on_their_rewards_and_never_on_a_policys_loss():
    report = tfdebug.dynamics(policy_rows(loss=SOUND["loss"] + 5), against=policy_rows())
    assert (problems(report), [change.metric for change in report.against]) == ([], ["reward"])
    assert {curve.kind for curve in report.curves} & {"other_loss", "other_reward"} == {"other_reward"}
    worse = tfdebug.dynamics(policy_rows(reward=0.8 * SOUND["reward"]), against=policy_rows())
    assert "tfdebug run DIR --against OTHER" in only(worse, "regression", "error").advice


def test_one_part_of_a_reward_may_be_traded_for_another():
    ours, theirs = (policy_rows(**{"rewards/format/mean": share * SOUND["reward"]}) for share in (0.2, 0.5))
    report = tfdebug.dynamics(ours, against=theirs)
    assert (problems(report), [change.is_worse for change in report.against]) == ([], [False, True])


def test_preference_runs_are_compared_on_the_pairs_that_they_rank_right():
    sound = rows_of(**SOUND_DPO, chosen_reward=ZEROS)
    bolder = SOUND_DPO | {"loss": SOUND_DPO["loss"] / 2, "rewards/margins": 5 * SOUND_DPO["rewards/margins"]}
    report = tfdebug.dynamics(sound, against=rows_of(**bolder, chosen_reward=ZEROS + 1))
    assert (problems(report), [change.metric for change in report.against]) == ([], ["rewards/accuracies"])
    better = SOUND_DPO | {"rewards/accuracies": SOUND_DPO["rewards/accuracies"] + 0.1}
    only(tfdebug.dynamics(sound, against=rows_of(**better)), "regression", "error")
