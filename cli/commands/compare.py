from typing import Annotated

from typer import Argument, Option

from tfdebug.cli.options import Gating, Listing, Output, Reading

_EXPECT = "Expectations"


def compare(
    a: Annotated[str, Argument(metavar="A", help="The earlier weights: a file, a model folder or a shard index.")],
    b: Annotated[str, Argument(metavar="B", help="The later weights.")],
    output: Output,
    listing: Listing,
    gating: Gating,
    reading: Reading,
    tensor: Annotated[str | None, Option(metavar="NAME", help="Show one pair in depth.")] = None,
    rename: Annotated[
        list[str] | None, Option(metavar="REGEX=REPLACEMENT", help="Respell one side's names to pair them.")
    ] = None,
    expect_equal: Annotated[
        bool, Option("--expect-equal", help="Fail unless all values are equal.", rich_help_panel=_EXPECT)
    ] = False,
    rtol: Annotated[
        float | None, Option(metavar="X", help="Relative tolerance, as in numpy.isclose.", rich_help_panel=_EXPECT)
    ] = None,
    atol: Annotated[float | None, Option(metavar="X", help="Absolute tolerance.", rich_help_panel=_EXPECT)] = None,
    expect_frozen: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Fail if these tensors moved.", rich_help_panel=_EXPECT)
    ] = None,
    expect_changed: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Fail if these tensors did not move.", rich_help_panel=_EXPECT)
    ] = None,
    adapter: Annotated[
        str | None, Option(metavar="DIR", help="Fail unless B is A with this LoRA merged in.", rich_help_panel=_EXPECT)
    ] = None,
) -> int:
    """What changed, by how much, and what kind of change is it?"""
    from tfdebug.analyzers.commands.compare.analyze import compare_weights
    from tfdebug.analyzers.commands.compare.options import CompareOptions
    from tfdebug.analyzers.commands.compare.report import CompareReport
    from tfdebug.cli.session import analyse_each
    from tfdebug.cli.views.compare import SORT_KEYS
    from tfdebug.cli.views.ranking import check_sort_key

    check_sort_key(listing, SORT_KEYS)
    options = CompareOptions(
        include=reading.include or (),
        exclude=reading.exclude or (),
        variant=reading.variant,
        keys=reading.key or (),
        rename=rename or (),
        tensor=tensor,
        adapter=adapter,
        expect_equal=expect_equal,
        rtol=rtol,
        atol=atol,
        expect_frozen=expect_frozen or (),
        expect_changed=expect_changed or (),
    )
    return analyse_each(
        [[a, b]],
        lambda _, gate, pool: compare_weights(a, b, options, gate, pool),
        CompareReport,
        gating,
        output,
        listing,
        reading,
    )
