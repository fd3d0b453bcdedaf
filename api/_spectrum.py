"""`spectrum` as a function."""

from tfdebug._arguments import Words, gate_for, words
from tfdebug.analyzers.policy import GateOptions, PathLike
from tfdebug.analyzers.pool import Pool
from tfdebug.analyzers.report import FailOn
from tfdebug.analyzers.spectrum.records import SpectrumReport
from tfdebug.analyzers.spectrum.spectrum import SpectrumOptions, analyse_spectrum
from tfdebug.loaders.load import Weights


def spectrum(
    source: Weights,
    *,
    base: Weights | None = None,
    memory: int | None = None,
    traps: bool = False,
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
) -> SpectrumReport:
    """How much of its rank does each matrix, or each update from `base`, use? `memory` is in MiB.

    While it runs, NumPy's BLAS is held to one thread in the whole process.
    """
    gate = gate_for(
        GateOptions(fail_on, words(select), words(ignore), config, baseline, allow_incomplete), source, base
    )
    options = SpectrumOptions(words(include), words(exclude), variant, key, base, memory, traps)
    with Pool(threads) as pool:
        return analyse_spectrum(source, options, gate, pool)
