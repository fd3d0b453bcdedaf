"""The command `attention` as a function."""

from tfdebug._arguments import Words, gate_for, words
from tfdebug.analyzers.attention.attention import AttentionOptions, analyse_attention
from tfdebug.analyzers.attention.records import AttentionReport
from tfdebug.analyzers.heads.layout import FusedOrder
from tfdebug.analyzers.heads.order import HeadOptions
from tfdebug.analyzers.policy import GateOptions, PathLike
from tfdebug.analyzers.pool import Pool
from tfdebug.analyzers.report import FailOn
from tfdebug.loaders.load import Weights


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
    fail_on: FailOn | None = None,
    select: Words = (),
    ignore: Words = (),
    config: PathLike | None = None,
    baseline: PathLike | None = None,
    allow_incomplete: bool = False,
) -> AttentionReport:
    """Is any attention head dead, repeated or extreme, and what does each attend to?

    `source` is weights as for `inspect`, attention maps by name, or a recording.
    """
    gating = GateOptions(fail_on, words(select), words(ignore), config, baseline, allow_incomplete)
    gate = gate_for(gating, source, maps)
    chosen = (words(include), words(exclude), variant, key)
    options = AttentionOptions(*chosen, maps, step, HeadOptions(heads, qkv_order))
    with Pool(threads) as pool:
        return analyse_attention(source, options, gate, pool)
