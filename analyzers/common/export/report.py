"""The JSON keys that the reports of `export` and `fix` share."""

from typing import Literal

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Report, Summary

Action = Literal[
    "renamed", "restored", "renumbered", "config", "rewritten", "cast", "dequantized", "tied", "left out", "kept"
]


class Change(Struct, kw_only=True):
    """One way in which the target differs from the source."""

    action: Action
    message: str
    rule: str | None = None
    """The rule whose finding it mends; null if an option or the format called for it."""
    tensors: list[str] = field(default_factory=list)
    """The tensors that it concerns, by the names that they had after it."""


class TargetFile(Struct):
    path: str
    """Its path within the target."""
    bytes: int
    tensors: int


class WriteSummary(Summary, kw_only=True):
    tensors: int = 0
    """How many tensors the target has, or would have."""
    bytes: int = 0
    """The size of all its files."""
    unchanged: int = 0
    """How many of those tensors have the source's values, bit for bit."""
    verified: bool = False
    """Whether every tensor was read back from the target, and found equal to what was planned."""


class WriteReport(Report, kw_only=True):
    summary: WriteSummary = field(default_factory=WriteSummary)
    target: str = ""
    written: bool = False
    dry_run: bool = False
    changes: list[Change] = field(default_factory=list)
    files: list[TargetFile] = field(default_factory=list)
    """The files of the target, whether or not they were written."""
    left_behind: list[str] = field(default_factory=list)
    """The files and folders beside the source's weights that were not copied."""
