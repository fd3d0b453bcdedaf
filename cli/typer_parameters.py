"""Turns declared options into Typer's parameters, and what Typer parsed back into their values."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import MISSING
from types import GenericAlias
from typing import Annotated, Any, Literal, get_origin

import typer

from tfdebug.analyzers.core.options import Argument, Flag, Option, OptionError

Values = dict[str, Any]
"""Options by name."""


def typer_function(options: Sequence[Option], run: Callable[[Values], int]) -> Callable[..., int]:
    """Returns a function whose signature Typer reads as these options, and which hands their values to `run`."""

    def call(**parsed: Any) -> int:
        return run({option.name: _value(option, parsed[option.name]) for option in options})

    parameters = [_parameter(option) for option in options]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call


def _parameter(option: Option) -> inspect.Parameter:
    spec, default = option.spec, option.default
    kind = option.value_type
    if kind not in (bool, int, float) and get_origin(kind) is not Literal:
        kind = str  # a path, where Python also takes data in memory
    if _is_repeatable(option):
        kind = GenericAlias(list, kind)
        default = MISSING if default is MISSING else None
    elif kind is bool:
        default = False

    if isinstance(spec, Argument):
        declaration = typer.Argument(metavar=spec.metavar, help=spec.help)
    else:
        names = [_flag_name(option), spec.short] if spec.short else [_flag_name(option)]
        declaration = typer.Option(*names, metavar=spec.metavar, help=_help(option), rich_help_panel=spec.panel)
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if default is MISSING else default,
        annotation=Annotated[kind, declaration],
    )


def _help(option: Option) -> str:
    return f"{option.spec.help} Repeatable." if option.is_sequence else option.spec.help


def _flag_name(option: Option) -> str:
    """Returns an option's flag. One that is on by default gets a flag that turns it off."""
    if isinstance(option.spec, Flag) and option.spec.long:
        return option.spec.long
    prefix = "--no-" if option.default is True else "--"
    return prefix + option.name.replace("_", "-")


def _is_repeatable(option: Option) -> bool:
    if isinstance(option.spec, Argument):
        return option.is_sequence or option.spec.report_each
    return option.is_sequence or option.spec.parse is not None or option.spec.rejects_repeats


def _value(option: Option, parsed: Any) -> Any:
    if option.default is True:
        return not parsed
    if isinstance(option.spec, Flag) and parsed:
        if option.spec.parse:
            return option.spec.parse(parsed)
        if option.spec.rejects_repeats:
            if len(parsed) > 1:
                raise OptionError(option.name, "is given more than once")
            return parsed[0]
    return parsed
