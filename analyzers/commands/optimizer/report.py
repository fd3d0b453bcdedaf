"""The report of `optimizer`. A figure that the saved state does not determine is None."""

from typing import Literal

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Report, Summary

Algorithm = Literal["adam", "sgd", "rmsprop", "adafactor", "lion", "muon", "unknown"]


class ParameterStats(Struct, gc=False):
    id: int | str
    name: str | None
    """None if it cannot be inferred safely."""
    name_is_inferred: bool
    group: int
    algorithm: Algorithm | None
    """None for a parameter that has no state yet."""
    shape: tuple[int, ...] | None
    step: int | None
    lr: float | None
    update_rms: float | None = None
    """Without weight decay. For Adam, of the bias-corrected lr · m / (√v + eps)."""
    update_ratio: float | None = None
    """The update's norm over the weight's."""
    epsilon_share: float | None = None
    """Of the elements that have had a gradient, those whose √v is under eps."""
    lost_share: float | None = None
    """Of the elements that get an update, those whose weight's dtype rounds it away."""
    unread: str | None = None

    @property
    def label(self) -> str:
        return self.name or f"param[{self.id}]"


class OptimizerSummary(Summary, kw_only=True):
    algorithms: list[Algorithm] = field(default_factory=list)
    step: int | None = None
    """The highest of the parameters'."""
    trainer_step: int | None = None
    scheduler_step: int | None = None
    median_update_ratio: float | None = None


class OptimizerReport(Report, kw_only=True, tag="optimizer"):
    summary: OptimizerSummary = field(default_factory=OptimizerSummary)
    parameters: list[ParameterStats] = field(default_factory=list)
