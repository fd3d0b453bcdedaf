from typing import Annotated

from typer import Argument, Option

from tfdebug.cli.options import Gating, Listing, Output


def profile(
    trace: Annotated[str, Argument(metavar="TRACE", help="A torch.profiler trace, gzipped or not, or their folder.")],
    output: Output,
    listing: Listing,
    gating: Gating,
    against: Annotated[str | None, Option(metavar="OTHER", help="Fail on a regression from this trace.")] = None,
) -> int:
    """Where does a step's time go?"""
    from tfdebug.analyzers.commands.profile.analyze import analyse_profile
    from tfdebug.analyzers.commands.profile.report import ProfileReport
    from tfdebug.cli.session import analyse_each
    from tfdebug.cli.views.profile import SORT_KEYS
    from tfdebug.cli.views.ranking import check_sort_key

    check_sort_key(listing, SORT_KEYS)
    return analyse_each(
        [[trace] if against is None else [trace, against]],
        lambda _, gate, pool: analyse_profile(trace, against, gate, pool),
        ProfileReport,
        gating,
        output,
        listing,
    )
