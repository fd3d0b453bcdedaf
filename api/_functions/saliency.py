"""The command `saliency` as a function."""

from typing import Unpack

from tfdebug._functions.arguments import Gating, Words, gate_for, takes_urls, words
from tfdebug.analyzers.commands.saliency.analyze import analyse_saliency
from tfdebug.analyzers.commands.saliency.options import SaliencyOptions
from tfdebug.analyzers.commands.saliency.report import SaliencyReport
from tfdebug.analyzers.common.qkv_order import HeadOptions
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.model.heads.layout import FusedOrder
from tfdebug.loaders.types import Weights


@takes_urls
def saliency(
    source: Weights,
    *,
    gradients: Weights | None = None,
    input_gradients: Weights | None = None,
    step: int | None = None,
    token: Words = (),
    heads: int | None = None,
    qkv_order: FusedOrder | None = None,
    include: Words = (),
    exclude: Words = (),
    variant: str | None = None,
    key: str | None = None,
    threads: int | None = None,
    cluster: str | None = None,
    **gating: Unpack[Gating],
) -> SaliencyReport:
    """Which weights and tokens does the loss depend on, and which tokens were barely trained?

    `source` is weights as for `inspect`, or a recording. Each dump is a path, a recording, or tensors by name.
    """
    gate = gate_for(gating, source, gradients, input_gradients)
    chosen = (words(include), words(exclude), variant, key)
    options = SaliencyOptions(*chosen, gradients, input_gradients, step, words(token), HeadOptions(heads, qkv_order))
    with Pool(threads, cluster=cluster) as pool:
        return analyse_saliency(source, options, gate, pool)
