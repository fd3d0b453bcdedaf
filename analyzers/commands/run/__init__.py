"""`tfdebug run`: judges a training folder as a whole, through the other commands."""

from tfdebug.analyzers.commands.run.options import RunOptions
from tfdebug.analyzers.core.command import Command, InputKind

COMMAND = Command(
    name="run",
    summary="What broke first in a training run, and where do I resume?",
    panel="Diagnose",
    options=RunOptions,
    has_workers=True,
    rows="checkpoint",
    suggested_for=(InputKind.RUN, InputKind.RECORDING),
    also_reads=(InputKind.MODEL,),
    session_component="model_diagnostics",
)
