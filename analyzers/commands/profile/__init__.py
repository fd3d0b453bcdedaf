"""`tfdebug profile`: times the steps, operators and kernels of a profiler's trace."""

from tfdebug.analyzers.commands.profile.options import ProfileOptions
from tfdebug.analyzers.core.command import Command, InputKind

COMMAND = Command(
    name="profile",
    summary="Where does a step's time go?",
    panel="Cost and code",
    options=ProfileOptions,
    rows="operator and kernel",
    is_sortable=True,
    suggested_for=(InputKind.TRACE,),
    also_reads=(InputKind.RUN, InputKind.RECORDING),
    session_component="profiler",
)
