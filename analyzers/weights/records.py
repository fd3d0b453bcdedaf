"""The report of `inspect`. Figures are over the finite values; one that is undefined or was not measured is None."""

from collections.abc import Sequence

from msgspec import Struct, field

from tfdebug.analyzers.report import Report, Summary
from tfdebug.analyzers.roles import Role


class Quantiles(Struct, gc=False):
    """As NumPy's inverted_cdf: exact up to 16 bits, and within 1% for wider types."""

    p01: float | None
    p05: float | None
    p25: float | None
    p50: float | None
    p75: float | None
    p95: float | None
    p99: float | None


class Norms(Struct, gc=False):
    """The L2 norms of a matrix's rows, or of its columns."""

    count: int
    dead: int
    """How many are under a millionth of the typical one."""
    largest_at: int
    largest: float | None
    typical: float | None
    """The root mean square of all but the largest."""


class TensorFigures(Struct, gc=False):
    name: str
    dtype: str
    shape: tuple[int, ...]
    role: Role
    group: str
    """The name with a star for each number that repeats."""
    block: int | None
    count: int
    nan: int | None
    inf: int | None
    zeros: int | None
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    l2: float | None
    rms: float | None
    skewness: float | None
    kurtosis: float | None
    entropy: float | None
    quantiles: Quantiles
    rows: Norms | None
    columns: Norms | None
    unread: str | None
    """Why it was not measured."""
    quantization: str | None = None
    """What the values were decoded from, such as `gptq-int4`; `dtype` is then what they were decoded to."""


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


class GroupFigures(Struct, gc=False):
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
    groups: list[GroupFigures] = field(default_factory=list)
    groups_left_out: int = 0
    """Of a model with thousands of groups, only the largest are listed."""
    cast: CastLosses | None = None


class InspectReport(Report, kw_only=True, tag="inspect"):
    summary: InspectSummary = field(default_factory=InspectSummary)
    detail: TensorDetail | None = None
    other_tensors: list[OtherTensor] = field(default_factory=list)
    tensors: Sequence[TensorFigures] = field(default_factory=list)
