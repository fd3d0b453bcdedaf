import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from training_logs import falling, judged, log_of, norms, series

from tfdebug.analyzers.commands.dynamics.report import DynamicsReport
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.report import Policy

from support import note, only, problems


def remembering(count, memory, seed):
    """Noise of deviation 1 in which each point keeps a share of the one before."""
    shocks = np.random.default_rng(seed).normal(0, np.sqrt(1 - memory**2), count + 500)
    return np.convolve(shocks, memory ** np.arange(500))[500 : 500 + count]


NOISES = {
    "slight": lambda count, seed: 0.002 * remembering(count, 0, seed),
    "large": lambda count, seed: 0.5 * remembering(count, 0, seed),
    "slow": lambda count, seed: 0.08 * remembering(count, 0.9, seed),
    "heavy-tailed": lambda count, seed: np.random.default_rng(seed).laplace(0, 0.05, count),
}


@pytest.mark.parametrize("count", [12, 60, 400, 5000])
@pytest.mark.parametrize("kind", NOISES)
def test_noise_alone_is_no_fault(kind, count):
    """A heavy tail does throw up a lone outlier now and then, which no rule can tell from a bad batch."""
    runs = (falling(count, 0) * np.exp(NOISES[kind](count, seed)) for seed in range(10))
    alarms = [problem for run in runs for problem in problems(judged(run))]
    assert alarms == [] or (kind, alarms) == ("heavy-tailed", [("loss-spike", "warning")])


def test_spikes_that_recur_do_not_pass_for_noise():
    loss = falling(20_000)
    loss[::100] = 6
    assert only(judged(loss), "loss-spike", "warning").evidence["spikes"] > 150


def test_the_ragged_tail_of_a_loss_near_zero_is_noise():
    loss = 0.7 * np.exp(-np.arange(2000) / 100) + 0.002 * np.exp(remembering(2000, 0, 0))
    assert problems(judged(loss)) == []


def test_a_hard_batch_after_the_data_is_fitted_is_a_note():
    loss = 1.4 * np.exp(-np.arange(600) / 30) + 0.002 * falling(600)
    loss[400] = 0.6
    assert (note(judged(loss), "loss-spike").step, problems(judged(loss))) == (401, [])
    loss[500:508] = 0.6
    assert only(judged(loss), "loss-spike", "warning").step == 501


def test_one_hard_batch_on_a_noisy_curve_is_a_note_and_a_run_of_them_is_not():
    loss = falling(noise=0.045)
    loss[300] = 3.2
    assert (note(judged(loss), "loss-spike").step, problems(judged(loss))) == (301, [])
    loss[301:303] = 3.2
    assert only(judged(loss), "loss-spike", "warning").step == 301
    loss[300:303] = 5, 2, 2
    assert only(judged(loss), "loss-spike", "warning").step == 301


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_a_spike_is_one_finding_at_any_scale(scale):
    loss, norm = falling(), norms()
    loss[200:203] *= 2
    norm[200:206] *= 30
    report = judged(scale * loss, grad_norm=norm)
    assert only(report, "loss-spike", "warning").step == 201
    assert "gradient-spike" not in [finding.rule for finding in report.findings]


def test_the_same_height_is_noise_on_a_noisy_curve():
    loss = falling(noise=0.3)
    loss[200] = 4
    assert problems(judged(loss)) == []


def test_spikes_share_a_finding_and_survive_thinning():
    loss = falling(100_000)
    loss[[30_000, 77_776]] = 5
    report = judged(loss)
    assert only(report, "loss-spike", "warning").evidence["steps"] == [30_001, 77_777]
    curve = report.curves[0]
    assert len(curve.steps) < 1000
    assert {(30_001, 5), (77_777, 5), (report.summary.best_step, loss.min())} <= {
        *zip(curve.steps, curve.values, strict=True)
    }


def test_a_bad_last_batch_is_a_spike_and_not_a_divergence():
    loss = falling()
    loss[-1] = 9
    assert "still high" in only(judged(loss), "loss-spike", "warning").message


@pytest.mark.parametrize(("factor", "severity"), [(10, "error"), (1.5, "warning")])
def test_a_jump_that_lasts_is_a_divergence(factor, severity):
    loss = falling()
    loss[250:] *= factor
    report = judged(loss, evaluation=loss[9::10])
    assert only(report, "divergence", severity).step == 251
    assert report.summary.convergence == "diverged"


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize(("remainder", "rule"), [(1.14, "divergence"), (1.0, "loss-spike")])
def test_a_jump_is_a_divergence_if_its_old_level_never_returns(remainder, rule, every, seed):
    loss = falling(noise=0.02, seed=seed)
    loss[200:] *= remainder + 2 * np.exp(-np.arange(200) / 5)
    assert only(judged(loss[::every]), rule, "warning").step == 200 // every + 1


def test_a_slow_climb_is_a_divergence():
    loss = falling(2000)
    loss[1000:] *= np.linspace(1, 4, 1000)
    assert only(judged(loss), "divergence", "error").step == pytest.approx(1000, abs=30)


def test_a_late_divergence_in_a_long_run_is_seen():
    loss = falling(50_000)
    loss[-30:] = 40
    assert only(judged(loss), "divergence", "error").step == 49_971


def test_a_runaway_needs_few_points():
    assert only(judged([2, 1.5, 50, 900]), "divergence", "error").step == 3


def test_a_loss_near_zero_may_triple():
    loss = np.round(0.3 * np.exp(-np.arange(400) / 20) + 1e-4, 4)
    loss[300], loss[350:] = 0.0009, 0.0003
    assert problems(judged(loss)) == []


def test_a_negative_loss_is_judged_too():
    loss = falling() - 10
    assert problems(judged(loss)) == []
    loss[300] += 5
    assert only(judged(loss), "loss-spike", "warning").step == 301


@pytest.mark.parametrize(
    ("loss", "trend", "convergence"),
    [
        (falling(), "decreasing", "converged"),
        (falling(noise=0) * np.linspace(1, 0.3, 400), "decreasing", "improving"),
        (falling()[::-1], "increasing", "diverged"),
        (2 + 0.05 * remembering(400, 0, 1), "plateaued", "stalled"),
        (np.full(50, 0.693), "plateaued", "stalled"),
        (2 + 0.1 * np.sin(np.arange(400) / 6), "oscillating", "oscillating"),
        ([3.47, 2.81, 2.55, 2.42, 2.37], "decreasing", "unknown"),
        ([3, 2], "unknown", "unknown"),
    ],
)
def test_trend_and_convergence(loss, trend, convergence):
    summary = judged(loss).summary
    assert (summary.trend, summary.convergence, summary.best_loss) == (trend, convergence, min(loss))


def test_too_few_points_are_not_called_healthy():
    report = judged([3, 2])
    assert {"divergence", "loss-spike"} <= {skipped.check for skipped in report.skipped}
    assert report.summary.headline.startswith("Too few")
    assert (report.verdict, report.exit_code, report.summary.health_score) == ("incomplete", 2, None)
    assert (judged([3, 2, np.nan, np.nan]).verdict, judged([5, 4, 3, 2.5, 2]).verdict) == ("fail", "pass")


def test_a_plateau_is_a_note_with_its_steps():
    level = np.concatenate([np.linspace(6, 3, 100), np.full(200, 3), np.linspace(3, 1, 100)])
    found = note(judged(level * (1 + 0.01 * remembering(400, 0, 0))), "plateau")
    assert (found.step, found.evidence["last_step"]) == pytest.approx((100, 300), abs=21)
    assert judged(np.linspace(6, 1, 400)).findings == []


def test_overfitting_names_the_best_step():
    evaluation = 2 + 0.01 * (np.arange(20) - 7) ** 2
    assert only(judged(falling(), evaluation=evaluation), "overfitting", "warning").step == 160
    assert note(judged(falling(), evaluation=2 + (evaluation - 2) / 10), "overfitting").step == 160
    assert problems(judged(falling(), evaluation=falling(20, noise=0.05))) == []


def test_a_gradient_spike_alone_is_a_note():
    norm = norms()
    assert "gradient-spike" not in [finding.rule for finding in judged(falling(), grad_norm=norm).findings]
    norm[99] = 50
    assert note(judged(falling(), grad_norm=norm), "gradient-spike").step == 100


def test_a_batch_size_change_reports_the_noise():
    sizes = np.repeat([8.0, 128.0], 500)
    sizes[[99, 199]] = 3  # the ends of epochs
    report = judged(2 + remembering(1000, 0, 0) / np.sqrt(np.repeat([8, 128], 500)) / 2, batch_size=sizes)
    (change,) = report.summary.batch_changes
    assert note(report, "batch-size-change").step == 501
    assert change.noise_before / change.noise_after == pytest.approx(4, rel=0.2)
    assert problems(report) == []


class TestNonFinite:
    def test_a_nan_loss(self):
        loss = falling()
        loss[300:] = np.nan
        assert only(judged(loss), "non-finite", "error").step == 301

    @pytest.mark.parametrize("has_norm", [True, False])
    def test_the_trainers_zero_is_no_best_loss(self, has_norm):
        loss, norm = falling(), norms()
        loss[300:], norm[300:] = 0, np.nan
        report = judged(loss, **({"grad_norm": norm} if has_norm else {}))
        assert only(report, "non-finite", "error").step == 301
        assert report.summary.best_loss == loss[:300].min()

    def test_the_norm_may_fail_a_step_before_the_loss(self):
        loss, norm = falling(), norms()
        loss[301:], norm[300:] = 0, np.nan
        found = only(judged(loss, grad_norm=norm), "non-finite", "error")
        assert (found.step, "0.0 from step 302" in found.message) == (301, True)

    def test_a_scalers_search_and_overflows_are_sound(self):
        norm = norms()
        norm[:15], norm[[100, 101, 250, 399]] = np.nan, np.inf
        report = judged(falling(), grad_norm=norm, loss_scale=np.maximum(2.0 ** (31 - np.arange(400)), 2**16))
        assert (problems(report), report.summary.overflows) == ([], 19)

    @pytest.mark.parametrize(("column", "value"), [("grad_norm", np.inf), ("loss_scale", 1)])
    def test_overflow_at_every_step(self, column, value):
        values = np.full(400, 1024.0)
        values[300:] = value
        assert only(judged(falling(), **{column: values}), "non-finite", "error").step == 301

    def test_grpos_zero_loss_is_sound_while_gradients_flow(self):
        loss, norm = np.concatenate([np.zeros(100), np.linspace(0, 0.04, 300)]), norms()
        norm[50] = np.nan
        assert problems(judged(loss, grad_norm=norm)) == []
        norm[300:] = 0
        assert only(judged(loss, grad_norm=norm), "no-gradient", "warning").step == 301

    def test_a_divergence_that_ends_in_nan_is_one_finding_unless_that_is_ignored(self):
        loss = falling()
        loss[250:300], loss[300:] = np.geomspace(10, 1e30, 50), np.nan
        assert only(judged(loss), "non-finite", "error").evidence["diverged_at"] == 251
        assert only(judged(loss, gate=Gate(Policy(ignore=("non-finite",)))), "divergence", "error").step == 251


class TestAgainst:
    def test_a_worse_run_is_a_regression_and_a_better_one_is_not(self):
        worse = falling(seed=1) * np.where(np.arange(400) >= 200, 1.08, 1)
        report = judged(worse, against=log_of(falling()))
        assert only(report, "regression", "error").step == pytest.approx(200, abs=12)
        assert report.against[0].value == pytest.approx(worse[300:].mean())
        assert problems(judged(falling(), against=log_of(worse))) == []

    def test_slow_noise_is_not_a_regression(self):
        def run(seed):
            return falling(2000, 0) * np.exp(0.1 * remembering(2000, 0.95, seed))

        for seed in range(15):
            assert "regression" not in dict(problems(judged(run(seed), against=log_of(run(seed + 100))))), seed

    def test_each_metric_has_its_direction_and_steps_are_aligned(self):
        def run(accuracy, every):
            values = np.linspace(0, accuracy, 400)[every - 1 :: every]
            return {"metrics": [series("eval_accuracy", values, every), series("eval_runtime", 1 / values, every)]}

        report = judged(falling(), against=log_of(falling(), **run(0.9, 10)), **run(0.8, 25))
        assert only(report, "regression", "error").evidence["metrics"] == ["eval_accuracy"]
        assert problems(judged(falling(), against=log_of(falling(), **run(0.8, 10)), **run(0.9, 25))) == []

    def test_a_longer_run_is_cut_to_the_shared_steps(self):
        report = judged(falling()[:60], against=log_of(falling()))
        assert (problems(report), report.against[0].last_step) == ([], 60)


VALUES = st.lists(st.floats() | st.sampled_from([0.0, 1.0, 2.0]), min_size=1, max_size=60)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(VALUES, VALUES, VALUES)
def test_any_numbers_give_a_report_that_can_be_read_back(loss, second, third):
    columns = {"learning_rate": second, "grad_norm": third, "batch_size": second, "loss_scale": third}
    report = judged(
        loss, against=log_of(loss[::-1] if np.isfinite(loss).all() else loss), evaluation=third[: len(loss)], **columns
    )
    assert msgspec.json.decode(msgspec.json.encode(report), type=DynamicsReport).summary == report.summary
