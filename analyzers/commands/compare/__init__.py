"""`tfdebug compare`: pairs two sets of weights, and explains how they differ."""

from tfdebug.analyzers.commands.compare.options import CompareOptions
from tfdebug.analyzers.core.command import Command, InputKind

COMMAND = Command(
    name="compare",
    summary="What changed, by how much, and what kind of change is it?",
    panel="Diagnose",
    options=CompareOptions,
    has_workers=True,
    rows="pair of tensors",
    is_sortable=True,
    also_reads=(InputKind.WEIGHTS, InputKind.MODEL),
    session_component="differential_debugger",
)
