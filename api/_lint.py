"""`lint` as a function. Its keywords are the command's flags."""

import os

from tfdebug._arguments import Words, gate_for, takes_urls, words
from tfdebug.analyzers.lint.lint import analyse_scripts
from tfdebug.analyzers.lint.records import LintReport
from tfdebug.analyzers.policy import GateOptions, PathLike
from tfdebug.analyzers.report import FailOn


@takes_urls
def lint(
    path: PathLike,
    *more: PathLike,
    fail_on: FailOn | None = None,
    select: Words = (),
    ignore: Words = (),
    config: PathLike | None = None,
    baseline: PathLike | None = None,
    allow_incomplete: bool = False,
) -> LintReport:
    """Do these scripts, notebooks or folders of them make a well-known mistake of PyTorch training?"""
    gate = gate_for(GateOptions(fail_on, words(select), words(ignore), config, baseline, allow_incomplete), path, *more)
    return analyse_scripts([os.fspath(each) for each in (path, *more)], gate)
