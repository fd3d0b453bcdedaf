"""`tfdebug dynamics`: judges the curves of a training log."""

from tfdebug.analyzers.commands.dynamics.options import DynamicsOptions
from tfdebug.analyzers.core.command import Command, InputKind

COMMAND = Command(
    name="dynamics",
    summary="Did the loss converge, plateau, spike, diverge or overfit?",
    panel="Diagnose",
    options=DynamicsOptions,
    rows="finding",
    suggested_for=(InputKind.LOG,),
    also_reads=(InputKind.RUN, InputKind.RECORDING),
)
