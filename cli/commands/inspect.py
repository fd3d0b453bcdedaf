from typing import Annotated, Literal

from typer import Argument, Option

from tfdebug.cli.options import Gating, Listing, Output, Reading, only_key


def inspect(
    paths: Annotated[list[str], Argument(metavar="PATH...", help="A file, a model folder or a shard index.")],
    output: Output,
    listing: Listing,
    gating: Gating,
    reading: Reading,
    tensor: Annotated[str | None, Option(metavar="NAME", help="Show one tensor in depth.")] = None,
    cast: Annotated[
        Literal["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"] | None,
        Option(
            metavar="DTYPE",
            help="Report what would overflow or flush to zero in float16, bfloat16, float8_e4m3fn or float8_e5m2.",
        ),
    ] = None,
    headers_only: Annotated[bool, Option("--headers-only", help="Check files and structure; read no values.")] = False,
    verify: Annotated[bool, Option("--verify", help="Check the files' checksums, where they have any.")] = False,
) -> int:
    """Are these weights healthy?"""
    from tfdebug.analyzers.commands.inspect.analyze import inspect_weights
    from tfdebug.analyzers.commands.inspect.options import InspectOptions
    from tfdebug.analyzers.commands.inspect.report import InspectReport
    from tfdebug.cli.session import analyse_each
    from tfdebug.cli.views.inspect import SORT_KEYS
    from tfdebug.cli.views.ranking import check_sort_key

    check_sort_key(listing, SORT_KEYS)
    chosen = (reading.include or (), reading.exclude or (), reading.variant, only_key(reading))
    options = InspectOptions(*chosen, headers_only, tensor, cast, verify)
    return analyse_each(
        [[path] for path in paths],
        lambda group, gate, pool: inspect_weights(group[0], options, gate, pool),
        InspectReport,
        gating,
        output,
        listing,
        reading,
    )
