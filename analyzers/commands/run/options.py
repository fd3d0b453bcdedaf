"""The options of `run`."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfdebug.analyzers.commands.energy.options import ENERGY_PANEL, PowerOptions
from tfdebug.analyzers.core.options import LogOptions, Selection, argument, flag


@dataclass(frozen=True, kw_only=True)
class RunOptions(PowerOptions, LogOptions, Selection):
    """`path` is the folder that a training job wrote to."""

    path: str = argument("The folder that a training job wrote to.", "DIR")
    log: str | None = flag(None, "The training log, if it lies outside the folder.", "FILE", is_path=True)
    against: str | None = flag(None, "Fail on a regression from this run.", "OTHER", is_path=True, is_judged=True)
    cache: bool = flag(True, "Read every checkpoint afresh, and cache nothing.")
    power_log: Sequence[str] = flag((), "A power log that lies outside the folder.", "FILE", ENERGY_PANEL, is_path=True)

    @property
    def asks_for_energy(self) -> bool:
        return bool(self.power_log) or self.has_power_options
