"""`tfdebug memory`: finds what holds a GPU's memory, or estimates what training would take."""

from tfdebug.analyzers.commands.memory.options import MemoryOptions
from tfdebug.analyzers.core.command import Command, InputKind

COMMAND = Command(
    name="memory",
    summary="What holds the memory, or how much would training need?",
    panel="Cost and code",
    options=MemoryOptions,
    rows="holder of memory",
    is_sortable=True,
    suggested_for=(InputKind.MEMORY_SNAPSHOT,),
    also_reads=(InputKind.WEIGHTS, InputKind.MODEL, InputKind.TRACE),
    session_component="memory_profiler",
)
