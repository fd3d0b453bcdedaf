"""What `TrainingDynamicsAnalyzer` returns, under the names of trustformers-debug. An undefined statistic is None."""

from msgspec import Struct

from tfdebug.analyzers.commands.dynamics.report import BatchChange, Convergence, DynamicsReport, ScheduleShape, Trend


class LossStatistics(Struct):
    mean: float
    std: float
    min: float
    max: float
    median: float
    percentile_25: float
    percentile_75: float
    autocorrelation: float


class MovingAverages(Struct):
    """The mean loss of the last half window, two windows and ten windows: 5, 20 and 100 records by default."""

    short_term: float
    medium_term: float
    long_term: float


class LossCurveAnalysis(Struct, kw_only=True):
    """The shape of the loss curve, over the finite losses."""

    trend: Trend
    smoothness: float
    volatility: float
    improvement_rate: float
    best_loss: float
    current_loss: float
    loss_reduction_percentage: float | None
    epochs_since_improvement: int
    """The number of records since the best loss."""
    moving_averages: MovingAverages
    loss_statistics: LossStatistics


class LearningRateAnalysis(Struct):
    current_lr: float
    lr_schedule_type: ScheduleShape
    warmup_end: int | None
    lr_history: list[tuple[int, float]]
    """The step and the rate of each record."""


class BatchSizeAnalysis(Struct):
    current_batch_size: int
    batch_size_history: list[BatchChange]
    gradient_noise_level: float | None
    """The standard deviation of the gradient norms over their mean."""


class ConvergenceAnalysis(Struct):
    convergence_status: Convergence


class PlateauAnalysis(Struct):
    """Whether the loss is on a plateau now."""

    plateau_detected: bool
    plateau_duration: int
    """The plateau's length, in records."""
    plateau_level: float | None


class TrainingStateSummary(Struct):
    total_epochs: int | None
    total_steps: int | None
    current_loss: float | None
    current_lr: float | None
    metrics_collected: int


class TrainingDynamicsReport(Struct, kw_only=True):
    """The result of `analyze`. A part is None if the config turns it off, or if nothing was recorded for it."""

    loss_curve_analysis: LossCurveAnalysis | None
    learning_rate_analysis: LearningRateAnalysis | None
    batch_size_analysis: BatchSizeAnalysis | None
    convergence_analysis: ConvergenceAnalysis | None
    plateau_analysis: PlateauAnalysis | None
    training_summary: TrainingStateSummary
    recommendations: list[str]
    report: DynamicsReport
    """The whole report of `dynamics`, with its findings and verdict."""
