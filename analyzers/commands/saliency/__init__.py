"""`tfdebug saliency`: ranks weights and tokens by how much the loss depends on them."""

from tfdebug.analyzers.commands.saliency.options import SaliencyOptions
from tfdebug.analyzers.core.command import Command, InputKind

COMMAND = Command(
    name="saliency",
    summary="Which weights and tokens does the loss depend on?",
    panel="Look deeper",
    options=SaliencyOptions,
    has_workers=True,
    rows="tensor and token",
    is_sortable=True,
    also_reads=(InputKind.WEIGHTS, InputKind.MODEL, InputKind.RECORDING),
    session_component="interpretability_analyzer",
)
