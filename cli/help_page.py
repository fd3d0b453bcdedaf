"""Tidies the `--help` page that Typer draws for a command."""

from copy import copy
from typing import Any

from typer.core import TyperArgument, TyperCommand


class PlainHelpCommand(TyperCommand):
    """A command whose usage reads `fix [OPTIONS] SOURCE TARGET`, and whose arguments show only a name and a meaning."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(each.metavar or "" for each in self.params if isinstance(each, TyperArgument))]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        shown = copy(self)
        shown.params = [_without_marks(each) if isinstance(each, TyperArgument) else each for each in self.params]
        TyperCommand.format_help(shown, ctx, formatter)


def _without_marks(argument: TyperArgument) -> TyperArgument:
    """Returns a copy that Typer lists without `<str>` and `[required]`. The usage line shows what is optional."""
    shown = copy(argument)
    shown.required = False
    shown.type = copy(argument.type)
    shown.type.get_metavar = lambda param, ctx: ""  # type: ignore[method-assign]
    return shown
