"""How a command declares its options, and the options that several commands share.

An option is one field, with its help beside it. The flag, the Python keyword and the check of its value all derive
from that field. This module imports nothing slow, since `--help` reads every command's options.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar, Union, get_args, get_origin

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.types import label_of

FailOn = Literal["error", "warning", "never"]
Format = Literal["table", "json", "markdown", "junit", "github", "html"]
FusedOrder = Literal["contiguous", "interleaved"]

Value = TypeVar("Value")

_GATE, READING_PANEL = "Gate", "Reading"
KEY_HELP = "Which model within a nested checkpoint to read, such as ema."


class Flag(NamedTuple):
    """What `flag` declares."""

    help: str
    """A phrase that stands alone, with the value's unit."""
    metavar: str | None = None
    panel: str | None = None
    """The heading under which `--help` lists it."""
    low: float | None = None
    high: float | None = None
    short: str | None = None
    long: str | None = None
    """Its spelling, where that is a keyword of Python and so cannot be the field's name."""
    is_path: bool = False
    is_judged: bool = False
    """Whether it names something under examination, as an `Argument` does."""
    rejects_repeats: bool = False
    """Whether giving it twice is an error. Otherwise the last value holds."""
    parse: Callable[[list[str]], object] | None = None
    """Makes the value from the words of a flag that may be repeated."""


class Argument(NamedTuple):
    """What `argument` declares."""

    help: str
    metavar: str
    report_each: bool = False
    """Whether the command line takes several, and gives a report for each."""
    first_name: str | None = None
    """For a sequence: the keyword by which Python may pass the first input."""
    is_judged: bool = True
    """False for a path that is written to."""


def flag(default: Value, help: str, metavar: str | None = None, panel: str | None = None, **more: Any) -> Value:
    """Declares a field as a command's flag, and a keyword of its function. `more` are further fields of `Flag`."""
    return field(default=default, metadata={"spec": Flag(help, metavar, panel, **more)})


def argument(help: str, metavar: str, *, default: Any = MISSING, **more: Any) -> Any:
    """Declares a field as a positional input. A sequence takes any number. `more` are fields of `Argument`."""
    return field(default=default, metadata={"spec": Argument(help, metavar, **more)})


class Option(NamedTuple):
    """One field of an options class, as the command line and the functions see it."""

    name: str
    type: Any
    default: Any
    """`dataclasses.MISSING` if the option is required."""
    spec: Flag | Argument

    @property
    def is_sequence(self) -> bool:
        return get_origin(self.type) is Sequence

    @property
    def value_type(self) -> Any:
        """The type of one value: the first of a union, or a sequence's item."""
        if self.is_sequence or get_origin(self.type) in (Union, UnionType):
            return next(each for each in get_args(self.type) if each is not NoneType)
        return self.type


class OptionError(TfdebugError):
    """An option has a value that it cannot take. The message names the keyword, and `for_flag` the flag."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name, self.problem = name, problem

    def __str__(self) -> str:
        return f"{self.name} {self.problem}"

    def for_flag(self) -> str:
        return f"--{self.name.replace('_', '-')} {self.problem}"


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base of every options class. It checks the values, and turns paths into strings and lists into tuples."""

    not_offered: ClassVar[tuple[str, ...]] = ()
    """Inherited options that do not apply to this command."""

    def __post_init__(self) -> None:
        for option in declared_options(type(self)):
            value = _normalised(option, getattr(self, option.name))
            _check(option, value)
            object.__setattr__(self, option.name, value)

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Builds the options from those of the named values that this class declares."""
        return cls(**{option.name: values[option.name] for option in declared_options(cls) if option.name in values})

    @property
    def judged(self) -> list[Any]:
        """The inputs under examination: paths, or data in memory."""
        judged: list[Any] = []
        for option in declared_options(type(self)):
            value = getattr(self, option.name)
            if value is not None and option.spec.is_judged:
                judged += value if option.is_sequence else [value]
        return judged

    @property
    def labels(self) -> list[str]:
        """What a report calls each of `judged`."""
        return [label_of(each) for each in self.judged]


def declared_options(options: type[Options]) -> list[Option]:
    """Lists the options that a class offers, its arguments first."""
    if "__dataclass_fields__" not in vars(options):
        raise TypeError(f"{options.__name__} needs @dataclass(frozen=True, kw_only=True)")
    offered = [each for each in fields(options) if each.name not in options.not_offered]
    if plain := [each.name for each in offered if "spec" not in each.metadata]:
        raise TypeError(f"{options.__name__}.{plain[0]} must be declared with flag() or argument()")
    declared = [Option(each.name, each.type, each.default, each.metadata["spec"]) for each in offered]
    return sorted(declared, key=lambda option: isinstance(option.spec, Flag))


def _normalised(option: Option, value: Any) -> Any:
    if value is None and option.default is not MISSING:
        return option.default
    if not option.is_sequence:
        return _path_as_text(value)
    if isinstance(value, str | os.PathLike):
        return (os.fspath(value),)
    return tuple(map(_path_as_text, value))


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _check(option: Option, value: Any) -> None:
    if isinstance(spec := option.spec, Argument):
        if option.is_sequence and option.default is MISSING and not value:
            raise TfdebugError(f"no {spec.metavar.removesuffix('...').lower()} was given")
        return
    if value is None:
        return
    if get_origin(option.value_type) is Literal and value not in (choices := get_args(option.value_type)):
        raise OptionError(option.name, f"is {value!r}, and must be one of {', '.join(choices)}")
    if (spec.low is not None or spec.high is not None) and (bounds := _broken_bounds(value, spec.low, spec.high)):
        raise OptionError(option.name, f"is {_shown(value)}, and must be {bounds}")


def _broken_bounds(value: float, low: float | None, high: float | None) -> str | None:
    """Returns what the value must be, if it is not."""
    if low is not None and high is not None:
        return None if low <= value <= high else f"from {low:g} to {high:,}"
    if low is not None and not value >= low:
        return f"at least {low:g}"
    if high is not None and not value <= high:
        return f"at most {high:,}"
    return "finite" if abs(value) == float("inf") else None


def _shown(value: float) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


@dataclass(frozen=True, kw_only=True)
class Selection(Options):
    """Which of a checkpoint's weights are read."""

    include: Sequence[str] = flag((), "Read only the tensors whose names match.", "GLOB", READING_PANEL)
    exclude: Sequence[str] = flag((), "Leave out the tensors whose names match.", "GLOB", READING_PANEL)
    variant: str | None = flag(
        None, "Which of a folder's sets of weights to read, such as fp16.", "NAME", READING_PANEL
    )
    key: str | None = flag(None, KEY_HELP, "KEY", READING_PANEL, rejects_repeats=True)

    @property
    def selection(self) -> "Selection":
        """These four options, without those of the command that inherits them."""
        return Selection(include=self.include, exclude=self.exclude, variant=self.variant, key=self.key)

    @property
    def is_filtered(self) -> bool:
        return bool(self.include or self.exclude)


@dataclass(frozen=True, kw_only=True)
class LogOptions(Options):
    """How a training log is read, and which of its metrics are charted."""

    loss: str | None = flag(None, "The metric that is the training loss.", "NAME")
    run: str | None = flag(None, "Which of a tracker's runs to read. By default, the newest.", "NAME")
    pattern: Sequence[str] = flag((), "Read the printed lines that match; named groups are the metrics.", "REGEX")
    metric: Sequence[str] = flag((), "Also chart the metrics whose names match.", "GLOB")

    @property
    def given_flag(self) -> str | None:
        """The first of these flags that was given."""
        return next((f"--{each.name}" for each in fields(LogOptions) if getattr(self, each.name)), None)


@dataclass(frozen=True, kw_only=True)
class HeadOptions(Options):
    """What the files may not say about a model's attention heads."""

    heads: int | None = flag(
        None, "The number of query heads in a layer, if no config says.", "N", READING_PANEL, low=1
    )
    qkv_order: FusedOrder | None = flag(
        None,
        "The order of a fused QKV matrix, if the files do not fix it: contiguous, or interleaved by head.",
        "ORDER",
        READING_PANEL,
    )


@dataclass(frozen=True, kw_only=True)
class WorkerOptions(Options):
    """Where values are read and measured."""

    threads: int | None = flag(None, "The number of threads. By default, one for each core.", "N", READING_PANEL, low=1)
    cluster: str | None = flag(
        None, "Read on Dask workers: a scheduler such as tcp://host:8786, or local.", "ADDRESS", READING_PANEL
    )


@dataclass(frozen=True, kw_only=True)
class GateOptions(Options):
    """What turns findings into an exit code. Whatever is set here beats the policy file."""

    fail_on: FailOn | None = flag(
        None, "The severity that exits 1: error (the default), warning or never.", "LEVEL", _GATE
    )
    select: Sequence[str] = flag((), "Run only these rules.", "RULE", _GATE)
    ignore: Sequence[str] = flag((), "Skip these rules.", "RULE", _GATE)
    config: str | None = flag(None, "The policy file to use.", "FILE", _GATE, is_path=True)
    baseline: str | None = flag(None, "Accept the findings of this JSON report.", "REPORT", _GATE, is_path=True)
    allow_incomplete: bool = flag(False, "Exit 0 even if some input could not be judged.", panel=_GATE)
