"""What to record, and when."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Literal, TypedDict, get_args

from tfdebug.analyzers.core.globs import matcher
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.recording_format import DumpKind

FileFormat = Literal["safetensors", "hdf5"]
Condition = Callable[[Mapping[str, float]], object]


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value >= 1


def _is_step_range(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(map(_is_count, value)) and value[0] <= value[1]


@dataclass(frozen=True, kw_only=True)
class Trigger:
    """Picks the steps that meet any of its terms. With none, it picks no step."""

    every: int | None = None
    """Steps that are a multiple of this."""
    steps: tuple[int, int] | None = None
    """The steps from a first to a last, both included."""
    non_finite: bool = False
    """The first step whose loss or gradients hold NaN or Inf, a loss scaler's overflows aside."""
    when: Condition | None = None
    """A condition, called after each backward pass with the step's metrics so far."""

    def __post_init__(self) -> None:
        if self.every is not None and not _is_count(self.every):
            raise TfdebugError(f"every is {self.every!r}, and must be a whole number from 1")
        if self.steps is not None and not _is_step_range(self.steps):
            raise TfdebugError(f"steps is {self.steps!r}, and must be (first, last), counted from 1")
        if self.when is not None and not callable(self.when):
            raise TfdebugError(f"when is {self.when!r}, and must be a function of the step's metrics")

    def is_scheduled(self, step: int) -> bool:
        """Whether `every` or `steps` picks this step."""
        if self.every and step % self.every == 0:
            return True
        return self.steps is not None and self.steps[0] <= step <= self.steps[1]


class NameFilter:
    """Shell-style patterns over the names of modules and parameters. A module's name also covers what it holds."""

    def __init__(self, include: str | Sequence[str] = (), exclude: str | Sequence[str] = ()) -> None:
        self._included, self._excluded = _covering(include or "*"), _covering(exclude)

    def __contains__(self, name: str) -> bool:
        return bool(self._included(name)) and not self._excluded(name)


class Options(TypedDict, total=False):
    """The fields of `Settings`, as keywords."""

    summaries: Trigger
    dumps: Mapping[DumpKind, Trigger]
    include: str | Sequence[str]
    exclude: str | Sequence[str]
    format: FileFormat
    max_bytes: int


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The checked options of a recording. docs/record.md describes each."""

    summaries: Trigger = Trigger(every=100, steps=(1, 1), non_finite=True)
    dumps: Mapping[DumpKind, Trigger] = field(default_factory=lambda: {"gradients": Trigger(non_finite=True)})
    include: str | Sequence[str] = ()
    exclude: str | Sequence[str] = ()
    format: FileFormat = "safetensors"
    max_bytes: int = 2**31

    def __post_init__(self) -> None:
        if not isinstance(self.dumps, Mapping) or not set(self.dumps) <= set(get_args(DumpKind)):
            raise TfdebugError(f"dumps must map any of {', '.join(get_args(DumpKind))} to a Trigger")
        if not all(isinstance(each, Trigger) for each in (self.summaries, *self.dumps.values())):
            raise TfdebugError("summaries and each of dumps must be a Trigger, such as tfdebug.Trigger(every=100)")
        if self.format not in get_args(FileFormat):
            raise TfdebugError(f"format is {self.format!r}, and must be safetensors or hdf5")
        if not (isinstance(self.max_bytes, Real) and self.max_bytes > 0):
            raise TfdebugError(f"max_bytes is {self.max_bytes!r}, and must be a positive number")


def _covering(globs: str | Sequence[str]) -> Callable[[str], object]:
    """Returns a matcher for the globs, and for every name within a module that they match."""
    return matcher(each for glob in ([globs] if isinstance(globs, str) else globs) for each in (glob, f"{glob}.*"))
