"""`energy` as a function. Its keywords are the command's flags."""

import os

from tfdebug._arguments import Words, gate_for, takes_urls, words
from tfdebug.analyzers.energy.energy import analyse_energy
from tfdebug.analyzers.energy.options import EnergyOptions
from tfdebug.analyzers.energy.records import EnergyReport
from tfdebug.analyzers.policy import GateOptions, PathLike
from tfdebug.analyzers.report import FailOn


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
    fail_on: FailOn | None = None,
    select: Words = (),
    ignore: Words = (),
    config: PathLike | None = None,
    baseline: PathLike | None = None,
    allow_incomplete: bool = False,
) -> EnergyReport:
    """What did the GPUs draw? `paths` are power logs or folders; with `watts`, a run's folder or its training log."""
    gate = gate_for(GateOptions(fail_on, words(select), words(ignore), config, baseline, allow_incomplete), *paths)
    options = EnergyOptions(watts, gpus, hours, pue, grid_intensity, price, columns, sample_interval)
    return analyse_energy([os.fspath(path) for path in paths], options, gate)
