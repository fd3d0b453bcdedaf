"""Reduces the comparison of two checkpoints to what the timeline needs."""

from msgspec import Struct, field

from tfdebug.analyzers.commands.compare import analyze as compare
from tfdebug.analyzers.commands.compare.options import CompareOptions
from tfdebug.analyzers.commands.compare.report import CompareReport
from tfdebug.analyzers.commands.run.checkpoint_summary import problems_of
from tfdebug.analyzers.commands.run.rule_traits import REINITIALIZED, UNCHANGED_TENSORS, UNRELATED_MODELS, traits_of
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.options import Selection
from tfdebug.analyzers.core.report import Finding
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.analyzers.model.averages import is_average
from tfdebug.analyzers.model.roles import ADAPTER_FACTORS, MATRICES, Role
from tfdebug.loaders.errors import TfdebugError

_INTACT_COSINE = 0.95
"""The cosine above which the other matrices are intact, and only then can one count as reinitialised.

Early training from scratch can leave any matrix nothing like its start.
"""
_MAX_RESET_DISTANCE = 2
"""The relative change under which a matrix may have been drawn anew.

A new draw lies about √2 of the norm away. A matrix that began near zero leaves its start further behind.
"""
_MAX_UNSTACKED = 64
"""The limit on the matrices in `Change.by_block`, for a model without numbered blocks."""


class UnchangedTensor(Struct, frozen=True, array_like=True, gc=False):
    """A tensor that did not move while its peers did."""

    name: str
    block: str | None
    is_matrix: bool


class Change(Struct, kw_only=True):
    """How the weights differ between two checkpoints."""

    failure: str | None = None
    """Why they could not be compared."""
    relative_l2: float | None = None
    by_block: dict[str, float | None] = field(default_factory=dict)
    """The relative change of each block, or of each matrix in a model without numbered blocks."""
    unchanged: list[UnchangedTensor] = field(default_factory=list)
    farthest: str | None = None
    """The matrix that changed most, for its size."""
    is_unrelated: bool = False
    findings: list[Finding] = field(default_factory=list)


def measure_change(before: str, after: str, selection: Selection, gate: Gate, pool: Pool) -> Change:
    """Compares two checkpoints. An error becomes the result's `failure`."""
    options = CompareOptions.of_checkpoints(before, after, selection)
    try:
        report = compare.analyze(options, gate, pool)
    except TfdebugError as error:
        return Change(failure=valid_text(str(error)))
    summary = report.summary
    problems = problems_of(report)
    matrices = [group for group in summary.groups if group.role in MATRICES | ADAPTER_FACTORS]
    sizes = {
        group.group.replace("*", str(block), 1): size or 0.0
        for group in matrices
        for block, size in zip(group.blocks or [0], group.block_relative_l2 or [group.pooled.relative_l2], strict=True)
    }
    by_block = {block: pooled.relative_l2 for block, pooled in summary.by_block.items()}
    return Change(
        relative_l2=summary.model.relative_l2 if summary.model else None,
        by_block=by_block or {group.group: group.pooled.relative_l2 for group in matrices[:_MAX_UNSTACKED]},
        unchanged=_unchanged_tensors(
            report, {name for f in problems if f.rule == UNCHANGED_TENSORS for name in f.tensors}
        ),
        farthest=max(sizes, key=sizes.__getitem__) if any(sizes.values()) else None,
        is_unrelated=any(finding.rule == UNRELATED_MODELS for finding in problems),
        findings=[
            finding
            for finding in problems
            if traits_of(finding.rule).is_structural or _was_reinitialized(finding, report)
        ],
    )


def _was_reinitialized(finding: Finding, report: CompareReport) -> bool:
    """Returns whether a finding shows a matrix that was drawn anew, and not one that training moved far."""
    if finding.rule != REINITIALIZED or (finding.facts.median_cosine or 0) <= _INTACT_COSINE:
        return False
    names = set(finding.tensors)
    return any((row.relative_l2 or 0) < _MAX_RESET_DISTANCE for row in report.tensors if row.name in names)


def _unchanged_tensors(report: CompareReport, names: set[str]) -> list[UnchangedTensor]:
    """Describes the named tensors that lie in a block or are norm gains.

    A table outside the blocks, such as sinusoidal positions, has no peers and is often fixed by design. An averaged
    copy has a rule of its own.
    """
    return [
        UnchangedTensor(
            name=row.name,
            block=None if row.block is None else f"{row.group.partition('*')[0]}{row.block}",
            is_matrix=row.role in MATRICES | ADAPTER_FACTORS,
        )
        for row in (report.tensors if names else ())
        if row.name in names and not is_average(row.name) and (row.block is not None or row.role is Role.NORM_GAIN)
    ]
