"""What every analysis does around its analyzer: the gate, the threads, progress, and the output."""

from collections.abc import Callable, Iterator, Sequence

from tfdebug.analyzers.gate import Gate, valid_text
from tfdebug.analyzers.policy import GateOptions, build_gate
from tfdebug.analyzers.pool import Pool
from tfdebug.analyzers.report import UNREAD, Report
from tfdebug.cli.options import Gating, Listing, Output
from tfdebug.cli.progress import Progress
from tfdebug.cli.publish import publish
from tfdebug.cli.text import complain
from tfdebug.loaders.errors import TfdebugError

Analysis = Callable[[Sequence[str], Gate, Pool], Report]


def analyse_each(
    inputs: Sequence[Sequence[str]],
    analysis: Analysis,
    report_type: type[Report],
    gating: Gating,
    output: Output,
    listing: Listing,
    threads: int | None = None,
) -> int:
    """Publishes a report for each group of paths in `inputs`, and returns the highest exit code."""
    paths = [path for group in inputs for path in group]
    gate = gate_of(gating, paths)

    def reports() -> Iterator[Report]:
        for group in inputs:
            try:
                with Progress(output.quiet) as progress, Pool(threads, progress.update) as pool:
                    report = analysis(group, gate, pool)
            except TfdebugError as error:
                if len(inputs) == 1:
                    raise
                complain(str(error))
                message = valid_text(str(error))
                report = report_type(inputs=[valid_text(path) for path in group], error=message, policy=gate.policy)
                report.summary.headline = f"Could not be judged: {message}."
            else:
                if report.exit_code == 2:
                    complain(
                        f"{', '.join(group)}: incomplete: {_why_incomplete(report)}; --allow-incomplete accepts that"
                    )
            yield report

    return publish(reports(), output, listing, protected=[*paths, *filter(None, [gate.policy.config])])


def gate_of(gating: Gating, paths: Sequence[str]) -> Gate:
    flags = (gating.fail_on, gating.select or (), gating.ignore or (), gating.config, gating.baseline)
    return build_gate(GateOptions(*flags, gating.allow_incomplete), paths)


def _why_incomplete(report: Report) -> str:
    return next((each.reason for each in report.skipped if each.check == UNREAD), "a file could not be read")
