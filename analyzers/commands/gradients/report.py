"""The report of `gradients`. Every figure has had the loss scale taken out."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field

from tfdebug.analyzers.common.tensor_stats import TensorStats
from tfdebug.analyzers.core.report import Report, Summary

NodeState = Literal["flowing", "exploding", "vanishing", "stopped", "non-finite"]


class GradientStats(TensorStats, gc=False):
    share: float | None = None
    """Of the squared global norm."""
    weight_ratio: float | None = None
    """Its norm over its weight's."""
    norms: list[float | None] | None = None
    """In a series: its norm in each dump."""
    cosines: list[float | None] | None = None
    """In a series: its cosine with itself in the dump before."""


class DumpSummary(Struct):
    path: str
    step: int | None
    global_norm: float | None
    non_finite: int
    """How many tensors hold NaN or Inf."""
    median_cosine: float | None
    node_rms: list[float | None]
    """For each of the summary's `nodes`."""


class Slope(Struct):
    """A straight line through one role's log RMS against depth."""

    group: str
    blocks: list[int]
    block_rms: list[float | None]
    decades: float | None
    """How much larger it makes the first block's gradient than the last's, in powers of ten."""
    r_squared: float | None


class FlowNode(Struct):
    """One block of a stack."""

    name: str
    stack: str
    block: int
    tensors: int
    rms: float | None
    state: NodeState


class FlowEdge(Struct):
    """From a block to the one before it, the way that gradients travel."""

    source: str
    target: str
    ratio: float | None
    """The target's RMS over the source's."""


class GradientsSummary(Summary, kw_only=True):
    """Of the latest dump, apart from `dumps`."""

    global_norm: float | None = None
    """None if a gradient is not finite or was not read."""
    loss_scale: float = 1.0
    dumps: list[DumpSummary] = field(default_factory=list)
    slopes: list[Slope] = field(default_factory=list)
    nodes: list[FlowNode] = field(default_factory=list)
    edges: list[FlowEdge] = field(default_factory=list)


class GradientsReport(Report, kw_only=True, tag="gradients"):
    takes_many = True

    summary: GradientsSummary = field(default_factory=GradientsSummary)
    tensors: Sequence[GradientStats] = field(default_factory=list)
