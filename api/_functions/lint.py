"""`lint` as a function."""

import os
from typing import Unpack

from tfdebug._functions.arguments import Gating, gate_for, takes_urls
from tfdebug.analyzers.lint.lint import analyse_scripts
from tfdebug.analyzers.lint.records import LintReport
from tfdebug.analyzers.policy import PathLike


@takes_urls
def lint(
    path: PathLike,
    *more: PathLike,
    **gating: Unpack[Gating],
) -> LintReport:
    """Do these scripts, notebooks or folders of them make a well-known mistake of PyTorch training?"""
    gate = gate_for(gating, path, *more)
    return analyse_scripts([os.fspath(each) for each in (path, *more)], gate)
