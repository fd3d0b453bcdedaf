"""`tfdebug gradients`: judges dumps of gradients, across depth and over steps."""

from tfdebug.analyzers.commands.gradients.options import GradientsOptions
from tfdebug.analyzers.core.command import Command, InputKind

COMMAND = Command(
    name="gradients",
    summary="Do gradients explode, vanish or stop, and where?",
    panel="Diagnose",
    options=GradientsOptions,
    has_workers=True,
    rows="tensor",
    is_sortable=True,
    also_reads=(InputKind.WEIGHTS, InputKind.MODEL, InputKind.RECORDING),
)
