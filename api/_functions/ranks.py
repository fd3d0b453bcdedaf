"""`ranks` as a function."""

import os
from typing import Unpack

from tfdebug._functions.arguments import Gating, Words, gate_for, takes_urls, words
from tfdebug.analyzers.commands.ranks.analyze import analyse_ranks
from tfdebug.analyzers.commands.ranks.options import RanksOptions
from tfdebug.analyzers.commands.ranks.report import Layout, RanksReport
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.loaders.types import PathLike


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
    **gating: Unpack[Gating],
) -> RanksReport:
    """Do the ranks of a job agree? Each path is a folder of per-rank files, or else each is the file of one rank."""
    gate = gate_for(gating, *paths)
    options = RanksOptions(words(include), words(exclude), key, layout, world_size, time)
    with Pool(threads, cluster=cluster) as pool:
        return analyse_ranks([os.fspath(path) for path in paths], options, gate, pool)
