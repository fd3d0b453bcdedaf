"""Runs an analysis with a progress bar, and publishes its reports."""

from collections.abc import Callable, Iterator
from importlib import import_module

from tfdebug._analysis import Analysis
from tfdebug.analyzers.core import exit_codes
from tfdebug.analyzers.core.command import Command
from tfdebug.analyzers.core.options import Argument, Options, declared_options
from tfdebug.analyzers.core.report import Report
from tfdebug.analyzers.core.wording import listed, valid_text
from tfdebug.cli.options import Listing, Output
from tfdebug.cli.progress import Progress
from tfdebug.cli.publish import publish
from tfdebug.cli.safe_text import print_to_stderr
from tfdebug.cli.typer_parameters import Values
from tfdebug.cli.views.ranking import check_sort_key
from tfdebug.loaders.errors import RemoteError, TfdebugError

_MAX_NAMED = 4
"""How many inputs an error names. A shell pattern may give hundreds."""


def execute(command: Command, values: Values, on_report: Callable[[Report], None] = lambda _: None) -> int:
    """Publishes a report for each input, and returns the highest exit code."""
    output, listing = Output.from_values(values), Listing.from_values(values)
    if listing.sort is not None:  # before the analysis, so that a wrong key costs no time
        check_sort_key(listing, import_module(f"tfdebug.cli.views.{command.name}").SORT_KEYS)
    analysis = Analysis(command, _values_for_each_report(command, values))

    def reports() -> Iterator[Report]:
        for options in analysis.options:
            report = _report(analysis, options, output)
            on_report(report)
            yield report

    policy_file = analysis.gate.policy.config
    protected = [*analysis.paths, policy_file] if policy_file else analysis.paths
    with analysis:
        return publish(reports(), output, listing, protected)


def _values_for_each_report(command: Command, values: Values) -> list[Values]:
    first = declared_options(command.options)[0]
    if isinstance(first.spec, Argument) and first.spec.report_each:
        return [values | {first.name: path} for path in values[first.name]]
    return [values]


def _report(analysis: Analysis, options: Options, output: Output) -> Report:
    """Returns one input's report. Of several inputs, one that cannot be judged gets a report that says so."""
    try:
        with Progress(output.quiet, analysis.command.activity) as progress:
            report = analysis.report(options, progress.update)
    except (TfdebugError, RemoteError) as error:
        if len(analysis.options) == 1:
            raise
        print_to_stderr(str(error))
        message, labels = valid_text(str(error)), [valid_text(label) for label in options.labels]
        report = analysis.command.report_type(inputs=labels, error=message, policy=analysis.gate.policy)
        report.summary.headline = f"Could not be judged: {message}."
        return report
    if report.exit_code == exit_codes.COULD_NOT_JUDGE:
        reason = report.unread[0]
        labels = options.labels
        named = ", ".join(labels) if len(labels) <= _MAX_NAMED else listed(labels)
        print_to_stderr(f"{named}: incomplete: {reason}; --allow-incomplete accepts that")
    return report
