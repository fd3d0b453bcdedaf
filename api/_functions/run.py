"""`run` as a function."""

import os
from typing import Unpack

from tfdebug._functions.arguments import Gating, Words, gate_for, takes_urls, words
from tfdebug.analyzers.commands.energy.options import EnergyOptions
from tfdebug.analyzers.commands.run.analyze import analyse_run
from tfdebug.analyzers.commands.run.options import RunOptions, Selection
from tfdebug.analyzers.commands.run.report import RunReport
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.loaders.types import PathLike


@takes_urls
def run(
    path: PathLike,
    *,
    log: PathLike | None = None,
    loss: str | None = None,
    against: PathLike | None = None,
    cache: bool = True,
    power_log: PathLike | list[PathLike] | None = None,
    watts: float | None = None,
    gpus: int | None = None,
    hours: float | None = None,
    pue: float | None = None,
    grid_intensity: float | None = None,
    price: float | None = None,
    columns: str | None = None,
    sample_interval: float | None = None,
    utc_offset: float | None = None,
    include: Words = (),
    exclude: Words = (),
    variant: str | None = None,
    key: str | None = None,
    threads: int | None = None,
    cluster: str | None = None,
    **gating: Unpack[Gating],
) -> RunReport:
    """What broke first in the training run that wrote to this folder, and where does it resume?"""
    gate = gate_for(gating, path, against)
    selection = Selection(tuple(words(include)), tuple(words(exclude)), variant, key)
    given_log, other = (None if each is None else os.fspath(each) for each in (log, against))
    power_logs = [power_log] if isinstance(power_log, str | os.PathLike) else power_log or []
    energy = EnergyOptions(watts, gpus, hours, pue, grid_intensity, price, columns, sample_interval, utc_offset)
    options = RunOptions(selection, given_log, loss, other, cache, [os.fspath(each) for each in power_logs], energy)
    with Pool(threads, cluster=cluster) as pool:
        return analyse_run(os.fspath(path), options, gate, pool)
