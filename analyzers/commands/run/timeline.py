"""All that was learned of a run, in order: the subject of its rules."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from tfdebug.analyzers.commands.dynamics.report import DynamicsReport
from tfdebug.analyzers.commands.run.checkpoint_change import Change
from tfdebug.analyzers.commands.run.checkpoint_summary import CheckpointSummary
from tfdebug.analyzers.commands.run.ending.report import Ending
from tfdebug.analyzers.commands.run.report import Against
from tfdebug.analyzers.core.report import Finding, Skipped, SourceFile
from tfdebug.analyzers.core.wording import counted, listed
from tfdebug.loaders.training.logs.log import Log, Series
from tfdebug.loaders.training.recording import FirstFault, RankEnding
from tfdebug.loaders.training.runs.find import RunFolder
from tfdebug.loaders.training.runs.saved_checkpoint import FileIdentity, SavedCheckpoint


class TimelineEntry(Struct, eq=False):
    """One checkpoint on the timeline."""

    checkpoint: SavedCheckpoint
    identity: list[FileIdentity]
    """The sizes and times of its files, as they were when it was read."""
    summary: CheckpointSummary
    name: str
    step: int | None = None
    previous_name: str | None = None
    """The name of the checkpoint that `change` is measured from."""
    previous_identity: list[FileIdentity] | None = None
    change: Change | None = None
    missing_files: Sequence[str] = ()
    """The files that a resume needs, and that were never written."""
    is_removed: bool = False
    """Whether a watch saw it, and it has been rotated away since."""

    @property
    def position(self) -> int | None:
        """Its step, or for want of one the number in its name."""
        return self.checkpoint.ordinal if self.step is None else self.step

    def errors(self, *rules: str) -> list[Finding]:
        """Returns its errors that no waiver accepts: those of the named rules, or else of all."""
        findings = (f for f in self.summary.all_findings if f.severity == "error" and not f.suppressed)
        return [finding for finding in findings if not rules or finding.rule in rules]


class JudgedDumps(Struct):
    """What `gradients` found in the run's dumps."""

    count: int = 0
    failure: str | None = None
    findings: list[Finding] = []
    skipped: list[Skipped] = []
    sources: list[SourceFile] = []


class JudgedLog(Struct):
    """The run's log, and what `dynamics` found in it."""

    label: str
    log: Log
    loss: Series | None
    """The training loss, with a NaN wherever the log hid one."""
    report: DynamicsReport
    precursors: list[Finding]
    """The breaks in the rate just before a failure, which `dynamics` reports as part of that failure."""
    shortage: str | None = None
    """If the log is too short to judge, the reason that `report` gives."""


@dataclass
class Timeline:
    """A run's checkpoints in order, with its log, its gradient dumps and its recording."""

    folder: RunFolder
    series: list[TimelineEntry] = field(default_factory=list)
    """The checkpoints, each of which is a later state of the one before."""
    copies: list[TimelineEntry] = field(default_factory=list)
    """The checkpoints outside the series, such as `best.pt` and an exported model."""
    strays: list[TimelineEntry] = field(default_factory=list)
    """The folder's other files of tensors, which are only checked for damage, NaN and Inf."""
    curves: JudgedLog | None = None
    dumps: JudgedDumps = field(default_factory=JudgedDumps)
    recorded_fault: tuple[int | None, FirstFault] | None = None
    """The first NaN or Inf that a recording saw, after its rank if there are several."""
    recorded_endings: list[RankEnding] = field(default_factory=list)
    ending: Ending = field(default_factory=Ending)
    last_write: float = 0
    """When its checkpoints, its log or its output last changed, in Unix time."""
    against: Against | None = None
    other: RunFolder | None = None
    """The folder of the run given with `--against`."""
    skipped: list[Skipped] = field(default_factory=list)
    """What is absent, or could not be read."""

    @property
    def entries(self) -> list[TimelineEntry]:
        return self.series + self.copies

    @property
    def entries_and_strays(self) -> list[TimelineEntry]:
        return self.entries + self.strays

    @property
    def log_findings(self) -> list[Finding]:
        return [*self.curves.precursors, *self.curves.report.findings] if self.curves else []

    def step_after(self, name: str | None) -> int | None:
        """Returns the step after that of the named checkpoint."""
        step = next((entry.step for entry in self.series if entry.name == name), None)
        return None if step is None else step + 1

    def name_entries(self, entries: Sequence[TimelineEntry]) -> str:
        """Returns a short phrase for some checkpoints, such as `checkpoint-120 and later`."""
        judged = [entry for entry in self.series if entry.summary.weight_rms is not None or entry in entries]
        own = [entry for entry in entries if entry in self.series]
        if len(own) > 1 and own == judged[-len(own) :]:
            return "every checkpoint" if len(own) == len(self.series) else f"{own[0].name} and later"
        if len(entries) > 2:
            return f"{entries[0].name} and {counted(len(entries) - 1, 'other checkpoint')}"
        return listed([entry.name for entry in entries])


def two_checkpoints(timeline: Timeline) -> str | None:
    """Returns the reason to skip a rule that needs two comparable checkpoints, or None."""
    return None if any(entry.change for entry in timeline.series) else "no two checkpoints could be compared"
