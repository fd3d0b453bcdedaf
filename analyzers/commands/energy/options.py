"""The options of `energy`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tfdebug.analyzers.core.options import Options, argument, flag
from tfdebug.loaders.errors import TfdebugError

ENERGY_PANEL = "Energy"


def _flag(help: str, metavar: str, low: float | None = None, high: float | None = None) -> Any:
    return flag(None, help, metavar, ENERGY_PANEL, low=low, high=high)


@dataclass(frozen=True, kw_only=True)
class PowerOptions(Options):
    """What `energy` and `run` can be told about power. Nothing here has a default, since any would be invented."""

    pue: float | None = _flag(
        "Power usage effectiveness: the facility's power over that of its machines.", "RATIO", 1, 10
    )
    grid_intensity: float | None = _flag("The grid's emissions, in grams of CO2e per kWh.", "GRAMS", 0, 5000)
    price: float | None = _flag("The price of one kWh, in any currency.", "AMOUNT", 0, 10**9)
    watts: float | None = _flag(
        "Estimate without a power log, from this mean draw of each GPU in watts.", "W", 1e-3, 10**9
    )
    gpus: int | None = _flag(
        "The number of GPUs: for --watts, or in a power log that does not name them.", "N", 1, 2**20
    )
    hours: float | None = _flag("The duration for --watts, in hours. By default, the training log's.", "H", 1e-6, 10**6)
    columns: str | None = _flag(
        "The fields given to nvidia-smi's --query-gpu, if the power log has no header.", "FIELDS"
    )
    sample_interval: float | None = _flag(
        "Seconds between readings, if the power log has no timestamps.", "SECONDS", 1e-3, 86400
    )
    utc_offset: float | None = _flag("The power log's time zone, in hours ahead of UTC.", "HOURS", -12, 14)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hours is not None and self.watts is None:
            raise TfdebugError("--hours needs --watts; a power log has its own duration")

    @property
    def has_power_options(self) -> bool:
        return PowerOptions.from_values(vars(self)) != PowerOptions()

    @property
    def stated_watts(self) -> float | None:
        """The draw of all the GPUs together, if `watts` is given."""
        return None if self.watts is None else self.watts * (self.gpus or 1)


@dataclass(frozen=True, kw_only=True)
class EnergyOptions(PowerOptions):
    """`paths` are power logs or folders; with `watts`, a run's folder or its training log."""

    not_offered = ("utc_offset",)

    paths: Sequence[str] = argument(
        "Power logs or folders; with --watts, a run's folder or its training log.", "[PATH]...", default=()
    )
