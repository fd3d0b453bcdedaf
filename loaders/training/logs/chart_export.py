"""Picks one run from a W&B chart export, whose columns are named `RUN - METRIC`."""

from collections import Counter
from collections.abc import Collection

from tfdebug.loaders.training.logs import column_names
from tfdebug.loaders.training.logs.run_choice import NamedRun, choice_remarks, matching_runs


def exported_run(
    names: Collection[str], wanted: str | None, loss: str | None, origin: str, remarks: list[str]
) -> str | None:
    """Returns the run that `wanted` names, or else that of the column `loss`, or else the first.

    Returns None for a table that names no runs.
    """
    metrics = [name for name in names if column_names.run_of(name) and not column_names.is_bookkeeping(name)]
    if not metrics or (wanted is None and not _is_export(names, metrics)):
        return None
    # An export has no dates, and the runs are given last to first so that the first counts as the newest.
    runs = [NamedRun(name=run) for run in reversed(dict.fromkeys(map(column_names.run_of, metrics)))]
    if wanted is None and loss is not None:
        folded = column_names.run_of(loss.strip()).casefold()
        wanted = next((run.name for run in runs if run.name.casefold() == folded), None)
    run = matching_runs(runs, wanted, origin)[0]
    remarks += choice_remarks(run, runs, wanted, "the first in the export")
    return run.name


def _is_export(names: Collection[str], metrics: list[str]) -> bool:
    """Whether what precedes the dash is a run. It is none in `train - loss` or in `Loss - total`."""
    if any(name.endswith("__MIN") for name in names):
        return True
    if any(column_names.is_phase(column_names.run_of(name)) for name in metrics):
        return False
    counts = Counter(name.rpartition(" - ")[2] for name in metrics)
    return any(count > 1 and column_names.is_loss(metric) for metric, count in counts.items())
