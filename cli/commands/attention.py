from typing import Annotated

from typer import Argument, Option

from tfdebug.cli.options import Gating, Heads, Listing, Output, Reading, only_key


def attention(
    path: Annotated[str, Argument(metavar="PATH", help="Weights, a dump of attention maps, or a recording.")],
    output: Output,
    listing: Listing,
    gating: Gating,
    reading: Reading,
    layout: Heads,
    maps: Annotated[str | None, Option(metavar="DUMP", help="Maps or a recording, to go with the weights.")] = None,
    step: Annotated[int | None, Option(metavar="N", help="Which step's maps. By default, the latest.")] = None,
) -> int:
    """Is any attention head dead, repeated or extreme, and what does each attend to?"""
    from tfdebug.analyzers.commands.attention.analyze import analyse_attention
    from tfdebug.analyzers.commands.attention.options import AttentionOptions
    from tfdebug.analyzers.commands.attention.report import AttentionReport
    from tfdebug.analyzers.common.qkv_order import HeadOptions
    from tfdebug.cli.session import analyse_each
    from tfdebug.cli.views.attention import SORT_KEYS
    from tfdebug.cli.views.ranking import check_sort_key

    check_sort_key(listing, SORT_KEYS)
    chosen = (reading.include or (), reading.exclude or (), reading.variant, only_key(reading))
    options = AttentionOptions(*chosen, maps, step, HeadOptions(layout.heads, layout.qkv_order))
    return analyse_each(
        [[path, *filter(None, [maps])]],
        lambda _, gate, pool: analyse_attention(path, options, gate, pool),
        AttentionReport,
        gating,
        output,
        listing,
        reading,
    )
