"""`tfdebug ranks`: compares what the ranks of a distributed job wrote."""

from tfdebug.analyzers.commands.ranks.options import RanksOptions
from tfdebug.analyzers.core.command import Command, InputKind

COMMAND = Command(
    name="ranks",
    summary="Do the ranks of a job agree, and which went wrong first?",
    panel="Look deeper",
    options=RanksOptions,
    has_workers=True,
    rows="rank and drifted tensor",
    is_sortable=True,
    also_reads=(InputKind.WEIGHTS, InputKind.RUN, InputKind.RECORDING, InputKind.LOG),
    session_component="distributed_debugger",
)
