"""What `energy` and `run` can be told about power. Nothing here has a default: any would be invented."""

from dataclasses import dataclass

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.power.load import Hints
from tfdebug.loaders.training.power.rows import MAX_GPUS

_RANGES = {
    "watts": (1e-3, 10**9),
    "gpus": (1, 256 * MAX_GPUS),
    "hours": (1e-6, 10**6),
    "pue": (1, 10),
    "grid_intensity": (0, 5000),
    "price": (0, 10**9),
    "sample_interval": (1e-3, 86400),
    "utc_offset": (-12, 14),
}


@dataclass(frozen=True)
class EnergyOptions:
    watts: float | None = None
    gpus: int | None = None
    hours: float | None = None
    pue: float | None = None
    grid_intensity: float | None = None
    price: float | None = None
    columns: str | None = None
    sample_interval: float | None = None
    utc_offset: float | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise TfdebugError(f"--{name.replace('_', '-')} is {value:g}, and must be from {low:g} to {high:,}")
        if self.hours is not None and self.watts is None:
            raise TfdebugError("--hours needs --watts; a power log has its own duration")

    @property
    def hints(self) -> Hints:
        return Hints(self.columns.split(",") if self.columns else (), self.gpus, self.sample_interval)

    @property
    def stated_watts(self) -> float | None:
        """Of all the GPUs."""
        return None if self.watts is None else self.watts * (self.gpus or 1)
