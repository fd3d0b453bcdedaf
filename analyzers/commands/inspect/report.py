"""The report of `inspect`. Figures are over the finite values; one that is undefined or was not measured is None."""

from collections.abc import Sequence

from msgspec import Struct, field

from tfdebug.analyzers.common.tensor_stats import TensorStats
from tfdebug.analyzers.core.report import Report, Summary
from tfdebug.analyzers.model.roles import Role


class OtherTensor(Struct):
    name: str
    shape: tuple[int, ...]


class Pooled(Struct, gc=False):
    """Several tensors' measured values taken as one sample."""

    tensors: int
    count: int
    nan: int
    inf: int
    zeros: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    l2: float | None
    rms: float | None


class GroupStats(Struct, gc=False):
    """Tensors that do the same job in different blocks."""

    group: str
    role: Role
    shape: tuple[int, ...] | None
    """None if they differ."""
    tensors: int
    count: int
    pooled: Pooled
    blocks: list[int]
    block_rms: list[float | None]
    profile: list[int]
    """Their histograms from −4 to +4 standard deviations, summed, in percent of the tallest bin."""


class Element(Struct):
    index: list[int]
    value: float


class TensorDetail(Struct):
    """One tensor in depth, from an exact second pass."""

    name: str
    histogram: list[int]
    """Over equal bins from min to max."""
    quantiles: dict[str, float]
    largest: list[Element]
    block_rms: list[list[float | None]]
    """The RMS of each cell of a grid laid over the rows and columns."""
    block_shape: tuple[int, int]


class CastLosses(Struct):
    """What storing the floating-point values in another dtype would do."""

    dtype: str
    overflow: int
    flushed: int
    """Non-zero values that would round to zero."""


class InspectSummary(Summary, kw_only=True):
    tensors: int = 0
    """In the model, selected or not; so are `count` and `bytes`."""
    count: int = 0
    bytes: int = 0
    model: Pooled | None = None
    """Of the learned tensors: masks, indices and statistics are left out."""
    by_role: dict[str, Pooled] = field(default_factory=dict)
    by_dtype: dict[str, Pooled] = field(default_factory=dict)
    groups: list[GroupStats] = field(default_factory=list)
    groups_left_out: int = 0
    """Of a model with thousands of groups, only the largest are listed."""
    cast: CastLosses | None = None


class InspectReport(Report, kw_only=True, tag="inspect"):
    summary: InspectSummary = field(default_factory=InspectSummary)
    detail: TensorDetail | None = None
    other_tensors: list[OtherTensor] = field(default_factory=list)
    tensors: Sequence[TensorStats] = field(default_factory=list)
