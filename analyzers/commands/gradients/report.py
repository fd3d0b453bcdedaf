"""The report of `gradients`. The loss scale has been divided out of every statistic."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field

from tfdebug.analyzers.common.tensor_stats import TensorStats
from tfdebug.analyzers.core.report import Report, Summary

NodeState = Literal["flowing", "exploding", "vanishing", "stopped", "non-finite"]


class GradientStats(TensorStats, gc=False):
    """One gradient's statistics in the latest dump."""

    share: float | None = None
    """Its share of the squared global norm."""
    weight_ratio: float | None = None
    """With `--weights`: its norm divided by its weight's norm."""
    norms: list[float | None] | None = None
    """In a series: its norm in each dump."""
    cosines: list[float | None] | None = None
    """In a series: its cosine with itself in the dump before."""


class DumpSummary(Struct):
    """The overall statistics of one dump."""

    path: str
    step: int | None
    global_norm: float | None
    non_finite: int
    """How many tensors hold NaN or Inf."""
    median_cosine: float | None
    """The median of the gradients' cosines with themselves in the dump before."""
    node_rms: list[float | None]
    """The gradient RMS of each of the summary's `nodes`."""


class Slope(Struct):
    """A straight line fitted to one group's log RMS against depth."""

    group: str
    blocks: list[int]
    block_rms: list[float | None]
    decades: float | None
    """How much larger the line makes the first block's gradient than the last's, in powers of ten."""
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
    """A link from a block to the one before it, the way that gradients travel."""

    source: str
    target: str
    ratio: float | None
    """The target's RMS divided by the source's."""


class GradientsSummary(Summary, kw_only=True):
    """The overall result. Every field but `dumps` describes the latest dump."""

    global_norm: float | None = None
    """The L2 norm of all gradients together; None if one is not finite or was not read."""
    loss_scale: float = 1.0
    dumps: list[DumpSummary] = field(default_factory=list)
    slopes: list[Slope] = field(default_factory=list)
    nodes: list[FlowNode] = field(default_factory=list)
    edges: list[FlowEdge] = field(default_factory=list)


class GradientsReport(Report, kw_only=True, tag="gradients"):
    takes_many = True

    summary: GradientsSummary = field(default_factory=GradientsSummary)
    tensors: Sequence[GradientStats] = field(default_factory=list)
