"""The table of commands. They import their analyzers when called, so that `--help` answers at once."""

from collections.abc import Callable
from typing import Annotated

import typer

from tfdebug import __version__
from tfdebug.cli.commands import (
    activations,
    architecture,
    attention,
    browse,
    compare,
    dynamics,
    energy,
    gradients,
    graph,
    inspect,
    lint,
    memory,
    optimizer,
    profile,
    ranks,
    report,
    rules,
    run,
    saliency,
    schema,
    spectrum,
)
from tfdebug.cli.options import with_option_groups

app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    epilog="Exit codes: 0 passed the gate, 1 a finding reached --fail-on, 2 could not judge.",
)

_PANELS: dict[str, tuple[Callable[..., int], ...]] = {
    "Diagnose": (
        inspect.inspect,
        compare.compare,
        gradients.gradients,
        optimizer.optimizer,
        dynamics.dynamics,
        run.run,
    ),
    "Look deeper": (
        architecture.architecture,
        spectrum.spectrum,
        attention.attention,
        activations.activations,
        saliency.saliency,
        graph.graph,
        ranks.ranks,
        browse.browse,
    ),
    "Cost and code": (profile.profile, memory.memory, energy.energy, lint.lint),
    "Reports and rules": (report.report, rules.rules, schema.schema),
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(with_option_groups(command))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tfdebug {__version__}")
        raise typer.Exit


@app.callback()
def tfdebug(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Finds what is wrong in ML checkpoints, where, and what to do about it."""
