"""`tfdebug inspect`: judges one set of weights."""

from tfdebug.analyzers.commands.inspect.options import InspectOptions
from tfdebug.analyzers.core.command import Command, InputKind

COMMAND = Command(
    name="inspect",
    summary="Are these weights healthy?",
    panel="Diagnose",
    options=InspectOptions,
    has_workers=True,
    rows="tensor",
    is_sortable=True,
    suggested_for=(InputKind.WEIGHTS, InputKind.MODEL),
    session_component="health_checker",
)
