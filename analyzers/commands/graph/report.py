"""The report of `graph`. A statistic is null if it needs a shape that is unknown."""

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Report, Summary


class NodeStats(Struct, gc=False):
    """One node of the graph."""

    name: str
    operator: str
    shape: tuple[int, ...] | None
    """The shape of its first output."""
    flops: int | None
    activation_bytes: int | None
    depth: int
    """The length of the longest path that ends in it; 0 if it works on weights and shapes alone."""
    after: list[int]
    """The indices in `nodes` of the nodes whose outputs it takes."""
    is_used: bool
    """Whether an output of the graph depends on it."""


class OperatorStats(Struct):
    """The totals over all nodes of one kind of operator."""

    operator: str
    count: int
    flops: int | None
    activation_bytes: int | None


class GraphSummary(Summary, kw_only=True):
    flops: int | None = None
    """The FLOPs of a forward pass.

    That is twice the multiply-adds of matrix products, convolutions, attention and recurrent layers.
    """
    activation_bytes: int | None = None
    """The bytes of all nodes' outputs, except views and what follows from weights and shapes alone."""
    peak_activation_bytes: int | None = None
    """The most activation bytes that are live at once.

    It assumes that nodes run in order, each output is freed after its last use, and nothing is done in place.
    """
    weights: int = 0
    weight_bytes: int = 0
    longest_path: list[int] = field(default_factory=list)
    """The longest chain of dependent nodes, as indices in `nodes`."""
    operators: list[OperatorStats] = field(default_factory=list)
    fusable: dict[str, int] = field(default_factory=dict)
    """How often each pattern of operators occurs that could run as one kernel."""


class GraphReport(Report, kw_only=True, tag="graph"):
    summary: GraphSummary = field(default_factory=GraphSummary)
    nodes: list[NodeStats] = field(default_factory=list)
