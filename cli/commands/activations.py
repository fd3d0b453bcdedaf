from typing import Annotated

from typer import Argument, Option

from tfdebug.cli.options import Gating, Listing, Output, Reading, only_key


def activations(
    dump: Annotated[str, Argument(metavar="DUMP", help="A recording, or module outputs saved by name.")],
    output: Output,
    listing: Listing,
    gating: Gating,
    reading: Reading,
    other: Annotated[str | None, Argument(metavar="[OTHER]", help="A dump of the same input to compare.")] = None,
    step: Annotated[int | None, Option(metavar="N", help="Which step of a recording.")] = None,
    channel_axis: Annotated[int | None, Option(metavar="N", help="By default the last, or 1 for images.")] = None,
    rename: Annotated[
        list[str] | None, Option(metavar="REGEX=REPLACEMENT", help="Respell one side's names to pair them.")
    ] = None,
    rtol: Annotated[float | None, Option(metavar="X", help="Fail where the relative error passes this.")] = None,
) -> int:
    """What do the modules give out, and where do two runs part?"""
    from tfdebug.analyzers.commands.activations.analyze import analyse_activations
    from tfdebug.analyzers.commands.activations.options import ActivationsOptions
    from tfdebug.analyzers.commands.activations.report import ActivationsReport
    from tfdebug.cli.session import analyse_each

    chosen = (reading.include or (), reading.exclude or (), reading.variant, only_key(reading))
    options = ActivationsOptions(*chosen, step, channel_axis, rename or (), rtol)
    return analyse_each(
        [[dump] if other is None else [dump, other]],
        lambda _, gate, pool: analyse_activations(dump, other, options, gate, pool),
        ActivationsReport,
        gating,
        output,
        listing,
        reading,
    )
