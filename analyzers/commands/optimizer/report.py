"""The report of `optimizer`. A statistic that the saved state does not determine is None."""

from typing import Literal

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Report, Summary

Algorithm = Literal["adam", "radam", "sgd", "rmsprop", "adafactor", "lion", "muon", "unknown"]


class ParameterStats(Struct, gc=False):
    """One parameter's optimizer state, and the size of the update that it gives."""

    id: int | str
    name: str | None
    """The name of its weight; None if that cannot be inferred safely."""
    name_is_inferred: bool
    group: int
    """The index of its parameter group."""
    algorithm: Algorithm | None
    """The optimizer that its state belongs to; None for a parameter that has no state yet."""
    shape: tuple[int, ...] | None
    step: int | None
    lr: float | None
    update_rms: float | None = None
    """The RMS of its update, without weight decay. For Adam, that is the bias-corrected lr · m / (√v + eps)."""
    update_ratio: float | None = None
    """The update's norm divided by the weight's."""
    epsilon_share: float | None = None
    """The share of the elements that have had a gradient whose √v is under eps."""
    lost_share: float | None = None
    """The share of the non-zero updates that the weight's dtype rounds away."""
    unread: str | None = None
    """Why its state could not be read, if it could not."""
    update_is_estimated: bool = False
    """Whether the update also depended on the last gradient, came from a sample, or may be another algorithm's."""

    @property
    def label(self) -> str:
        return self.name or f"param[{self.id}]"


def with_state(rows: list[ParameterStats]) -> list[ParameterStats]:
    """Returns the parameters that have state, which frozen ones lack; or all of them if none has."""
    return [row for row in rows if row.algorithm] or rows


class OptimizerSummary(Summary, kw_only=True):
    algorithms: list[Algorithm] = field(default_factory=list)
    step: int | None = None
    """The highest step of any parameter."""
    trainer_step: int | None = None
    scheduler_step: int | None = None
    median_update_ratio: float | None = None


class OptimizerReport(Report, kw_only=True, tag="optimizer"):
    summary: OptimizerSummary = field(default_factory=OptimizerSummary)
    parameters: list[ParameterStats] = field(default_factory=list)
