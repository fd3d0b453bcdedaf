"""The inventory of what an analysis was pointed at, from which its report's `complete` is derived.

Each item ends as judged, as set aside because it is beside the point, or as unread. Unread is the default: a tensor
stays so until the command says otherwise, and loaders hand over the files, bytes and rows that they could not read.
"""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec import structs

from tfdebug.analyzers.core import globs
from tfdebug.analyzers.core.gate import Case, Gate
from tfdebug.analyzers.core.options import Selection
from tfdebug.analyzers.core.report import UNREAD, Report, Skipped, SourceFile
from tfdebug.analyzers.core.rule import Rule, Subject
from tfdebug.analyzers.core.wording import counted, listed, valid_text
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.errors import DefectKind, TfdebugError
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect, StoredFile
from tfdebug.loaders.tensors.tensor import DAMAGED, Tensor
from tfdebug.loaders.training.logs.log import Log
from tfdebug.loaders.types import Weights

HEADERS_ONLY = "only headers were read"
_UNOPENED = (DefectKind.UNREADABLE, DefectKind.EXTERNAL_LINK)


class Inputs:
    """What one analysis opened, and what of that went unread. Every report gets its verdict from `finish`."""

    def __init__(self, labels: Iterable[str], gate: Gate) -> None:
        """`labels` name the inputs as the user gave them."""
        self.labels = [valid_text(label) for label in labels]
        self.checkpoints: list[Checkpoint] = []
        self.sources: list[SourceFile] = []
        self._gate = gate
        self._pending: dict[object, Tensor] = {}
        self._unread_tensors: Counter[str] = Counter()
        self._unread_reasons: list[str] = []

    def add(self, *checkpoints: Checkpoint) -> None:
        """Adds checkpoints. Each of their weights is unread until it is marked as judged, or set aside."""
        self.consult(*checkpoints)
        for checkpoint in checkpoints:
            self._pending |= {tensor.storage_key: tensor for tensor in checkpoint.tensors + checkpoint.other_weights}

    def consult(self, *checkpoints: Checkpoint) -> None:
        """Adds checkpoints of which the command needs only the headers or a few tensors. The rest are set aside."""
        for checkpoint in checkpoints:
            self.checkpoints.append(checkpoint)
            self.list_files(checkpoint.files)

    def open(self, source: Weights, selection: Selection | None = None, *, headers_only: bool = False) -> Checkpoint:
        """Loads a checkpoint, or the variant and key of it that `selection` names, and consults it."""
        variant, key = (selection.variant, selection.key) if selection else (None, None)
        checkpoint = load_checkpoint(source, variant, key, headers_only=headers_only)
        self.consult(checkpoint)
        return checkpoint

    def add_log(self, log: Log) -> None:
        """Adds a log, with the rows and columns that its reader could not take."""
        self.list_files(log.files)
        self._unread_reasons += log.unread

    def list_files(self, files: Iterable[StoredFile]) -> None:
        """Lists files in the report without holding them to stay unchanged, since a live job appends to its logs."""
        self.sources += [SourceFile(valid_text(each.file.path), each.format, each.file.size) for each in files]

    def select(self, names: Sequence[str], selection: Selection, noun: str = "tensor") -> list[int]:
        """Returns the indices of the names that `include` and `exclude` leave, and raises if they leave none."""
        selected = globs.select(names, selection.include, selection.exclude)
        if names and not selected:
            self.reject_empty_selection(f"none of its {counted(len(names), noun)}")
        return selected

    def reject_empty_selection(self, outcome: str, label: str | None = None) -> None:
        """Raises, unless the match may lie in a damaged file, which the report will then name."""
        if not self.may_have_lost_tensors:
            raise TfdebugError(f"{label or self.labels[0]}: --include and --exclude select {outcome}")

    def record_failures(self, tensors: list[Tensor], failures: Mapping[int, UnreadableDataError]) -> None:
        """Marks in `tensors` those whose data could not be decoded, and adds a defect for each file that held one."""
        self.set_aside(tensors[index] for index in failures)  # the marked copies stand for them from here on
        by_file: dict[str, list[int]] = {}
        for index, error in sorted(failures.items()):
            by_file.setdefault(error.path, []).append(index)
            tensors[index] = structs.replace(tensors[index], boxes=(), unreadable=DAMAGED)
        for path, indices in by_file.items():
            names = tuple(tensors[index].name for index in indices)
            detail = f"{os.path.basename(path)} is damaged: in {names[0]}, {failures[indices[0]].detail}"
            self._holder_of(path).defects.append(Defect(DefectKind.MALFORMED, (path,), detail, names))
            self.mark_unread(_lost_in([path]))

    def _holder_of(self, path: str) -> Checkpoint:
        holders = (each for each in self.checkpoints if any(stored.file.path == path for stored in each.files))
        return next(holders, self.checkpoints[-1])

    def mark_judged(self, tensors: Sequence[Tensor]) -> None:
        """Notes that the rules see these tensors. One whose values cannot be read is unread all the same."""
        self.set_aside(tensors)
        self.mark_tensors_unread(tensor for tensor in tensors if tensor.unreadable)

    def set_aside(self, tensors: Iterable[Tensor]) -> None:
        """Notes that these tensors are beside the point, as are those that the options leave out."""
        for tensor in tensors:
            self._pending.pop(tensor.storage_key, None)

    def set_aside_unselected(self, tensors: Sequence[Tensor], selected: Iterable[int]) -> None:
        if len(kept := set(selected)) < len(tensors):
            self.set_aside(tensor for index, tensor in enumerate(tensors) if index not in kept)

    def mark_tensors_unread(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._pending.pop(tensor.storage_key, None)
            self._unread_tensors[why_unread(tensor)] += 1

    def mark_unread(self, reason: str) -> None:
        """Notes that something other than a tensor went unread."""
        self._unread_reasons.append(reason)

    @property
    def may_have_lost_tensors(self) -> bool:
        return any(map(loses_tensors, self.checkpoints))

    @property
    def is_complete(self) -> bool:
        return not self.unread

    @property
    def unread(self) -> list[Skipped]:
        """What went unread and why: files, then tensors, then all else."""
        reasons = [reason for checkpoint in self.checkpoints for reason in unread_files(checkpoint)]
        reasons += [f"{counted(count, 'tensor')} not read: {why}" for why, count in self._unread_tensors.items()]
        if pending := [tensor.name for tensor in self._pending.values()]:
            reasons.append(f"{counted(len(pending), 'tensor')} not read: no check covers {listed(pending)}")
        return [Skipped(UNREAD, reason) for reason in dict.fromkeys(reasons + self._unread_reasons)]

    def check_unchanged(self) -> None:
        for checkpoint in self.checkpoints:
            checkpoint.check_unchanged()

    def finish(self, report: Report, rules: Iterable[Rule[Subject]], subject: Subject, *further: Case[Subject]) -> None:
        """Fills in what was and was not read, runs the rules, sets the verdict, and checks that no file changed."""
        report.sources = self.sources
        report.skipped = [Skipped(each.check, valid_text(each.reason)) for each in self.unread + report.skipped]
        report.summary.other_weights += [valid_text(path) for each in self.checkpoints for path in each.passed_over]
        self._gate.judge(report, rules, subject, *further)
        self.check_unchanged()


def unread_files(checkpoint: Checkpoint) -> list[str]:
    """Returns a reason for each file that was not opened, and one for those that damage kept from being read whole."""
    unopened = [defect for defect in checkpoint.defects if defect.kind in _UNOPENED]
    damaged = [defect for defect in checkpoint.defects if defect.kind.may_lose_tensors and defect not in unopened]
    reasons = [defect.detail for defect in unopened]
    if loses_tensors(structs.replace(checkpoint, defects=damaged)):
        reasons.append(_lost_in(path for defect in damaged for path in defect.paths))
    return reasons


def _lost_in(paths: Iterable[str]) -> str:
    return f"{listed(list(dict.fromkeys(map(os.path.basename, paths))))} could not be read in full"


def loses_tensors(checkpoint: Checkpoint) -> bool:
    """Returns whether a damaged or missing file may hold tensors that were never even listed."""
    defects = [defect for defect in checkpoint.defects if defect.kind.may_lose_tensors]
    if not defects:
        return False
    paths = {tensor.path for tensor in checkpoint.tensors}
    names = {tensor.name for tensor in checkpoint.tensors}
    return not all(paths.issuperset(defect.paths) and names.issuperset(defect.tensors) for defect in defects)


def why_unread(tensor: Tensor) -> str:
    return tensor.unreadable or HEADERS_ONLY
