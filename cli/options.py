"""The options that commands share. A command takes a group as one parameter."""

import inspect
from collections.abc import Callable
from dataclasses import Field, dataclass, fields, is_dataclass
from typing import Annotated, Any, Literal, get_args, get_origin

from typer import BadParameter, Option

Format = Literal["table", "json", "markdown", "junit", "github", "html"]

_OUTPUT, _GATE, _READING = "Output", "Gate", "Reading"
ENERGY = "Energy"


@dataclass(frozen=True)
class Output:
    format: Annotated[
        Format | None,
        Option(
            metavar="FORMAT",
            help="table, json, markdown, junit, github or html. By default, what the suffix of -o says, else table.",
            rich_help_panel=_OUTPUT,
        ),
    ] = None
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="FILE", help="Write the report to this file.", rich_help_panel=_OUTPUT),
    ] = None
    quiet: Annotated[
        bool, Option("--quiet", "-q", help="Show only errors and warnings, and no progress.", rich_help_panel=_OUTPUT)
    ] = False


@dataclass(frozen=True)
class Listing:
    all: Annotated[bool, Option("--all", help="List every tensor, or other row.", rich_help_panel=_OUTPUT)] = False
    sort: Annotated[
        str | None,
        Option(metavar="KEY", help="List rows by a figure, largest first; -KEY for smallest.", rich_help_panel=_OUTPUT),
    ] = None
    top: Annotated[
        int | None, Option(min=1, metavar="N", help="List only the first N rows.", rich_help_panel=_OUTPUT)
    ] = None


@dataclass(frozen=True)
class Gating:
    fail_on: Annotated[
        Literal["error", "warning", "never"] | None,
        Option(metavar="LEVEL", help="Exit 1 on: error (the default), warning or never.", rich_help_panel=_GATE),
    ] = None
    select: Annotated[list[str] | None, Option(metavar="RULE", help="Run only these rules.", rich_help_panel=_GATE)] = (
        None
    )
    ignore: Annotated[list[str] | None, Option(metavar="RULE", help="Skip these rules.", rich_help_panel=_GATE)] = None
    config: Annotated[str | None, Option(metavar="FILE", help="The policy file to use.", rich_help_panel=_GATE)] = None
    baseline: Annotated[
        str | None, Option(metavar="REPORT", help="Accept the findings of this JSON report.", rich_help_panel=_GATE)
    ] = None
    allow_incomplete: Annotated[
        bool, Option("--allow-incomplete", help="Exit 0 even if some input could not be judged.", rich_help_panel=_GATE)
    ] = False


@dataclass(frozen=True)
class Reading:
    include: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Read only the tensors that match.", rich_help_panel=_READING)
    ] = None
    exclude: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Leave out the tensors that match.", rich_help_panel=_READING)
    ] = None
    variant: Annotated[
        str | None, Option(metavar="NAME", help="Which of a folder's weights, such as fp16.", rich_help_panel=_READING)
    ] = None
    key: Annotated[
        list[str] | None,
        Option(metavar="KEY", help="The model within a nested checkpoint, such as ema.", rich_help_panel=_READING),
    ] = None
    threads: Annotated[
        int | None,
        Option(min=1, max=1024, metavar="N", help="By default, one for each core.", rich_help_panel=_READING),
    ] = None
    cluster: Annotated[
        str | None,
        Option(
            metavar="ADDRESS",
            help="Read on Dask workers: a scheduler such as tcp://host:8786, or local.",
            rich_help_panel=_READING,
        ),
    ] = None


@dataclass(frozen=True)
class Heads:
    heads: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Query heads in a layer, if no config says.", rich_help_panel=_READING),
    ] = None
    qkv_order: Annotated[
        Literal["contiguous", "interleaved"] | None,
        Option(
            metavar="ORDER",
            help="In a fused QKV whose order the files do not fix: contiguous, or interleaved by head.",
            rich_help_panel=_READING,
        ),
    ] = None


def _energy(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel=ENERGY)


@dataclass(frozen=True)
class Power:
    pue: Annotated[float | None, _energy("RATIO", "The facility's power over that of its machines.")] = None
    grid_intensity: Annotated[float | None, _energy("GRAMS", "Of CO2e for a kWh.")] = None
    price: Annotated[float | None, _energy("AMOUNT", "Of a kWh, in any currency.")] = None
    watts: Annotated[float | None, _energy("W", "Estimate from this mean draw of each GPU, without a log.")] = None
    gpus: Annotated[int | None, _energy("N", "How many: for --watts, or in a log that does not name them.")] = None
    hours: Annotated[float | None, _energy("H", "The duration for --watts. By default, the training log's.")] = None
    columns: Annotated[str | None, _energy("FIELDS", "What --query-gpu was given, if the log has no header.")] = None
    sample_interval: Annotated[float | None, _energy("SECONDS", "Between readings that have no timestamp.")] = None


class Without:
    """Leaves out of a group what does not apply to a command, as in `Annotated[Reading, Without("key")]`."""

    def __init__(self, *names: str) -> None:
        self.names = names


def only_key(reading: Reading) -> str | None:
    """For a command with one model; `compare` takes a key for each side."""
    if len(reading.key or ()) > 1:
        raise BadParameter("--key is given more than once")
    return reading.key[0] if reading.key else None


def with_option_groups(command: Callable[..., int]) -> Callable[..., int]:
    """Shows Typer each field of a group as an option of its own, and hands the command the group."""
    declared = inspect.signature(command).parameters
    groups = {name: group for name, each in declared.items() if (group := _group_in(each.annotation))}
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for name, each in declared.items() if name not in groups]
    parameters += [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for _, offered in groups.values()
        for field in offered
    ]

    def call(**values: Any) -> int:
        bundled = {
            name: group(**{field.name: values.pop(field.name) for field in offered})
            for name, (group, offered) in groups.items()
        }
        return command(**values, **bundled)

    call.__name__, call.__doc__ = command.__name__, command.__doc__
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call


def _group_in(annotation: Any) -> tuple[Any, list[Field[Any]]] | None:
    """The group, and those of its fields that the command offers."""
    group, *marks = get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
    if not is_dataclass(group):
        return None
    return group, [field for field in fields(group) if not any(field.name in mark.names for mark in marks)]
