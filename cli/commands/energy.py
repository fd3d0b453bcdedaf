from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from tfdebug.cli.options import Gating, Listing, Output, Power


def energy(
    output: Output,
    gating: Gating,
    power: Power,
    paths: Annotated[
        list[str] | None,
        Argument(metavar="[PATH]...", help="Power logs or folders; with --watts, a run's folder or its training log."),
    ] = None,
    all: Annotated[bool, Option("--all", help="List each GPU.", rich_help_panel="Output")] = False,
) -> int:
    """What did the GPUs draw, and what did that cost?"""
    from tfdebug.analyzers.commands.energy.analyze import analyse_energy
    from tfdebug.analyzers.commands.energy.options import EnergyOptions
    from tfdebug.analyzers.commands.energy.report import EnergyReport
    from tfdebug.cli.session import analyse_each

    options = EnergyOptions(**asdict(power))
    return analyse_each(
        [paths or []],
        lambda given, gate, _: analyse_energy(given, options, gate),
        EnergyReport,
        gating,
        output,
        Listing(all),
    )
