"""`tfdebug browse`: opens a checkpoint or a run for the screen, and searches it for a condition."""

from tfdebug.analyzers.commands.browse.options import BrowseOptions
from tfdebug.analyzers.core.command import Command, InputKind

COMMAND = Command(
    name="browse",
    summary="Walk through a checkpoint or a run in the terminal.",
    panel="Look deeper",
    options=BrowseOptions,
    has_workers=True,
    rows="checkpoint and tensor that --first searched",
    also_reads=(InputKind.WEIGHTS, InputKind.MODEL, InputKind.RUN, InputKind.RECORDING),
)
