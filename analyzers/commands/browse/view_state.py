"""What is known of a checkpoint so far, summed up for a tensor or a module."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, get_args

from tfdebug.analyzers.commands.browse.module_tree import Node
from tfdebug.analyzers.commands.browse.open_checkpoint import OpenCheckpoint
from tfdebug.analyzers.core.globs import stored_name
from tfdebug.analyzers.core.report import Finding

Mark = Literal["error", "warning", "unread", "pending", "info", "pass"]
"""The status shown beside a tensor, a module or a checkpoint."""
_WORST_FIRST: tuple[Mark, ...] = get_args(Mark)


class ViewState:
    """A snapshot of what has been measured, which stays as it is while measuring goes on.

    Only a tensor that was measured and judged can pass.
    """

    def __init__(
        self, checkpoint: OpenCheckpoint | None, *, has_previous: bool = False, failure: str | None = None
    ) -> None:
        """`checkpoint` is None until the headers are read. `failure` is why the reading stopped, if it did."""
        self.checkpoint = checkpoint
        self.has_previous = has_previous
        self.failure = failure
        self.inspection = checkpoint.inspection if checkpoint else None
        self.change = checkpoint.change if checkpoint else None
        self.report = checkpoint.report if checkpoint else None
        self.findings = checkpoint.findings if checkpoint else []
        self._unjudged: Mark = "unread" if failure or self.inspection else "pending"
        self._names_by_mark: dict[Mark, set[str]] = defaultdict(set)
        for finding in self.findings:
            self._names_by_mark[_mark_of(finding)].update(map(stored_name, finding.tensors))
        self._names_by_mark["unread"] = self.inspection.unread if self.inspection else set()

    @property
    def mark(self) -> Mark:
        """The mark of the whole checkpoint. A finding need not name a tensor, and a damaged file may hide some."""
        inspection = self.inspection
        marks = [_mark_of(finding) for finding in self.findings]
        is_whole = inspection and inspection.report.complete and not inspection.unread and not self.failure
        return _worst(marks if is_whole else [*marks, self._unjudged])

    def mark_of(self, node: Node) -> Mark:
        """Returns the worst mark among a node's tensors."""
        if node.parent is None:
            return self.mark
        found: list[Mark] = [
            mark for mark, names in self._names_by_mark.items() if names and not names.isdisjoint(node.names)
        ]
        is_judged = self.inspection and all(map(self.inspection.row_of.__contains__, node.names))
        return _worst(found if is_judged else [*found, self._unjudged])

    def findings_on(self, node: Node) -> list[Finding]:
        """Returns the findings that name one of a node's tensors; for the root, all of them."""
        wanted = set(node.names)
        return [each for each in self.findings if node.parent is None or not wanted.isdisjoint(each.tensors)]

    def rms(self, names: list[str]) -> float | None:
        """Returns the RMS of these tensors' learned values together; infinite if any holds a NaN or an Inf."""
        if self.inspection is None:
            return None
        rms, counts = self.inspection.rms, self.inspection.learned_count
        largest = _largest(rms, names)
        if largest in (None, math.inf) or len(names) == 1:
            return largest
        if not self.inspection.unread.isdisjoint(names):  # a part must not stand for the whole
            return None
        learned = [name for name in names if counts.get(name)]
        total = sum(map(counts.__getitem__, learned))
        return math.hypot(*(rms[name] * math.sqrt(counts[name] / total) for name in learned)) if learned else None

    def holds_non_finite(self, names: list[str]) -> bool:
        """Returns whether a NaN or an Inf was found in any of these tensors."""
        return self.inspection is not None and _largest(self.inspection.rms, names) == math.inf

    def largest_change(self, names: list[str]) -> float | str:
        """Returns the largest relative L2 since the previous checkpoint, or else a relation such as `added`."""
        if self.change is None:
            return ""
        if largest := _largest(self.change.relative_l2, names):
            return largest
        relations = {self.change.relation.get(name, "unread") for name in names}
        differing = relations - {"identical"}
        return min(differing or relations, default="")


def _largest(stats: dict[str, float], names: list[str]) -> float | None:
    return max((value for value in map(stats.get, names) if value is not None), default=None)


def _mark_of(finding: Finding) -> Mark:
    return "info" if finding.suppressed else finding.severity


def _worst(marks: Iterable[Mark]) -> Mark:
    return min(marks, key=_WORST_FIRST.index, default="pass")
