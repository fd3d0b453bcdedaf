from typing import Annotated

from typer import Argument, Option

from tfdebug.cli.options import Gating, Listing, Output


def lint(
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Python scripts, notebooks, or folders of them.")],
    output: Output,
    gating: Gating,
    all: Annotated[bool, Option("--all", help="List each finding.", rich_help_panel="Output")] = False,
) -> int:
    """Does a PyTorch script make a well-known mistake? A linter: it runs nothing."""
    from tfdebug.analyzers.commands.lint.analyze import analyse_scripts
    from tfdebug.analyzers.commands.lint.report import LintReport
    from tfdebug.cli.session import analyse_each

    return analyse_each(
        [paths], lambda _, gate, __: analyse_scripts(paths, gate), LintReport, gating, output, Listing(all)
    )
