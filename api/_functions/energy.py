"""`energy` as a function."""

import os
from typing import Unpack

from tfdebug._functions.arguments import Gating, gate_for, takes_urls
from tfdebug.analyzers.commands.energy.analyze import analyse_energy
from tfdebug.analyzers.commands.energy.options import EnergyOptions
from tfdebug.analyzers.commands.energy.report import EnergyReport
from tfdebug.loaders.types import PathLike


@takes_urls
def energy(
    *paths: PathLike,
    watts: float | None = None,
    gpus: int | None = None,
    hours: float | None = None,
    pue: float | None = None,
    grid_intensity: float | None = None,
    price: float | None = None,
    columns: str | None = None,
    sample_interval: float | None = None,
    **gating: Unpack[Gating],
) -> EnergyReport:
    """What did the GPUs draw? `paths` are power logs or folders; with `watts`, a run's folder or its training log."""
    gate = gate_for(gating, *paths)
    options = EnergyOptions(watts, gpus, hours, pue, grid_intensity, price, columns, sample_interval)
    return analyse_energy([os.fspath(path) for path in paths], options, gate)
