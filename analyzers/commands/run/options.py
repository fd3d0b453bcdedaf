"""The options of `run`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tfdebug.analyzers.commands.energy.options import ENERGY_PANEL, PowerOptions
from tfdebug.analyzers.core.options import LogOptions, Selection, argument, flag
from tfdebug.loaders.errors import TfdebugError

MAX_RUNS = 1000
"""How many runs one report can hold."""


@dataclass(frozen=True, kw_only=True)
class RunOptions(PowerOptions, LogOptions, Selection):
    """`path` is the folder that a training job wrote to, or a folder of runs. Several get a row each in `runs`."""

    path: str = argument("The folder that a training job wrote to, or a folder of runs.", "DIR")
    more: Sequence[str] = argument("More runs, to compare in a table.", "[DIR]...", default=())
    log: str | None = flag(
        None, "The training log or the job's output, if it is outside the folder.", "FILE", is_path=True
    )
    against: str | None = flag(
        None, "Fail if the metrics are worse than in the run OTHER.", "OTHER", is_path=True, is_judged=True
    )
    max_runs: int = flag(50, "In a folder of runs, check only the newest N.", "N", low=1, high=MAX_RUNS)
    cache: bool = flag(True, "Read every checkpoint again, without using the cache.")
    power_log: Sequence[str] = flag((), "A power log, if it is outside the folder.", "FILE", ENERGY_PANEL, is_path=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.paths) > MAX_RUNS:
            raise TfdebugError(f"{len(self.paths):,} runs were given, and the limit is {MAX_RUNS:,}")
        if self.more and (self.log is not None or self.asks_for_energy):
            raise TfdebugError("--log and the energy options apply to one run, but several were given")

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Builds the options, and refuses several paths for the command line's modes that follow one run."""
        if values.get("more") and (values.get("watch") or values.get("print_last_good")):
            raise TfdebugError("--watch and --print-last-good follow one run, but several were given")
        return super().from_values(values)

    @property
    def paths(self) -> tuple[str, ...]:
        return self.path, *self.more

    @property
    def asks_for_energy(self) -> bool:
        return bool(self.power_log) or self.has_power_options
