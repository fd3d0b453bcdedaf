"""What every analysis does around its analyzer: the gate, the threads, progress, and the output."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.policy import GateOptions, build_gate
from tfdebug.analyzers.core.report import UNREAD, Report
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.cli.options import Gating, Listing, Output, Reading
from tfdebug.cli.progress import Progress
from tfdebug.cli.publish import publish
from tfdebug.cli.text import print_to_stderr
from tfdebug.loaders.errors import RemoteError, TfdebugError

if TYPE_CHECKING:
    from tfdebug.analyzers.compute.cluster.connection import Connection

Analysis = Callable[[Sequence[str], Gate, Pool], Report]
NewPool = Callable[[], AbstractContextManager[Pool]]


def analyse_each(
    inputs: Sequence[Sequence[str]],
    analysis: Analysis,
    report_type: type[Report],
    gating: Gating,
    output: Output,
    listing: Listing,
    reading: Reading = Reading(),  # noqa: B008 - frozen
) -> int:
    """Publishes a report for each group of paths in `inputs`, and returns the highest exit code."""
    paths = [path for group in inputs for path in group]
    gate = gate_of(gating, paths)

    def reports(new_pool: NewPool) -> Iterator[Report]:
        for group in inputs:
            try:
                with new_pool() as pool:
                    report = analysis(group, gate, pool)
            except (TfdebugError, RemoteError) as error:
                if len(inputs) == 1:
                    raise
                print_to_stderr(str(error))
                message = valid_text(str(error))
                report = report_type(inputs=[valid_text(path) for path in group], error=message, policy=gate.policy)
                report.summary.headline = f"Could not be judged: {message}."
            else:
                if report.exit_code == 2:
                    print_to_stderr(
                        f"{', '.join(group)}: incomplete: {_why_incomplete(report)}; --allow-incomplete accepts that"
                    )
            yield report

    with pools(reading, output) as new_pool:
        return publish(reports(new_pool), output, listing, protected=[*paths, *filter(None, [gate.policy.config])])


@contextmanager
def pools(reading: Reading, output: Output) -> Iterator[NewPool]:
    """Makes pools that each have a progress bar, and that share one connection if there is a cluster."""
    with cluster_of(reading) as connection:

        @contextmanager
        def new_pool() -> Iterator[Pool]:
            with Progress(output.quiet) as progress, Pool(reading.threads, progress.update, connection) as pool:
                yield pool

        yield new_pool


def cluster_of(reading: Reading) -> "AbstractContextManager[Connection | None]":
    if reading.cluster is None:
        return nullcontext()
    from tfdebug.analyzers.compute.cluster.connection import connect

    return connect(reading.cluster, reading.threads)


def gate_of(gating: Gating, paths: Sequence[str]) -> Gate:
    flags = (gating.fail_on, gating.select or (), gating.ignore or (), gating.config, gating.baseline)
    return build_gate(GateOptions(*flags, gating.allow_incomplete), paths)


def _why_incomplete(report: Report) -> str:
    return next((each.reason for each in report.skipped if each.check == UNREAD), "a file could not be read")
