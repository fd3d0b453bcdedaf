"""The view of `lint`: only how much was read, since its findings say the rest."""

from tfdebug.analyzers.commands.lint.report import LintReport
from tfdebug.analyzers.core.wording import counted
from tfdebug.cli.views import Presentation
from tfdebug.cli.views.sections import Page


def page(report: LintReport, presentation: Presentation) -> Page:
    summary = report.summary
    subtitle = [counted(summary.lines, "line"), f"{counted(summary.training_files, 'file')} with a backward pass"]
    if summary.silenced:
        subtitle.append(f"{summary.silenced:,} silenced by a comment")
    return Page(subtitle, [])
