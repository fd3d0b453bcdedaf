"""The `TrainingDynamicsAnalyzer` of trustformers-debug."""

import math
from collections import deque

import numpy as np
from msgspec import Struct

from tfdebug._analyzer_classes import dynamics_results as results
from tfdebug.analyzers.commands.dynamics.analyze import judge_history
from tfdebug.analyzers.commands.dynamics.history import History
from tfdebug.analyzers.commands.dynamics.report import DynamicsSummary
from tfdebug.analyzers.commands.dynamics.trend import LEAST_CHANGE, find_convergence, find_plateaus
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
    """Yours to keep; no analysis reads it, or `accuracy`."""


class TrainingDynamicsConfig(Struct, frozen=True, kw_only=True):
    enable_loss_curve_analysis: bool = True
    enable_learning_rate_analysis: bool = True
    enable_batch_size_analysis: bool = True
    enable_convergence_detection: bool = True
    enable_plateau_identification: bool = True
    moving_average_window: int = 10
    convergence_tolerance: float = LEAST_CHANGE
    """The relative change that counts as none at the end of the run, even if it is clear of the noise."""
    plateau_threshold: float = LEAST_CHANGE
    """The same, for plateaus."""
    min_epochs_for_convergence: int = 20
    """In records. Under 20, the status is `unknown` whatever this says."""
    max_history_length: int | None = None
    """By default, every record is kept."""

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
        if not self._records:
            return results.TrainingStateSummary(None, None, None, None, 0)
        last = self._records[-1]
        return results.TrainingStateSummary(
            last.epoch, last.step, last.train_loss, last.learning_rate, len(self._records)
        )

    def analyze(self) -> results.TrainingDynamicsReport:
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
        """The same as `analyze`."""
        return self.analyze()

    def _log(self) -> Log:
        return log_from_rows(map(_row, self._records))

    def _losses(self, loss: Curve, summary: DynamicsSummary) -> results.LossCurveAnalysis:
        values, window = loss.values, self.config.moving_average_window
        first, last, mean = float(values[0]), float(values[-1]), float(values.mean())
        moves = np.diff(values) if len(values) > 1 else np.zeros(1)
        low, median, high = np.quantile(values, (0.25, 0.5, 0.75)).tolist()
        extremes = float(values.min()), float(values.max())
        return results.LossCurveAnalysis(
            trend=summary.trend,
            smoothness=1 / (1 + float(np.abs(moves).mean()) / max(abs(mean), 1e-8)),
            volatility=float((moves / np.maximum(np.abs(values[: len(moves)]), 1e-8)).std()),
            improvement_rate=(first - last) / len(values),
            best_loss=extremes[0],
            current_loss=last,
            loss_reduction_percentage=100 * (first - last) / abs(first) if first else None,
            epochs_since_improvement=int(np.argmin(values[::-1])),
            moving_averages=results.MovingAverages(
                *(float(values[-math.ceil(window * times) :].mean()) for times in (0.5, 2, 10))
            ),
            loss_statistics=results.LossStatistics(
                mean, float(values.std()), *extremes, median, low, high, autocorrelation(values)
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
    return results.LearningRateAnalysis(points[-1][1], history.schedule.shape, history.schedule.warmup_end, points)


def _batches(history: History) -> results.BatchSizeAnalysis | None:
    if (sizes := history.batch_size) is None:
        return None
    norms = history.grad_norm.values if history.grad_norm else np.zeros(1)
    noise = float(norms.std() / norms.mean()) if norms.mean() > 0 else None
    return results.BatchSizeAnalysis(int(sizes.values[-1]), history.batch_changes, noise)


def _plateau(loss: Curve, summary: DynamicsSummary) -> results.PlateauAnalysis:
    if not summary.plateaus or (last := summary.plateaus[-1]).last_step != loss.step(-1):
        return results.PlateauAnalysis(False, 0, None)
    return results.PlateauAnalysis(True, int(np.count_nonzero(loss.steps >= last.first_step)), last.level)
