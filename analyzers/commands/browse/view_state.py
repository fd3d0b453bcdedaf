"""What is known of a checkpoint at one moment, for a tensor or a module at a time."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, get_args

from tfdebug.analyzers.commands.browse.module_tree import Node
from tfdebug.analyzers.commands.browse.open_checkpoint import OpenCheckpoint
from tfdebug.analyzers.core.report import Finding

Mark = Literal["error", "warning", "unread", "pending", "info", "pass"]
_GRAVEST_FIRST: tuple[Mark, ...] = get_args(Mark)


class ViewState:
    """It stays as it is while measuring goes on. Only a tensor that was measured and judged can pass."""

    def __init__(self, visit: OpenCheckpoint | None, *, has_before: bool = False, failure: str | None = None) -> None:
        """`visit` is None until the headers are read. `failure` is why the reading stopped, if it did."""
        self.visit, self.has_before, self.failure = visit, has_before, failure
        self.inspection, self.change = (visit.inspection, visit.change) if visit else (None, None)
        self.report, self.findings = (visit.report, visit.findings) if visit else (None, [])
        self._unjudged: Mark = "unread" if failure or self.inspection else "pending"
        self._having: dict[Mark, set[str]] = defaultdict(set)
        for finding in self.findings:
            self._having[_mark_of(finding)].update(finding.tensors)
        self._having["unread"] = self.inspection.unread if self.inspection else set()

    @property
    def mark(self) -> Mark:
        """Of the whole. A finding need not name a tensor, and a damaged file may hide some."""
        inspection, marks = self.inspection, [_mark_of(finding) for finding in self.findings]
        is_whole = inspection and inspection.report.complete and not inspection.unread and not self.failure
        return _gravest(marks if is_whole else [*marks, self._unjudged])

    def mark_of(self, node: Node) -> Mark:
        """The gravest among its tensors."""
        if node.parent is None:
            return self.mark
        found: list[Mark] = [mark for mark, names in self._having.items() if names and not names.isdisjoint(node.names)]
        is_judged = self.inspection and all(map(self.inspection.row_of.__contains__, node.names))
        return _gravest(found if is_judged else [*found, self._unjudged])

    def findings_on(self, node: Node) -> list[Finding]:
        wanted = set(node.names)
        return [each for each in self.findings if node.parent is None or not wanted.isdisjoint(each.tensors)]

    def rms(self, names: list[str]) -> float | None:
        """Of their learned values taken together; infinite if any tensor holds a NaN or an Inf."""
        if self.inspection is None:
            return None
        rms, counts = self.inspection.rms, self.inspection.learned_count
        if (largest := _largest(rms, names)) in (None, math.inf) or len(names) == 1:
            return largest
        if not self.inspection.unread.isdisjoint(names):  # a part must not stand for the whole
            return None
        learned = [name for name in names if counts.get(name)]
        total = sum(map(counts.__getitem__, learned))
        return math.hypot(*(rms[name] * math.sqrt(counts[name] / total) for name in learned)) if learned else None

    def largest_change(self, names: list[str]) -> float | str:
        """The relative L2 since the checkpoint before; where that says nothing, a relation such as `added`."""
        if self.change is None:
            return ""
        relations = {self.change.relation.get(name, "unread") for name in names}
        return _largest(self.change.relative_l2, names) or min(relations - {"identical"} or relations, default="")


def _largest(stats: dict[str, float], names: list[str]) -> float | None:
    return max((figure for figure in map(stats.get, names) if figure is not None), default=None)


def _mark_of(finding: Finding) -> Mark:
    return "info" if finding.suppressed else finding.severity


def _gravest(marks: Iterable[Mark]) -> Mark:
    return min(marks, key=_GRAVEST_FIRST.index, default="pass")
