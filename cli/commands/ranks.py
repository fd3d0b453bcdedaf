from typing import Annotated, Literal

from typer import Argument, Option

from tfdebug.cli.options import Gating, Listing, Output, Reading, Without, only_key


def ranks(
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Folders of per-rank files, or each rank's file.")],
    output: Output,
    listing: Listing,
    gating: Gating,
    reading: Annotated[Reading, Without("variant")],
    layout: Annotated[
        Literal["data", "tensor", "partitioned"] | None,
        Option(metavar="KIND", help="data, tensor or partitioned. By default, what the files suggest."),
    ] = None,
    world_size: Annotated[int | None, Option(min=1, metavar="N", help="How many ranks there should be.")] = None,
    time: Annotated[str | None, Option(metavar="COLUMN", help="The logs' column to find stragglers by.")] = None,
) -> int:
    """Do the ranks of a job agree, and which went wrong first?"""
    from tfdebug.analyzers.commands.ranks.analyze import analyse_ranks
    from tfdebug.analyzers.commands.ranks.options import RanksOptions
    from tfdebug.analyzers.commands.ranks.report import RanksReport
    from tfdebug.cli.session import analyse_each

    options = RanksOptions(reading.include or (), reading.exclude or (), only_key(reading), layout, world_size, time)
    return analyse_each(
        [paths],
        lambda _, gate, pool: analyse_ranks(paths, options, gate, pool),
        RanksReport,
        gating,
        output,
        listing,
        reading,
    )
