from typing import Annotated

from typer import Argument

from tfdebug.cli.options import Gating, Listing, Output, Reading, Without, only_key


def architecture(
    path: Annotated[str, Argument(metavar="PATH", help="A file, a model folder or a shard index.")],
    output: Output,
    listing: Listing,
    gating: Gating,
    reading: Annotated[Reading, Without("include", "exclude", "threads", "cluster")],
) -> int:
    """What is this model made of, and does its config agree?"""
    from tfdebug.analyzers.commands.architecture.analyze import analyse_architecture
    from tfdebug.analyzers.commands.architecture.report import ArchitectureReport
    from tfdebug.cli.session import analyse_each
    from tfdebug.cli.views.architecture import SORT_KEYS
    from tfdebug.cli.views.ranking import check_sort_key

    check_sort_key(listing, SORT_KEYS)
    key = only_key(reading)
    return analyse_each(
        [[path]],
        lambda _, gate, pool: analyse_architecture(path, reading.variant, key, gate, pool),
        ArchitectureReport,
        gating,
        output,
        listing,
        reading,
    )
