"""One module for each `--format`. They see reports and sections, never tensors."""

from collections.abc import Iterable
from typing import Protocol, TextIO

from tfdebug.analyzers.core.report import Report
from tfdebug.cli.views import Presentation


class Reporter(Protocol):
    """What each format's module offers."""

    def write(self, reports: Iterable[Report], presentation: Presentation, stream: TextIO) -> None: ...
