"""`tfdebug architecture`: describes a model from its headers."""

from tfdebug.analyzers.commands.architecture.options import ArchitectureOptions
from tfdebug.analyzers.core.command import Command, InputKind

COMMAND = Command(
    name="architecture",
    summary="What is this model made of, and does its config agree?",
    panel="Look deeper",
    options=ArchitectureOptions,
    rows="module",
    is_sortable=True,
    also_reads=(InputKind.WEIGHTS, InputKind.MODEL),
    session_component="architecture_analyzer",
)
