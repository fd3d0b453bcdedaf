"""`tfdebug activations`: judges modules' outputs, and finds where two dumps of them first differ."""

from tfdebug.analyzers.commands.activations.options import ActivationsOptions
from tfdebug.analyzers.core.command import Command, InputKind

COMMAND = Command(
    name="activations",
    summary="What do the modules output, and where do two runs first differ?",
    panel="Look deeper",
    options=ActivationsOptions,
    has_workers=True,
    rows="activation",
    is_sortable=True,
    also_reads=(InputKind.WEIGHTS, InputKind.MODEL, InputKind.RECORDING),
    session_component="behavior_analyzer",
)
