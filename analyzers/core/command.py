"""The record that declares a command.

The Typer command, the Python function, the rule catalogue, the hint for a wrong input and the component of
`DebugSession` all derive from a `Command`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

from tfdebug.analyzers.core.command_names import COMMAND_NAMES
from tfdebug.analyzers.core.options import GateOptions, Options, WorkerOptions

if TYPE_CHECKING:
    from tfdebug.analyzers.core.report import Report
    from tfdebug.analyzers.core.rule import Rule


class InputKind(Enum):
    """What a path may hold. Each value completes "It looks like ..."."""

    WEIGHTS = "weights"
    MODEL = "a model"
    RUN = "a training run"
    RECORDING = "a recording"
    LOG = "a training log"
    TRACE = "a profiler trace"
    MEMORY_SNAPSHOT = "a memory snapshot"
    POWER_LOG = "a power log"
    SCRIPT = "a script"
    REPORT = "a saved report"


@dataclass(frozen=True, kw_only=True)
class Command:
    """One analysis. Its folder's `analyze`, `report` and `rules` are imported only when they are needed."""

    name: str
    summary: str
    """The question that it answers, for `--help`."""
    panel: Literal["Diagnose", "Repair", "Look deeper", "Cost and code"]
    options: type[Options]
    has_workers: bool = False
    """Whether it takes `--threads` and `--cluster`."""
    trusts_input: bool = False
    """Whether a policy file within its input is used. Source code is the user's own; a model may be a download."""
    activity: str = "Reading"
    """What the progress bar says."""
    rows: str | None = None
    """What `--all` lists, in the singular. None leaves the flag out."""
    is_sortable: bool = False
    """Whether it takes `--sort` and `--top`. `cli/sort_keys.py` then lists its keys."""
    suggested_for: tuple[InputKind, ...] = ()
    """The inputs for which another command's error names this one."""
    also_reads: tuple[InputKind, ...] = ()
    """The further inputs for which its own errors name no other command."""
    session_component: str | None = None
    """The attribute of `DebugSession` that calls it."""

    @property
    def option_classes(self) -> list[type[Options]]:
        """The classes of all the options that the command line and the Python function share."""
        return [self.options, GateOptions, WorkerOptions] if self.has_workers else [self.options, GateOptions]

    @property
    def analyze(self) -> Any:
        """The function from options, a gate and a pool to the report."""
        return self._module("analyze").analyze

    @property
    def report_type(self) -> "type[Report]":
        report_type: type[Report] = getattr(self._module("report"), f"{self.name.capitalize()}Report")
        if report_type.__struct_config__.tag != self.name:
            raise TypeError(f'{report_type.__name__} needs tag="{self.name}"')
        return report_type

    @property
    def rules(self) -> "Sequence[Rule[Any]]":
        rules: Sequence[Rule[Any]] = self._module("rules").RULES
        return rules

    def _module(self, part: str) -> Any:
        return import_module(f"tfdebug.analyzers.commands.{self.name}.{part}")


def command_named(name: str) -> Command:
    command: Command = import_module(f"tfdebug.analyzers.commands.{name}").COMMAND
    return command


def all_commands() -> list[Command]:
    return [command_named(name) for name in COMMAND_NAMES]
