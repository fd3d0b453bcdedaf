from typing import Annotated

from typer import Argument, Option

from tfdebug.cli.options import Gating, Heads, Listing, Output, Reading, only_key


def saliency(
    path: Annotated[str, Argument(metavar="PATH", help="Weights, or a recording.")],
    output: Output,
    listing: Listing,
    gating: Gating,
    reading: Reading,
    layout: Heads,
    gradients: Annotated[str | None, Option(metavar="DUMP", help="Their gradients, or a recording.")] = None,
    input_gradients: Annotated[
        str | None, Option(metavar="DUMP", help="A batch's embeddings and their gradient, or a recording.")
    ] = None,
    step: Annotated[int | None, Option(metavar="N", help="Which step's dumps. By default, the latest.")] = None,
    token: Annotated[
        list[str] | None, Option(metavar="TEXT", help="List this token's nearest neighbours; id:N names a row.")
    ] = None,
) -> int:
    """Which weights and tokens does the loss depend on, and which tokens were barely trained?"""
    from tfdebug.analyzers.commands.saliency.analyze import analyse_saliency
    from tfdebug.analyzers.commands.saliency.options import SaliencyOptions
    from tfdebug.analyzers.commands.saliency.report import SaliencyReport
    from tfdebug.analyzers.common.qkv_order import HeadOptions
    from tfdebug.cli.session import analyse_each
    from tfdebug.cli.views.ranking import check_sort_key
    from tfdebug.cli.views.saliency import SORT_KEYS

    check_sort_key(listing, SORT_KEYS)
    chosen = (reading.include or (), reading.exclude or (), reading.variant, only_key(reading))
    heads = HeadOptions(layout.heads, layout.qkv_order)
    options = SaliencyOptions(*chosen, gradients, input_gradients, step, token or (), heads)
    return analyse_each(
        [[path, *filter(None, [gradients, input_gradients])]],
        lambda _, gate, pool: analyse_saliency(path, options, gate, pool),
        SaliencyReport,
        gating,
        output,
        listing,
        reading,
    )
