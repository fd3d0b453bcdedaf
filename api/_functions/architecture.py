"""`architecture` as a function."""

from typing import Unpack

from tfdebug._functions.arguments import Gating, gate_for, takes_urls
from tfdebug.analyzers.commands.architecture.analyze import analyse_architecture
from tfdebug.analyzers.commands.architecture.report import ArchitectureReport
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.loaders.types import Weights


@takes_urls
def architecture(
    source: Weights,
    *,
    variant: str | None = None,
    key: str | None = None,
    **gating: Unpack[Gating],
) -> ArchitectureReport:
    """What is this model made of, and does its config agree? Only headers are read."""
    gate = gate_for(gating, source)
    with Pool(1) as pool:
        return analyse_architecture(source, variant, key, gate, pool)
