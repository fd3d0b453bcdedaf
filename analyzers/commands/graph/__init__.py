"""`tfdebug graph`: counts the work and memory of a computation graph."""

from tfdebug.analyzers.commands.graph.options import GraphOptions
from tfdebug.analyzers.core.command import Command, InputKind

COMMAND = Command(
    name="graph",
    summary="What does a forward pass compute, and what does it cost?",
    panel="Look deeper",
    options=GraphOptions,
    rows="node",
    is_sortable=True,
    also_reads=(InputKind.WEIGHTS, InputKind.MODEL, InputKind.RECORDING),
    session_component="computation_graph_analyzer",
)
