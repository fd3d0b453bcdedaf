"""`tfdebug rules`: lists the rules, or explains one."""

from typing import Annotated, Literal

from typer import Argument, Option


def rules(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="The rule to explain. Without it, all rules are listed.")
    ] = None,
    format: Annotated[
        Literal["table", "markdown"],
        Option("--format", metavar="FORMAT", help="Either table, or markdown for the full text of every rule."),
    ] = "table",
) -> int:
    """List the rules, or explain one."""
    from tfdebug.analyzers.core.catalogue import rule_names
    from tfdebug.analyzers.core.policy_file import check_rule_names
    from tfdebug.cli import rule_pages
    from tfdebug.cli.destination import open_destination

    check_rule_names("rules", [name] if name is not None else [])
    with open_destination(None) as stream:
        if format == "markdown":
            stream.write(rule_pages.reference() if name is None else rule_pages.explanation(name))
        elif name is None:
            rule_pages.show_list(rule_names(), stream)
        else:
            rule_pages.show_explanation(name, stream)
    return 0
