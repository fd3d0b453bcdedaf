"""The command `attention` as a function."""

from typing import Unpack

from tfdebug._functions.arguments import Gating, Words, gate_for, takes_urls, words
from tfdebug.analyzers.commands.attention.analyze import analyse_attention
from tfdebug.analyzers.commands.attention.options import AttentionOptions
from tfdebug.analyzers.commands.attention.report import AttentionReport
from tfdebug.analyzers.common.qkv_order import HeadOptions
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.model.heads.layout import FusedOrder
from tfdebug.loaders.types import Weights


@takes_urls
def attention(
    source: Weights,
    *,
    maps: Weights | None = None,
    step: int | None = None,
    heads: int | None = None,
    qkv_order: FusedOrder | None = None,
    include: Words = (),
    exclude: Words = (),
    variant: str | None = None,
    key: str | None = None,
    threads: int | None = None,
    cluster: str | None = None,
    **gating: Unpack[Gating],
) -> AttentionReport:
    """Is any attention head dead, repeated or extreme, and what does each attend to?

    `source` is weights as for `inspect`, attention maps by name, or a recording.
    """
    gate = gate_for(gating, source, maps)
    chosen = (words(include), words(exclude), variant, key)
    options = AttentionOptions(*chosen, maps, step, HeadOptions(heads, qkv_order))
    with Pool(threads, cluster=cluster) as pool:
        return analyse_attention(source, options, gate, pool)
