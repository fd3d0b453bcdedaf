"""`spectrum` as a function."""

from typing import Unpack

from tfdebug._functions.arguments import Gating, Words, gate_for, takes_urls, words
from tfdebug.analyzers.commands.spectrum.analyze import analyse_spectrum
from tfdebug.analyzers.commands.spectrum.options import SpectrumOptions
from tfdebug.analyzers.commands.spectrum.report import SpectrumReport
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.loaders.types import Weights


@takes_urls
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
    cluster: str | None = None,
    **gating: Unpack[Gating],
) -> SpectrumReport:
    """How much of its rank does each matrix, or each update from `base`, use? `memory` is in MiB.

    While it runs, NumPy's BLAS is held to one thread in the whole process.
    """
    gate = gate_for(gating, source, base)
    options = SpectrumOptions(words(include), words(exclude), variant, key, base, memory, traps)
    with Pool(threads, cluster=cluster) as pool:
        return analyse_spectrum(source, options, gate, pool)
