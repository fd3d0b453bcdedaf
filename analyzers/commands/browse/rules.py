"""The rules of `browse --first`."""

from collections.abc import Iterator

from msgspec import Struct

from tfdebug.analyzers.commands.browse.report import BrowseReport, SearchedCheckpoint
from tfdebug.analyzers.common.rules.files import FILE_RULES
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.rule import Hit, rule
from tfdebug.analyzers.core.wording import counted
from tfdebug.loaders.tensors.checkpoint import Checkpoint


class Search(Struct):
    """What the rules see of a search."""

    report: BrowseReport
    checkpoints: list[Checkpoint]
    """The searched checkpoints whose files have a defect."""
    pool: Pool
    first_undefined: tuple[SearchedCheckpoint, list[str]] | None = None
    """The first checkpoint with tensors whose NaN or Inf left the condition undefined, and their names."""


@rule("error")
def condition_holds(search: Search) -> Iterator[Hit]:
    """The condition given to `browse --first` holds in a checkpoint.

    The condition is taken to describe a fault, so that a script can gate on it; `--fail-on never` only looks. The
    search goes through the checkpoints in order, and stops at the first in which it holds for some tensor.

    Remedy: look at what happened between that checkpoint and the one before.
    """
    report = search.report
    if not report.tensors:
        return
    *earlier, found = report.checkpoints
    first = report.tensors[0]
    stats = ", ".join(f"{name} = {_stat_text(value)}" for name, value in first.figures.items())
    advice = "`tfdebug inspect --tensor NAME` shows a tensor in depth."
    if earlier and earlier[-1].complete:
        advice = f"It did not hold in {earlier[-1].name}. `tfdebug run` shows what happened between the two."
    yield Hit(
        message=f"In {found.name}, the condition holds for {counted(found.holds, 'tensor')}. {first.name} has {stats}.",
        advice=advice,
        tensors=[match.name for match in report.tensors],
        files=[found.path],
        step=found.step,
        evidence={"condition": report.condition, **first.figures},
    )


@rule("warning")
def condition_undefined(search: Search) -> Iterator[Hit]:
    """The condition given to `browse --first` cannot be tested on tensors that hold NaN or Inf.

    Statistics cover only finite values, so an all-NaN tensor has no RMS, and `rms > 2` neither holds nor fails.

    Remedy: add `or nan > 0 or inf > 0` to the condition.
    """
    if search.first_undefined is None or search.first_undefined[0].holds:
        return
    searched, names = search.first_undefined
    yield Hit(
        message=f"In {searched.name}, NaN or Inf leaves the condition undefined for {counted(len(names), 'tensor')}.",
        advice="Add `or nan > 0 or inf > 0` to the condition.",
        tensors=names,
        files=[searched.path],
        step=searched.step,
    )


def _stat_text(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"


RULES = (*FILE_RULES, condition_holds, condition_undefined)
