from dataclasses import asdict
from typing import Annotated

from typer import Argument, BadParameter, Option

from tfdebug.cli.options import ENERGY, Gating, Listing, Output, Power, Reading, only_key

_WATCHING = "Watching"


def run(
    folder: Annotated[str, Argument(metavar="DIR", help="The folder that a training job wrote to.")],
    output: Output,
    gating: Gating,
    reading: Reading,
    power: Power,
    log: Annotated[str | None, Option(metavar="FILE", help="The training log, if it lies elsewhere.")] = None,
    loss: Annotated[str | None, Option(metavar="NAME", help="The metric that is the training loss.")] = None,
    against: Annotated[str | None, Option(metavar="OTHER", help="Fail on a regression from this run.")] = None,
    print_last_good: Annotated[
        bool, Option("--print-last-good", help="Print only the checkpoint to resume from; exit 1 if there is none.")
    ] = False,
    all: Annotated[bool, Option("--all", help="List each checkpoint.", rich_help_panel="Output")] = False,
    no_cache: Annotated[bool, Option("--no-cache", help="Read every checkpoint afresh, and keep nothing.")] = False,
    watch: Annotated[
        bool, Option("--watch", help="Follow a live run, and print each new finding.", rich_help_panel=_WATCHING)
    ] = False,
    interval: Annotated[
        float, Option(min=0.01, max=86400, metavar="SECONDS", help="Between looks.", rich_help_panel=_WATCHING)
    ] = 2,
    exit_on_fail: Annotated[
        bool, Option("--exit-on-fail", help="Exit 1 once a finding reaches --fail-on.", rich_help_panel=_WATCHING)
    ] = False,
    power_log: Annotated[
        list[str] | None, Option(metavar="FILE", help="A power log that lies elsewhere.", rich_help_panel=ENERGY)
    ] = None,
    utc_offset: Annotated[
        float | None, Option(metavar="HOURS", help="The time zone of the power log.", rich_help_panel=ENERGY)
    ] = None,
) -> int:
    """What broke first in a training run, and where do I resume?"""
    from tfdebug.analyzers.commands.energy.options import EnergyOptions
    from tfdebug.analyzers.commands.run.analyze import analyse_run
    from tfdebug.analyzers.commands.run.options import RunOptions, Selection
    from tfdebug.analyzers.commands.run.report import RunReport
    from tfdebug.cli import following
    from tfdebug.cli.session import analyse_each

    if exit_on_fail and not watch:
        raise BadParameter("--exit-on-fail needs --watch")
    if watch and (print_last_good or output.output or output.format not in (None, "table", "json")):
        raise BadParameter("--watch prints findings as a table or as JSON lines, and takes no -o or --print-last-good")
    if print_last_good and (output.output or output.format):
        raise BadParameter("--print-last-good prints only a path, and takes no -o or --format")
    energy, has_report = EnergyOptions(**asdict(power), utc_offset=utc_offset), not (watch or print_last_good)
    if not has_report and (power_log or energy != EnergyOptions()):
        raise BadParameter("--watch and --print-last-good show no energy, and take none of its options")
    selection = Selection(
        tuple(reading.include or ()), tuple(reading.exclude or ()), reading.variant, only_key(reading)
    )
    options = RunOptions(selection, log, loss, against, not no_cache, power_log or (), energy if has_report else None)
    if watch:
        return following.watch(folder, options, gating, output, reading, interval, exit_on_fail)
    if print_last_good:
        return following.print_last_good(folder, options, gating, output, reading)
    return analyse_each(
        [[folder] if against is None else [folder, against]],
        lambda _, gate, pool: analyse_run(folder, options, gate, pool),
        RunReport,
        gating,
        output,
        Listing(all),
        reading,
    )
