"""`tfdebug attention`: judges attention heads, from their weights and their maps."""

from tfdebug.analyzers.commands.attention.options import AttentionOptions
from tfdebug.analyzers.core.command import Command, InputKind

COMMAND = Command(
    name="attention",
    summary="Are any attention heads dead, duplicated or extreme?",
    panel="Look deeper",
    options=AttentionOptions,
    has_workers=True,
    rows="head",
    is_sortable=True,
    also_reads=(InputKind.WEIGHTS, InputKind.MODEL, InputKind.RECORDING),
    session_component="transformer_debugger",
)
