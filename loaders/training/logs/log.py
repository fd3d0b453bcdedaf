"""What a training log holds, whatever its format."""

import os
from collections.abc import Iterable, Sequence
from typing import Literal, Self

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.tensors.checkpoint import StoredFile
from tfdebug.loaders.training.logs.column_names import is_epoch

ObjectiveKind = Literal["loss", "parts", "adversarial", "evaluation", "reward"]
"""What a log is judged on: its training loss, the sum of a loss's parts, a GAN's generator loss, or, for want of a
training loss, an evaluation loss or a reward."""

MAX_CHOICES_SHOWN = 12
_EXAMPLE_LENGTH = 160


class LogChoice(Struct, frozen=True):
    """What the user says of a log, where its files leave a choice."""

    loss: str | None = None
    run: str | None = None
    patterns: tuple[str, ...] = ()


class PrintedLines(Struct, frozen=True):
    """One kind of printed line that metrics were read from."""

    count: int
    example: str
    """The first such line, shortened."""

    @classmethod
    def of(cls, count: int, line: str) -> Self:
        line = " ".join(line.split())
        return cls(count, line if len(line) <= _EXAMPLE_LENGTH else f"{line[:_EXAMPLE_LENGTH]}...")


class EmptyLogError(TfdebugError):
    """The log is sound, and nothing has been logged in it yet."""


class NoLogError(TfdebugError):
    """The file is empty or of another kind, or no line of it prints a metric."""


class NoLossError(TfdebugError):
    """The log is sound, and no column or several could be its training loss."""

    def __init__(self, message: str, choices: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.choices = choices


class Series(Struct, frozen=True):
    """One metric. Steps ascend strictly; a NaN or an Inf is a value that was logged."""

    name: str
    """The name as the log spells it."""
    steps: NDArray[np.int64]
    values: NDArray[np.float64]


class Clock(Struct, frozen=True):
    """When steps were logged, in the order of logging: after a resume, steps go back."""

    name: str
    steps: NDArray[np.int64]
    seconds: NDArray[np.float64]
    is_dated: bool
    """Whether the seconds are Unix time. If not, they count from the job's start."""


class Log(Struct, kw_only=True):
    """A training log's metrics, with those picked out that have a known meaning."""

    files: list[StoredFile] = field(default_factory=list)
    metrics: list[Series] = field(default_factory=list)
    """Every numeric column but the step and the clock, including those picked out below."""
    run: str | None = None
    """The run that was read, where the input names its runs."""
    lines: list[PrintedLines] = field(default_factory=list)
    """For a printed log, the lines that were used."""
    objective: ObjectiveKind = "loss"
    loss: Series | None = None
    """The training loss, or the loss that stands in for it by `objective`."""
    loss_terms: list[Series] = field(default_factory=list)
    """The training losses of a log that has several, and none that is the whole."""
    reward: Series | None = None
    eval_losses: list[Series] = field(default_factory=list)
    learning_rate: Series | None = None
    grad_norm: Series | None = None
    batch_size: Series | None = None
    loss_scale: Series | None = None
    clock: Clock | None = None
    resumed_at: list[int] = field(default_factory=list)
    """The first step logged after each resume. What is logged again replaces what had been logged from there on."""
    unread: list[str] = field(default_factory=list)
    """The rows, columns and bytes that could not be read, each as a phrase that names the file."""
    remarks: list[str] = field(default_factory=list)
    """What the reader assumed or passed over, such as a cut last line, or steps counted for want of a column."""

    @property
    def judged(self) -> Series | None:
        """The curve that the log is judged on, and whose steps are the run's."""
        return self.loss or self.reward

    @property
    def epochs(self) -> Series | None:
        """The column that counts epochs."""
        return next((each for each in self.metrics if is_epoch(each.name) and len(each.values)), None)

    def note_resumes(self, steps: Iterable[int]) -> None:
        """Adds resumes at which the steps need not have gone back. One before the first point is the log's start."""
        if self.judged:
            later = {step for step in steps if step > self.judged.steps[0]}
            self.resumed_at += sorted(later.difference(self.resumed_at))

    def note_shrunken_files(self) -> None:
        """Marks as unread each file that is now smaller than it was. A live job only appends."""
        for file in (each.file for each in self.files):
            if not fs.is_file(file.path) or fs.file(file.path).size < file.size:
                self.unread.append(f"{os.path.basename(file.path)} shrank while it was read")


def alternatives(choices: Sequence[str]) -> str:
    """Returns what an option could be given, as a phrase such as `a, b or c`. Of many, only the first are shown."""
    shown = list(choices[:MAX_CHOICES_SHOWN])
    if len(choices) > len(shown):
        shown.append(f"one of {len(choices) - len(shown):,} more")
    return " or ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))
