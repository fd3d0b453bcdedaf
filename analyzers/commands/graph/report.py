"""The report of `graph`. A figure that needs a shape which is unknown is None."""

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Report, Summary


class NodeStats(Struct, gc=False):
    name: str
    operator: str
    shape: tuple[int, ...] | None
    """Of its first output."""
    flops: int | None
    activation_bytes: int | None
    depth: int
    """The length of the longest path that ends in it; 0 if it works on weights and shapes alone."""
    after: list[int]
    """The places in `nodes` of those whose outputs it takes."""
    is_used: bool


class OperatorStats(Struct):
    operator: str
    count: int
    flops: int | None
    activation_bytes: int | None


class GraphSummary(Summary, kw_only=True):
    flops: int | None = None
    """Twice the multiply-adds of matrix products, convolutions, attention and recurrent layers."""
    activation_bytes: int | None = None
    """Of every output but views, and what follows from weights and shapes alone."""
    peak_activation_bytes: int | None = None
    """With nodes run in order, each output freed after its last use, and nothing done in place."""
    weights: int = 0
    weight_bytes: int = 0
    longest_path: list[int] = field(default_factory=list)
    """Places in `nodes`."""
    operators: list[OperatorStats] = field(default_factory=list)
    fusable: dict[str, int] = field(default_factory=dict)


class GraphReport(Report, kw_only=True, tag="graph"):
    summary: GraphSummary = field(default_factory=GraphSummary)
    nodes: list[NodeStats] = field(default_factory=list)
