"""`run` as a function."""

import os

from tfdebug._arguments import Words, gate_for, words
from tfdebug.analyzers.policy import GateOptions, PathLike
from tfdebug.analyzers.pool import Pool
from tfdebug.analyzers.report import FailOn
from tfdebug.analyzers.run.options import RunOptions, Selection
from tfdebug.analyzers.run.records import RunReport
from tfdebug.analyzers.run.run import analyse_run


def run(
    path: PathLike,
    *,
    log: PathLike | None = None,
    loss: str | None = None,
    against: PathLike | None = None,
    cache: bool = True,
    include: Words = (),
    exclude: Words = (),
    variant: str | None = None,
    key: str | None = None,
    threads: int | None = None,
    fail_on: FailOn | None = None,
    select: Words = (),
    ignore: Words = (),
    config: PathLike | None = None,
    baseline: PathLike | None = None,
    allow_incomplete: bool = False,
) -> RunReport:
    """What broke first in the training run that wrote to this folder, and where does it resume?"""
    gate = gate_for(
        GateOptions(fail_on, words(select), words(ignore), config, baseline, allow_incomplete), path, against
    )
    selection = Selection(tuple(words(include)), tuple(words(exclude)), variant, key)
    given_log, other = (None if each is None else os.fspath(each) for each in (log, against))
    with Pool(threads) as pool:
        return analyse_run(os.fspath(path), RunOptions(selection, given_log, loss, other, cache), gate, pool)
