"""`ranks` as a function. Its keywords are the command's flags."""

import os

from tfdebug._arguments import Words, gate_for, takes_urls, words
from tfdebug.analyzers.policy import GateOptions, PathLike
from tfdebug.analyzers.pool import Pool
from tfdebug.analyzers.ranks.ranks import RanksOptions, analyse_ranks
from tfdebug.analyzers.ranks.records import Layout, RanksReport
from tfdebug.analyzers.report import FailOn


@takes_urls
def ranks(
    *paths: PathLike,
    include: Words = (),
    exclude: Words = (),
    key: str | None = None,
    layout: Layout | None = None,
    world_size: int | None = None,
    time: str | None = None,
    threads: int | None = None,
    cluster: str | None = None,
    fail_on: FailOn | None = None,
    select: Words = (),
    ignore: Words = (),
    config: PathLike | None = None,
    baseline: PathLike | None = None,
    allow_incomplete: bool = False,
) -> RanksReport:
    """Do the ranks of a job agree? Each path is a folder of per-rank files, or else each is the file of one rank."""
    gate = gate_for(GateOptions(fail_on, words(select), words(ignore), config, baseline, allow_incomplete), *paths)
    options = RanksOptions(words(include), words(exclude), key, layout, world_size, time)
    with Pool(threads, cluster=cluster) as pool:
        return analyse_ranks([os.fspath(path) for path in paths], options, gate, pool)
