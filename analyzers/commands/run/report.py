"""The report of `run`. Steps are those of the log, and a statistic that is undefined is None."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field

from tfdebug.analyzers.commands.dynamics.report import DynamicsSummary, MetricChange, StoredCurve
from tfdebug.analyzers.commands.energy.report import Spending
from tfdebug.analyzers.commands.run.ending.report import Ending
from tfdebug.analyzers.core.report import Report, Summary, Verdict
from tfdebug.loaders.training.logs.roles import Direction
from tfdebug.loaders.training.runs.settings_values import Setting

State = Literal["good", "after-fault", "faulty", "non-finite", "damaged", "unread", "removed"]
"""A checkpoint's fitness to resume from.

`after-fault` is sound in itself, and was saved after a NaN or a divergence. `faulty` has some other error.
"""


class CheckpointStats(Struct, kw_only=True):
    name: str
    path: str
    step: int | None
    """Its step in the log. None if nothing places it, as with an exported model."""
    state: State
    bytes: int
    loss: float | None = None
    """The median of the training losses logged just before it."""
    eval_loss: float | None = None
    """The loss of the nearest evaluation, if no other checkpoint is nearer to that."""
    weight_rms: float | None = None
    change: float | None = None
    """The norm of the learned tensors' change since the checkpoint before, over their norm there."""
    block_changes: list[float | None] = field(default_factory=list)
    """The `change` of each of the summary's `blocks`."""
    optimizer_step: int | None = None
    update_ratio: float | None = None
    """The median, over the parameters, of one update's size relative to the weight's."""


class Gap(Struct):
    """How far apart two runs' weights are at one step."""

    step: int
    relative_l2: float | None
    farthest: str | None
    """The tensor that differs most, for its size."""


class SettingChange(Struct):
    """A setting that differs between two runs. A value is None if the run does not set it."""

    name: str
    value: Setting
    other: Setting


class Against(Struct, kw_only=True):
    path: str
    metrics: list[MetricChange] = field(default_factory=list)
    losses_differ_from: int | None = None
    """The first step that both logged with different losses."""
    gaps: list[Gap] = field(default_factory=list)
    settings: list[SettingChange] = field(default_factory=list)
    """The settings that differ, the weightiest first."""
    settings_compared: int = 0
    """How many settings both runs state."""


class BestValue(Struct, kw_only=True):
    """The best that a metric reached."""

    metric: str
    better: Direction
    value: float
    step: int


class RunRow(Struct, kw_only=True):
    """One of several runs."""

    name: str
    path: str
    gates: bool = False
    """Whether it counts for the exit code: it was named, or is the newest in a folder that was."""
    ending: Ending = field(default_factory=Ending)
    verdict: Verdict = "incomplete"
    headline: str = ""
    error: str | None = None
    """Why it could not be judged at all."""
    problems: list[str] = field(default_factory=list)
    """The rules of its errors and warnings, root cause first."""
    final_loss: float | None = None
    final_reward: float | None = None
    """The median of the last twentieth of the finite rewards, as `final_loss` is of the losses."""
    best_evaluation: BestValue | None = None
    """Its lowest evaluation loss, or else its best held-out accuracy, score or reward."""
    best_checkpoint: str | None = None
    last_good_checkpoint: str | None = None
    settings: dict[str, Setting] = field(default_factory=dict)
    """Its values of the report's `differing_settings`. One that it does not state is absent."""
    settings_found: int = 0
    """How many settings it states in all."""
    curves: list[StoredCurve] = field(default_factory=list)


class RunSummary(Summary, kw_only=True):
    ending: Ending = field(default_factory=Ending)
    first_fault_step: int | None = None
    """The step from which the training was lost to a NaN or a divergence."""
    log: str | None = None
    recording: str | None = None
    gradient_dumps: int = 0
    blocks: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    dynamics: DynamicsSummary | None = None


class RunReport(Report, kw_only=True, tag="run"):
    summary: RunSummary = field(default_factory=RunSummary)
    last_good_checkpoint: str | None = None
    """The name of the newest whole checkpoint from before a NaN or a divergence."""
    best_checkpoint: str | None = None
    """The name of the sound checkpoint with the lowest evaluation loss."""
    checkpoints: list[CheckpointStats] = field(default_factory=list)
    against: Against | None = None
    spending: Spending | None = None
    """The energy that the run spent, if there is a power log or watts were stated."""
    curves: list[StoredCurve] = field(default_factory=list)
    runs: list[RunRow] = field(default_factory=list)
    """A row for each run, if there are several. The other keys are then of a folder's newest."""
    differing_settings: list[str] = field(default_factory=list)
    """The settings in which `runs` differ, the weightiest first."""
    runs_left_out: int = 0
    """How many older runs lie past `--max-runs`."""

    @property
    def takes_many(self) -> bool:  # type: ignore[override]
        """Whether it is of several paths, and so has no checkpoints or curves of its own."""
        return sum(row.gates for row in self.runs) > 1

    @property
    def last_good_path(self) -> str | None:
        return next((each.path for each in self.checkpoints if each.name == self.last_good_checkpoint), None)


def best_run(rows: Sequence[RunRow]) -> RunRow | None:
    """Returns the run with the best evaluation, of two or more that all log the same one."""
    values = [row.best_evaluation for row in rows if row.best_evaluation]
    if len(values) < 2 or len({value.metric for value in values}) > 1:
        return None
    best = (min if values[0].better == "lower" else max)(values, key=lambda each: each.value)
    return next(row for row in rows if row.best_evaluation is best)


def setting_text(value: Setting) -> str:
    """Returns a setting's value with all its digits, since two values that differ must not look alike."""
    return "none" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
