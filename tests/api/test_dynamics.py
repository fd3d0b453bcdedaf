import json
from pathlib import Path

import numpy as np
import pytest
from training_logs import cosine, falling, norms, rows_of, warmed

import tfdebug
from tfdebug import TrainingDynamicsAnalyzer, TrainingDynamicsConfig, TrainingMetrics

from support import only


def analyzer_of(losses, **settings):
    analyzer = TrainingDynamicsAnalyzer(TrainingDynamicsConfig(**settings))
    for step, (loss, rate, norm) in enumerate(zip(losses, warmed(cosine), norms(), strict=False), 1):
        analyzer.record_metrics(
            TrainingMetrics(
                epoch=step // 100, step=step, train_loss=loss, learning_rate=rate, batch_size=32, gradient_norm=norm
            )
        )
    return analyzer


def test_rows_and_a_file_give_the_same_findings():
    loss = falling()
    loss[200] = 9
    Path("log.jsonl").write_text("\n".join(map(json.dumps, rows_of(loss=loss))))
    report = tfdebug.dynamics(rows_of(loss=loss), fail_on="warning")
    assert (only(report, "loss-spike", "warning").step, report.exit_code) == (201, 1)
    assert tfdebug.dynamics(Path("log.jsonl")).findings == report.findings


@pytest.mark.parametrize("source", [[], {"loss": 1.0}, "nowhere.csv"])
def test_what_is_no_log_is_an_error(source):
    with pytest.raises(tfdebug.TfdebugError):
        tfdebug.dynamics(source)


def test_runs_that_share_no_steps_cannot_be_compared():
    with pytest.raises(tfdebug.TfdebugError, match="same steps"):
        tfdebug.dynamics(rows_of(loss=falling())[:100], against=rows_of(loss=falling())[200:])


def test_the_analyzers_figures():
    loss = falling()
    result = analyzer_of(loss).analyze()
    curve = result.loss_curve_analysis
    assert (curve.trend, curve.best_loss, curve.current_loss) == ("decreasing", loss.min(), loss[-1])
    assert curve.epochs_since_improvement == 399 - loss.argmin()
    assert curve.moving_averages.medium_term == pytest.approx(loss[-20:].mean())
    assert curve.loss_statistics.percentile_75 == pytest.approx(np.percentile(loss, 75))
    assert result.learning_rate_analysis.lr_schedule_type == "cosine"
    assert result.batch_size_analysis.gradient_noise_level == pytest.approx(norms().std() / norms().mean())
    assert result.convergence_analysis.convergence_status == "converged"
    assert result.plateau_analysis.plateau_level == pytest.approx(2, rel=0.02)
    assert result.training_summary.total_epochs == 4


def test_a_cleared_analyzer_is_not_healthy():
    analyzer = analyzer_of(falling())
    analyzer.clear()
    result = analyzer.generate_report()
    assert (result.loss_curve_analysis, result.report.verdict) == (None, "incomplete")
    assert analyzer.get_training_summary().metrics_collected == 0


@pytest.mark.parametrize(
    ("setting", "value"),
    [(name, False) for name in TrainingDynamicsConfig.__struct_fields__ if name.startswith("enable")]
    + [("moving_average_window", 3), ("convergence_tolerance", 0.5), ("plateau_threshold", 0.5)]
    + [("min_epochs_for_convergence", 500), ("max_history_length", 50)],
)
def test_every_setting_has_an_effect(setting, value):
    loss = np.linspace(3, 2, 400)
    assert analyzer_of(loss, **{setting: value}).analyze() != analyzer_of(loss).analyze()
