"""`tfdebug spectrum`: measures the singular values of matrices and of their updates."""

from tfdebug.analyzers.commands.spectrum.options import SpectrumOptions
from tfdebug.analyzers.core.command import Command, InputKind

COMMAND = Command(
    name="spectrum",
    summary="How much of its rank does each weight matrix or update use?",
    panel="Look deeper",
    options=SpectrumOptions,
    has_workers=True,
    rows="matrix",
    is_sortable=True,
    also_reads=(InputKind.WEIGHTS, InputKind.MODEL),
    session_component="advanced_ml_debugger",
)
