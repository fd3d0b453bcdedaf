"""`tfdebug energy`: integrates GPU power logs, or estimates energy from a stated draw."""

from tfdebug.analyzers.commands.energy.options import EnergyOptions
from tfdebug.analyzers.core.command import Command, InputKind

COMMAND = Command(
    name="energy",
    summary="How much energy did the GPUs use, and what did that cost?",
    panel="Cost and code",
    options=EnergyOptions,
    rows="GPU",
    suggested_for=(InputKind.POWER_LOG,),
    also_reads=(InputKind.RUN, InputKind.RECORDING, InputKind.LOG),
    session_component="environmental_monitor",
)
