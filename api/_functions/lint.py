"""`lint` as a function."""

import os
from typing import Unpack

from tfdebug._functions.arguments import Gating, gate_for, takes_urls
from tfdebug.analyzers.commands.lint.analyze import analyse_scripts
from tfdebug.analyzers.commands.lint.report import LintReport
from tfdebug.loaders.types import PathLike


@takes_urls
def lint(
    path: PathLike,
    *more: PathLike,
    **gating: Unpack[Gating],
) -> LintReport:
    """Do these scripts, notebooks or folders of them make a well-known mistake of PyTorch training?"""
    gate = gate_for(gating, path, *more)
    return analyse_scripts([os.fspath(each) for each in (path, *more)], gate)
