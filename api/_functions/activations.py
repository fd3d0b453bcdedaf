"""`activations` as a function."""

from typing import Unpack

from tfdebug._functions.arguments import Gating, Words, gate_for, takes_urls, words
from tfdebug.analyzers.commands.activations.analyze import analyse_activations
from tfdebug.analyzers.commands.activations.options import ActivationsOptions
from tfdebug.analyzers.commands.activations.report import ActivationsReport
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.loaders.types import Weights


@takes_urls
def activations(
    dump: Weights,
    other: Weights | None = None,
    *,
    include: Words = (),
    exclude: Words = (),
    variant: str | None = None,
    key: str | None = None,
    step: int | None = None,
    channel_axis: int | None = None,
    rename: Words = (),
    rtol: float | None = None,
    threads: int | None = None,
    cluster: str | None = None,
    **gating: Unpack[Gating],
) -> ActivationsReport:
    """What do the modules give out? With `other`, where do the two part? Each is a recording, a file or a mapping."""
    gate = gate_for(gating, dump, other)
    options = ActivationsOptions(words(include), words(exclude), variant, key, step, channel_axis, words(rename), rtol)
    with Pool(threads, cluster=cluster) as pool:
        return analyse_activations(dump, other, options, gate, pool)
