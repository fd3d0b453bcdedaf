"""`profile` as a function."""

import os
from typing import Unpack

from tfdebug._functions.arguments import Gating, gate_for, takes_urls
from tfdebug.analyzers.commands.profile.analyze import analyse_profile
from tfdebug.analyzers.commands.profile.report import ProfileReport
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.loaders.types import PathLike


@takes_urls
def profile(
    path: PathLike,
    *,
    against: PathLike | None = None,
    **gating: Unpack[Gating],
) -> ProfileReport:
    """Where does a step's time go? `path` is a torch.profiler trace, or a folder of them."""
    gate = gate_for(gating, path, against)
    with Pool(1) as pool:
        return analyse_profile(os.fspath(path), None if against is None else os.fspath(against), gate, pool)
