from typing import Annotated

from typer import Argument, BadParameter, Option

from tfdebug.cli.options import Gating, Listing, Output, Reading, only_key


def browse(
    path: Annotated[str, Argument(metavar="PATH", help="A checkpoint, or the folder that a training job wrote to.")],
    output: Output,
    gating: Gating,
    reading: Reading,
    first: Annotated[
        str | None,
        Option(
            metavar="CONDITION",
            help="Open no screen; report the first checkpoint in which this holds, such as 'nan > 0' or 'rms > 2'.",
        ),
    ] = None,
    all: Annotated[
        bool, Option("--all", help="With --first, list each checkpoint and tensor.", rich_help_panel="Output")
    ] = False,
) -> int:
    """Walk through a checkpoint or a run in the terminal."""
    from tfdebug.analyzers.commands.browse.browser import Browser
    from tfdebug.analyzers.commands.browse.condition import parse_condition
    from tfdebug.analyzers.commands.browse.report import BrowseReport
    from tfdebug.analyzers.commands.run.options import Selection
    from tfdebug.cli.session import analyse_each
    from tfdebug.cli.tui.launch import open_screen

    selection = Selection(reading.include or (), reading.exclude or (), reading.variant, only_key(reading))
    if first is None:
        if output.format or output.output or gating.fail_on or all:
            raise BadParameter("--format, -o, --fail-on and --all need --first; the screen gives no report")
        return open_screen(path, selection, gating, reading)
    condition = parse_condition(first)
    return analyse_each(
        [[path]],
        lambda _, gate, pool: Browser(path, selection, gate).first(condition, pool),
        BrowseReport,
        gating,
        output,
        Listing(all),
        reading,
    )
