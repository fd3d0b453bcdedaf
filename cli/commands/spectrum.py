from typing import Annotated

from typer import Argument, Option

from tfdebug.cli.options import Gating, Listing, Output, Reading, only_key


def spectrum(
    path: Annotated[str, Argument(metavar="PATH", help="A model or a LoRA: a file, a folder or a shard index.")],
    output: Output,
    listing: Listing,
    gating: Gating,
    reading: Reading,
    base: Annotated[str | None, Option(metavar="CKPT", help="Also measure the update from these weights.")] = None,
    memory: Annotated[
        int | None, Option(metavar="MIB", help="Working memory, 1024 by default. Larger matrices are estimated.")
    ] = None,
    traps: Annotated[bool, Option("--traps", help="Also shuffle each matrix, to count correlation traps.")] = False,
) -> int:
    """How much of its rank does each matrix, or each update, use?"""
    from tfdebug.analyzers.commands.spectrum.analyze import analyse_spectrum
    from tfdebug.analyzers.commands.spectrum.options import SpectrumOptions
    from tfdebug.analyzers.commands.spectrum.report import SpectrumReport
    from tfdebug.cli.session import analyse_each
    from tfdebug.cli.views.ranking import check_sort_key
    from tfdebug.cli.views.spectrum import SORT_KEYS

    check_sort_key(listing, SORT_KEYS)
    chosen = (reading.include or (), reading.exclude or (), reading.variant, only_key(reading))
    options = SpectrumOptions(*chosen, base, memory, traps)
    return analyse_each(
        [[path] if base is None else [path, base]],
        lambda _, gate, pool: analyse_spectrum(path, options, gate, pool),
        SpectrumReport,
        gating,
        output,
        listing,
        reading,
    )
