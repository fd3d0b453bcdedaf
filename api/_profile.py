"""`profile` as a function. Its keywords are the command's flags."""

import os

from tfdebug._arguments import Words, gate_for, takes_urls, words
from tfdebug.analyzers.policy import GateOptions, PathLike
from tfdebug.analyzers.pool import Pool
from tfdebug.analyzers.profile.profile import analyse_profile
from tfdebug.analyzers.profile.records import ProfileReport
from tfdebug.analyzers.report import FailOn


@takes_urls
def profile(
    path: PathLike,
    *,
    against: PathLike | None = None,
    fail_on: FailOn | None = None,
    select: Words = (),
    ignore: Words = (),
    config: PathLike | None = None,
    baseline: PathLike | None = None,
    allow_incomplete: bool = False,
) -> ProfileReport:
    """Where does a step's time go? `path` is a torch.profiler trace, or a folder of them."""
    options = GateOptions(fail_on, words(select), words(ignore), config, baseline, allow_incomplete)
    gate = gate_for(options, path, against)
    with Pool(1) as pool:
        return analyse_profile(os.fspath(path), None if against is None else os.fspath(against), gate, pool)
