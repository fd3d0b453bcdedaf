from typing import Annotated

from typer import Argument, Option

from tfdebug.cli.options import Gating, Listing, Output, Reading, Without


def optimizer(
    path: Annotated[str, Argument(metavar="PATH", help="A checkpoint's folder, or a file that holds the state.")],
    output: Output,
    listing: Listing,
    gating: Gating,
    reading: Annotated[Reading, Without("key")],
    weights: Annotated[str | None, Option(metavar="CKPT", help="The weights, if they do not lie beside it.")] = None,
) -> int:
    """Is the optimizer state sound, and how large are its updates?"""
    from tfdebug.analyzers.commands.optimizer.analyze import analyse_optimizer
    from tfdebug.analyzers.commands.optimizer.options import OptimizerOptions
    from tfdebug.analyzers.commands.optimizer.report import OptimizerReport
    from tfdebug.cli.session import analyse_each
    from tfdebug.cli.views.optimizer import SORT_KEYS
    from tfdebug.cli.views.ranking import check_sort_key

    check_sort_key(listing, SORT_KEYS)
    options = OptimizerOptions(reading.include or (), reading.exclude or (), reading.variant, weights)
    return analyse_each(
        [[path]],
        lambda _, gate, pool: analyse_optimizer(path, options, gate, pool),
        OptimizerReport,
        gating,
        output,
        listing,
        reading,
    )
