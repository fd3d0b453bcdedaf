"""`architecture` as a function."""

from tfdebug._arguments import Words, gate_for, words
from tfdebug.analyzers.architecture.architecture import analyse_architecture
from tfdebug.analyzers.architecture.records import ArchitectureReport
from tfdebug.analyzers.policy import GateOptions, PathLike
from tfdebug.analyzers.pool import Pool
from tfdebug.analyzers.report import FailOn
from tfdebug.loaders.load import Weights


def architecture(
    source: Weights,
    *,
    variant: str | None = None,
    key: str | None = None,
    fail_on: FailOn | None = None,
    select: Words = (),
    ignore: Words = (),
    config: PathLike | None = None,
    baseline: PathLike | None = None,
    allow_incomplete: bool = False,
) -> ArchitectureReport:
    """What is this model made of, and does its config agree? Only headers are read."""
    gate = gate_for(GateOptions(fail_on, words(select), words(ignore), config, baseline, allow_incomplete), source)
    with Pool(1) as pool:
        return analyse_architecture(source, variant, key, gate, pool)
