"""`gradients` as a function."""

from typing import Unpack

from msgspec import structs

from tfdebug._functions.arguments import Gating, Words, gate_for, takes_urls, words
from tfdebug.analyzers.commands.gradients.analyze import analyse_gradients
from tfdebug.analyzers.commands.gradients.options import GradientOptions
from tfdebug.analyzers.commands.gradients.report import GradientsReport
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.loaders.types import Weights


@takes_urls
def gradients(
    *dumps: Weights | list[Weights],
    include: Words = (),
    exclude: Words = (),
    variant: str | None = None,
    key: str | None = None,
    weights: Weights | None = None,
    loss_scale: float | None = None,
    threshold: float | None = None,
    threads: int | None = None,
    cluster: str | None = None,
    **gating: Unpack[Gating],
) -> GradientsReport:
    """Do gradients explode, vanish or stop, and where? Each is a source as for `inspect`; several form a series."""
    sources = [source for dump in dumps for source in (dump if isinstance(dump, list) else [dump])]
    gate = gate_for(gating, *sources)
    options = GradientOptions(words(include), words(exclude), variant, key, weights, loss_scale, threshold)
    with Pool(threads, cluster=cluster) as pool:
        report = analyse_gradients(sources, options, gate, pool)
    return structs.replace(report, tensors=list(report.tensors))
