"""The report of `lint`. Its `sources` are the files that were checked."""

from msgspec import field

from tfdebug.analyzers.core.report import Report, Summary


class LintSummary(Summary, kw_only=True):
    lines: int = 0
    training_files: int = 0
    """How many files have a backward pass."""
    silenced: int = 0
    """How many findings a comment in the code turned off."""


class LintReport(Report, kw_only=True, tag="lint"):
    takes_many = True

    summary: LintSummary = field(default_factory=LintSummary)
