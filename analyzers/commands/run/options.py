"""What a look at a run can be told."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfdebug.analyzers.commands.energy.options import EnergyOptions


@dataclass(frozen=True)
class Selection:
    """Which tensors of each checkpoint are read."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    variant: str | None = None
    key: str | None = None


@dataclass(frozen=True)
class RunOptions:
    selection: Selection = Selection()
    log: str | None = None
    loss: str | None = None
    against: str | None = None
    cache: bool = True
    power_logs: Sequence[str] = ()
    energy: EnergyOptions | None = None
    """If None, no power log is looked for."""
