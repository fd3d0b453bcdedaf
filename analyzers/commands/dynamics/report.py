"""The report of `dynamics`. An undefined statistic is None."""

from typing import Literal

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Finding, Report, Summary
from tfdebug.loaders.training.logs.log import PrintedLines
from tfdebug.loaders.training.logs.roles import Direction, Role

Trend = Literal["decreasing", "increasing", "plateaued", "oscillating", "unknown"]
Convergence = Literal["improving", "converged", "stalled", "oscillating", "worsening", "diverged", "unknown"]
"""What a loss curve does as it ends. `stalled` is flat without ever having fallen, or because the updates stopped."""
ScheduleShape = Literal[
    "constant",
    "linear",
    "cosine",
    "step",
    "exponential",
    "inverse-sqrt",
    "polynomial",
    "warmup-stable-decay",
    "cyclical",
    "warmup",
    "other",
    "unknown",
]
"""The shape of a learning-rate schedule. `warmup` is a log that ends while the rate still rises."""
SignalKind = Literal[
    "margin", "log_probability", "equal_groups", "reward_spread", "length", "truncation", "clipping", "mismatch"
]
"""What a curve of reinforcement learning or preference training measures, where no role says it."""
CurveKind = Literal[
    "loss",
    "eval_loss",
    "learning_rate",
    "grad_norm",
    "batch_size",
    "other_loss",
    "other_reward",
    "loss_term",
    Role,
    SignalKind,
    "metric",
]
"""What a stored curve measures. `other_loss` and `other_reward` are of the run given with `--against`,
and a `metric` is one that was asked for, or that a finding names."""


class StoredCurve(Struct):
    """A metric, downsampled for drawing. The lowest and the highest point of each bucket of steps are kept."""

    name: str
    kind: CurveKind
    points: int
    """How many points were logged and judged, before downsampling."""
    steps: list[int]
    values: list[float | None]


class Plateau(Struct):
    """A range of steps over which the loss moves by no more than its noise."""

    first_step: int
    last_step: int
    level: float
    """The median loss in that range."""


class BatchChange(Struct):
    """A lasting change of the batch size, from `before` to `after`."""

    step: int
    before: float
    after: float
    noise_before: float | None
    """The deviation of the loss from one point to the next before the change. `noise_after` is the same after it."""
    noise_after: float | None


class MetricChange(Struct, kw_only=True):
    """A metric's mean in this run and in the other, from `first_step` to `last_step`."""

    metric: str
    better: Direction
    first_step: int
    last_step: int
    points: int
    value: float
    other: float
    relative_change: float
    """The difference `value` − `other`, as a share of the size of `other`."""
    standard_error: float | None
    """The standard error of the difference, allowing for autocorrelation; None for too few points."""
    parted_at: int
    """The step from which the runs are at least half as far apart as they end."""

    @property
    def is_worse(self) -> bool:
        return self.value > self.other if self.better == "lower" else self.value < self.other

    @property
    def sigmas(self) -> float | None:
        """The size of the difference in standard errors."""
        if self.standard_error is None:
            return None
        return abs(self.value - self.other) / max(
            self.standard_error, 1e-6 * max(abs(self.value), abs(self.other)), 1e-100
        )


class DynamicsSummary(Summary, kw_only=True):
    run: str | None = None
    """The run that was read, where the input names its runs."""
    loss_metric: str | None = None
    judged_metric: str | None = None
    """The curve that `points`, the steps and `trend` are of: the loss, or the reward in a log without one."""
    reward_metric: str | None = None
    """The whole reward, in a log of reinforcement learning."""
    points: int = 0
    first_step: int | None = None
    last_step: int | None = None
    trend: Trend = "unknown"
    """The direction of the whole curve."""
    convergence: Convergence = "unknown"
    """What the curve does as it ends."""
    first_loss: float | None = None
    final_loss: float | None = None
    """The median of the last twentieth of the finite losses."""
    best_loss: float | None = None
    best_step: int | None = None
    noise: float | None = None
    """The deviation of the loss about its level, as a share of that level."""
    best_eval_loss: float | None = None
    """The lowest loss on the first evaluation set, reached at `best_eval_step`."""
    best_eval_step: int | None = None
    lr_schedule: ScheduleShape = "unknown"
    """The shape of the learning rate after any warm-up, and before any break."""
    warmup_end: int | None = None
    peak_lr: float | None = None
    median_grad_norm: float | None = None
    overflows: int = 0
    """How many logged gradient norms are not finite."""
    plateaus: list[Plateau] = field(default_factory=list)
    batch_changes: list[BatchChange] = field(default_factory=list)
    resumed_at: list[int] = field(default_factory=list)
    metrics: list[str] = field(default_factory=list)
    """The names of all metrics in the log."""
    lines: list[PrintedLines] = field(default_factory=list)
    """For a printed log, the lines that were used."""
    remarks: list[str] = field(default_factory=list)
    """What was assumed or passed over in reading the log."""


def marked_steps(finding: Finding) -> dict[str, int]:
    """Returns the metrics in a finding's evidence, each with the step at which to mark it.

    Evidence has no schema, and may have been edited in a file.
    """
    signals = finding.evidence.get("signals")
    entries = [{"metric": finding.evidence.get("metric"), "step": finding.step}]
    entries += [each for each in signals if isinstance(each, dict)] if isinstance(signals, list) else []
    pairs = ((each.get("metric"), each.get("step")) for each in entries)
    return {metric: step for metric, step in pairs if isinstance(metric, str) and isinstance(step, int)}


class DynamicsReport(Report, kw_only=True, tag="dynamics"):
    summary: DynamicsSummary = field(default_factory=DynamicsSummary)
    against: list[MetricChange] = field(default_factory=list)
    """With `--against`: how each metric differs from the other run's."""
    curves: list[StoredCurve] = field(default_factory=list)
