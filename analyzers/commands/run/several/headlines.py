"""Words how several runs went."""

from collections.abc import Sequence

from tfdebug.analyzers.commands.run.report import RunReport, RunRow, best_run
from tfdebug.analyzers.core.gate import no_problems
from tfdebug.analyzers.core.wording import counted, listed, number


def on_other_runs(rows: Sequence[RunRow]) -> str:
    """Returns what follows the headline of a folder's newest run. It is empty if all the runs passed."""
    newest = next(row for row in rows if row.gates)
    others = [row for row in rows if not row.gates]
    which = f" This report is about the newest run, {newest.name}."
    if troubles := _troubles(others):
        return f"{which} Of {counted(len(others), 'other run')}, {troubles}."
    return "" if newest.verdict == "pass" else which


def on_all_runs(report: RunReport) -> str:
    """Returns the headline for several paths."""
    rows = report.runs
    troubles, nothing = _troubles(rows), no_problems(report.findings).capitalize()
    sentences = [f"Of {len(rows):,} runs, {troubles}." if troubles else f"{nothing} in {len(rows):,} runs."]
    if (best := best_run(rows)) and (value := best.best_evaluation):
        sentences.append(f"The best {value.metric} is {number(value.value)}, in {best.name}.")
    return " ".join(sentences)


def _troubles(rows: Sequence[RunRow]) -> str:
    """Returns a phrase such as `2 failed: a (crashed) and b (divergence); 1 has warnings`."""
    failed = [f"{row.name} ({row.problems[0]})" for row in rows if row.verdict == "fail"]
    unjudged = [row.name for row in rows if row.verdict == "incomplete"]
    warned = sum(row.verdict == "warn" for row in rows)
    phrases = (
        failed and f"{len(failed):,} failed: {listed(failed)}",
        unjudged and f"{len(unjudged):,} could not be judged in full: {listed(unjudged)}",
        warned and f"{warned:,} {'has' if warned == 1 else 'have'} warnings",
    )
    return "; ".join(phrase for phrase in phrases if isinstance(phrase, str))
