"""The `TrainingDynamicsAnalyzer` of trustformers-debug."""

import math
from collections import deque

import numpy as np
from msgspec import Struct

from tfdebug._analyzer_classes import dynamics_results as results
from tfdebug.analyzers.commands.dynamics.analyze import judge_history
from tfdebug.analyzers.commands.dynamics.history import History
from tfdebug.analyzers.commands.dynamics.report import DynamicsSummary
from tfdebug.analyzers.commands.dynamics.trend import MIN_CHANGE, find_convergence, find_plateaus
from tfdebug.analyzers.compute.curve import Curve
from tfdebug.analyzers.compute.series import autocorrelation
from tfdebug.analyzers.core.gate import Gate
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs.load import log_from_rows
from tfdebug.loaders.training.logs.log import Log
from tfdebug.loaders.types import ROWS


class TrainingMetrics(Struct, kw_only=True):
    """One logged step."""

    step: int
    train_loss: float
    epoch: int | None = None
    learning_rate: float | None = None
    batch_size: int | None = None
    validation_loss: float | None = None
    gradient_norm: float | None = None
    accuracy: float | None = None
    timestamp: object = None
    """The caller's own note of the time. No analysis reads it, or `accuracy`."""


class TrainingDynamicsConfig(Struct, frozen=True, kw_only=True):
    """The settings of a `TrainingDynamicsAnalyzer`."""

    enable_loss_curve_analysis: bool = True
    enable_learning_rate_analysis: bool = True
    enable_batch_size_analysis: bool = True
    enable_convergence_detection: bool = True
    enable_plateau_identification: bool = True
    moving_average_window: int = 10
    convergence_tolerance: float = MIN_CHANGE
    """The relative change that counts as none at the end of the run, even if it is clear of the noise."""
    plateau_threshold: float = MIN_CHANGE
    """The relative change that counts as none on a plateau."""
    min_epochs_for_convergence: int = 20
    """How many records are needed to judge convergence. Under 20, the status is `unknown` whatever this says."""
    max_history_length: int | None = None
    """How many records are kept; by default, all."""

    def __post_init__(self) -> None:
        if self.moving_average_window < 1 or (self.max_history_length is not None and self.max_history_length < 1):
            raise TfdebugError("moving_average_window and max_history_length must be at least 1")


class TrainingDynamicsAnalyzer:
    """Collects metrics during a run, and judges them with the rules of `dynamics`."""

    def __init__(self, config: TrainingDynamicsConfig | None = None) -> None:
        self.config = config or TrainingDynamicsConfig()
        self._records: deque[TrainingMetrics] = deque(maxlen=self.config.max_history_length)
        self._gate = Gate()

    def record_metrics(self, metrics: TrainingMetrics) -> None:
        self._records.append(metrics)

    def clear(self) -> None:
        self._records.clear()

    def get_training_summary(self) -> results.TrainingStateSummary:
        """Returns the latest record's values, and the number of records."""
        if not self._records:
            return results.TrainingStateSummary(None, None, None, None, 0)
        last = self._records[-1]
        return results.TrainingStateSummary(
            total_epochs=last.epoch,
            total_steps=last.step,
            current_loss=last.train_loss,
            current_lr=last.learning_rate,
            metrics_collected=len(self._records),
        )

    def analyze(self) -> results.TrainingDynamicsReport:
        """Judges the records with the rules of `dynamics`, and describes their curves."""
        config = self.config
        history = History(self._log(), least_change=config.plateau_threshold)
        report = judge_history(history, [ROWS], self._gate)
        loss, summary = history.loss, report.summary
        return results.TrainingDynamicsReport(
            loss_curve_analysis=self._losses(loss, summary) if loss and config.enable_loss_curve_analysis else None,
            learning_rate_analysis=_rates(history) if config.enable_learning_rate_analysis else None,
            batch_size_analysis=_batches(history) if config.enable_batch_size_analysis else None,
            convergence_analysis=self._convergence(loss, summary) if config.enable_convergence_detection else None,
            plateau_analysis=_plateau(loss, summary) if loss and config.enable_plateau_identification else None,
            training_summary=self.get_training_summary(),
            recommendations=list(dict.fromkeys(finding.advice for finding in report.active_findings)),
            report=report,
        )

    def generate_report(self) -> results.TrainingDynamicsReport:
        """Returns the same as `analyze`."""
        return self.analyze()

    def _log(self) -> Log:
        return log_from_rows(map(_row, self._records))

    def _losses(self, loss: Curve, summary: DynamicsSummary) -> results.LossCurveAnalysis:
        values = loss.values
        first, last = float(values[0]), float(values[-1])
        mean = float(values.mean())
        best = float(values.min())
        moves = np.diff(values) if len(values) > 1 else np.zeros(1)
        low, median, high = np.quantile(values, (0.25, 0.5, 0.75)).tolist()

        def mean_of_last(windows: float) -> float:
            count = math.ceil(self.config.moving_average_window * windows)
            return float(values[-count:].mean())

        return results.LossCurveAnalysis(
            trend=summary.trend,
            smoothness=1 / (1 + float(np.abs(moves).mean()) / max(abs(mean), 1e-8)),
            volatility=float((moves / np.maximum(np.abs(values[: len(moves)]), 1e-8)).std()),
            improvement_rate=(first - last) / len(values),
            best_loss=best,
            current_loss=last,
            loss_reduction_percentage=100 * (first - last) / abs(first) if first else None,
            epochs_since_improvement=int(np.argmin(values[::-1])),
            moving_averages=results.MovingAverages(
                short_term=mean_of_last(0.5), medium_term=mean_of_last(2), long_term=mean_of_last(10)
            ),
            loss_statistics=results.LossStatistics(
                mean=mean,
                std=float(values.std()),
                min=best,
                max=float(values.max()),
                median=median,
                percentile_25=low,
                percentile_75=high,
                autocorrelation=autocorrelation(values),
            ),
        )

    def _convergence(self, loss: Curve | None, summary: DynamicsSummary) -> results.ConvergenceAnalysis:
        if summary.convergence in ("diverged", "stalled", "unknown") or loss is None:
            return results.ConvergenceAnalysis(summary.convergence)
        if len(loss) < self.config.min_epochs_for_convergence:
            return results.ConvergenceAnalysis("unknown")
        plateaus = find_plateaus(loss, self.config.convergence_tolerance)
        return results.ConvergenceAnalysis(find_convergence(loss, plateaus, summary.trend))


def _row(metrics: TrainingMetrics) -> dict[str, object]:
    stats = {
        "loss": metrics.train_loss,
        "eval_loss": metrics.validation_loss,
        "learning_rate": metrics.learning_rate,
        "grad_norm": metrics.gradient_norm,
        "batch_size": metrics.batch_size,
    }
    return {"step": int(metrics.step)} | {name: float(value) for name, value in stats.items() if value is not None}


def _rates(history: History) -> results.LearningRateAnalysis | None:
    if (rate := history.rate) is None:
        return None
    points = list(zip(rate.steps.tolist(), rate.values.tolist(), strict=True))
    return results.LearningRateAnalysis(
        current_lr=points[-1][1],
        lr_schedule_type=history.schedule.shape,
        warmup_end=history.schedule.warmup_end,
        lr_history=points,
    )


def _batches(history: History) -> results.BatchSizeAnalysis | None:
    if (sizes := history.batch_size) is None:
        return None
    norms = history.grad_norm.values if history.grad_norm else np.zeros(1)
    noise = float(norms.std() / norms.mean()) if norms.mean() > 0 else None
    return results.BatchSizeAnalysis(int(sizes.values[-1]), history.batch_changes, noise)


def _plateau(loss: Curve, summary: DynamicsSummary) -> results.PlateauAnalysis:
    last = summary.plateaus[-1] if summary.plateaus else None
    if last is None or last.last_step != loss.step(-1):
        return results.PlateauAnalysis(plateau_detected=False, plateau_duration=0, plateau_level=None)
    duration = int(np.count_nonzero(loss.steps >= last.first_step))
    return results.PlateauAnalysis(plateau_detected=True, plateau_duration=duration, plateau_level=last.level)
