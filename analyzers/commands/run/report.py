"""The report of `run`. Steps are those of the log, and a statistic that is undefined is None."""

from typing import Literal

from msgspec import Struct, field

from tfdebug.analyzers.commands.dynamics.report import DynamicsSummary, MetricChange, StoredCurve
from tfdebug.analyzers.commands.energy.report import Spending
from tfdebug.analyzers.commands.run.ending.report import Ending
from tfdebug.analyzers.core.report import Report, Summary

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


class Against(Struct, kw_only=True):
    path: str
    metrics: list[MetricChange] = field(default_factory=list)
    losses_differ_from: int | None = None
    """The first step that both logged with different losses."""
    gaps: list[Gap] = field(default_factory=list)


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

    @property
    def last_good_path(self) -> str | None:
        return next((each.path for each in self.checkpoints if each.name == self.last_good_checkpoint), None)
