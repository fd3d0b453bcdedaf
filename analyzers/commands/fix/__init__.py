"""`tfdebug fix`: writes a copy of a checkpoint in which the findings of `inspect` are mended."""

from tfdebug.analyzers.commands.fix.options import FixOptions
from tfdebug.analyzers.core.command import Command, InputKind

COMMAND = Command(
    name="fix",
    summary="Write a repaired copy of a checkpoint, without guessing any value.",
    panel="Repair",
    options=FixOptions,
    activity="Repairing",
    rows="changed tensor",
    also_reads=(InputKind.WEIGHTS, InputKind.MODEL),
)
