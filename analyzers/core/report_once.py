"""Reports each finding once, for what judges a growing run again and again: a watch, or a session that streams."""

from collections.abc import Hashable, Iterable, Sequence

from tfdebug.analyzers.core.report import Finding
from tfdebug.analyzers.core.rule import RunTraits


class ReportOnce:
    """Remembers what one listener has been told."""

    def __init__(self) -> None:
        self._reported: set[Hashable] = set()

    def is_new(self, *keys: Hashable) -> bool:
        """Returns whether any of the keys is new, and remembers them all."""
        is_new = not self._reported.issuperset(keys)
        self._reported.update(keys)
        return is_new

    def is_new_finding(self, command: str, finding: Finding, places: Iterable[Hashable]) -> bool:
        """Returns whether a finding has a new rule, severity or place, and remembers it.

        Its wording and its statistics do not count, since they change as the run goes on.
        """
        return self.is_new(*((command, finding.rule, finding.severity, place) for place in places))


def places_in_session(finding: Finding) -> Sequence[Hashable]:
    """Returns where a session's finding lies: its tensors, or else its steps, or in source code its message."""
    return finding.tensors or finding.facts.steps or [finding.message if finding.line else None]


def places_in_run(finding: Finding, traits: RunTraits) -> Sequence[Hashable]:
    """Returns where a watched run's finding lies, in the unit by which its rule recurs."""
    if traits.recurs == "by step":
        return finding.facts.steps or [finding.step]
    if traits.recurs == "by checkpoint":
        return finding.facts.checkpoints or [finding.step]
    if traits.recurs == "by block":
        return finding.facts.blocks or [None]
    return [None]
