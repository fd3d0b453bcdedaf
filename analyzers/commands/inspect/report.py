"""The report of `inspect`. Statistics are over the finite values; one that is undefined or unmeasured is None."""

from collections.abc import Sequence

from msgspec import Struct, field

from tfdebug.analyzers.common.tensor_stats import TensorStats
from tfdebug.analyzers.core.report import Report, Summary
from tfdebug.analyzers.model.roles import Role


class OtherTensor(Struct):
    """A tensor that the files hold beside the model, such as an optimizer's state."""

    name: str
    shape: tuple[int, ...]


class Pooled(Struct, gc=False):
    """The statistics of several tensors' measured values, taken as one sample."""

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
    """The statistics of a group: the tensors that do the same job in different blocks."""

    group: str
    """The pattern of their names."""
    role: Role
    shape: tuple[int, ...] | None
    """The shape that they share; None if they differ."""
    tensors: int
    count: int
    """How many values they hold."""
    pooled: Pooled
    blocks: list[int]
    block_rms: list[float | None]
    """The RMS in each of `blocks`."""
    profile: list[int]
    """Their histograms from −4 to +4 standard deviations, summed, in percent of the tallest bin."""


class Element(Struct):
    """One value of a tensor, with its index along each axis."""

    index: list[int]
    value: float


class TensorDetail(Struct):
    """One tensor in depth, from an exact second pass."""

    name: str
    histogram: list[int]
    """The counts of values in equal bins from the minimum to the maximum."""
    quantiles: dict[str, float]
    largest: list[Element]
    """The finite values of largest magnitude, largest first."""
    block_rms: list[list[float | None]]
    """The RMS of each cell of a grid laid over the rows and columns."""
    block_shape: tuple[int, int]
    """The rows and columns in one cell of that grid."""


class CastLosses(Struct):
    """What storing the floating-point values in another dtype would do."""

    dtype: str
    overflow: int
    """How many values would be too large for the dtype."""
    flushed: int
    """How many non-zero values would round to zero."""


class InspectSummary(Summary, kw_only=True):
    tensors: int = 0
    """How many tensors the model has, selected or not. `count` and `bytes` also cover them all."""
    count: int = 0
    bytes: int = 0
    model: Pooled | None = None
    """The pooled statistics of the learned tensors, without masks, indices and running statistics."""
    by_role: dict[str, Pooled] = field(default_factory=dict)
    by_dtype: dict[str, Pooled] = field(default_factory=dict)
    groups: list[GroupStats] = field(default_factory=list)
    groups_left_out: int = 0
    """How many groups `groups` omits. Of a model with thousands, only the largest are listed."""
    cast: CastLosses | None = None


class InspectReport(Report, kw_only=True, tag="inspect"):
    summary: InspectSummary = field(default_factory=InspectSummary)
    detail: TensorDetail | None = None
    """With `--tensor`: that tensor in depth."""
    other_tensors: list[OtherTensor] = field(default_factory=list)
    tensors: Sequence[TensorStats] = field(default_factory=list)
