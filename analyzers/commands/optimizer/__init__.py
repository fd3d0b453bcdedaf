"""`tfdebug optimizer`: judges an optimizer's saved state, and the updates that it implies."""

from tfdebug.analyzers.commands.optimizer.options import OptimizerOptions
from tfdebug.analyzers.core.command import Command, InputKind

COMMAND = Command(
    name="optimizer",
    summary="Is the optimizer state sound, and how large are its updates?",
    panel="Diagnose",
    options=OptimizerOptions,
    has_workers=True,
    rows="parameter",
    is_sortable=True,
    also_reads=(InputKind.WEIGHTS, InputKind.MODEL),
)
