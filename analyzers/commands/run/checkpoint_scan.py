"""Goes through a run's checkpoints in order, reading only what no earlier scan has."""

import re
from collections.abc import Collection, Sequence
from itertools import takewhile

from msgspec import structs

from tfdebug.analyzers.commands.run.cache import SummaryCache
from tfdebug.analyzers.commands.run.checkpoint_change import Change, measure_change
from tfdebug.analyzers.commands.run.checkpoint_summary import CheckpointSummary, summarise_checkpoint
from tfdebug.analyzers.commands.run.rule_traits import NON_FINITE
from tfdebug.analyzers.commands.run.timeline import TimelineEntry
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.options import Selection
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.checkpoints.configs import ADAPTER_CONFIG, MODEL_CONFIG
from tfdebug.loaders.checkpoints.stated_steps import TRAINER_STATE
from tfdebug.loaders.formats.registry import SUFFIXES
from tfdebug.loaders.io import fs
from tfdebug.loaders.training.runs.saved_checkpoint import SavedCheckpoint

MAX_REMOVED = 200
"""How many checkpoints a watch remembers after they are rotated away."""

_NEEDED_TO_RESUME = (*SUFFIXES, ".distcp", ".metadata", ".index.json", TRAINER_STATE, MODEL_CONFIG, ADAPTER_CONFIG)
_TRAINER_ARGUMENTS = "training_args.bin"
_DIGITS = re.compile(r"[0-9]+")


class CheckpointScan:
    """Summarises each checkpoint, compares it with the one before, and remembers both for the next scan."""

    def __init__(self, selection: Selection, gate: Gate, cache: SummaryCache) -> None:
        self._selection, self._gate, self._cache = selection, gate, cache
        self._known: dict[str, TimelineEntry] = {}
        self._known_strays: dict[str, TimelineEntry] = {}

    def update(
        self, checkpoints: Sequence[SavedCheckpoint], pool: Pool, busy: Collection[str] = ()
    ) -> tuple[list[TimelineEntry], list[TimelineEntry]]:
        """Returns the series of checkpoints, and the copies beside it.

        The `busy` paths are being written or deleted, and are not read.
        """
        removed = self._removed(checkpoints)
        gone = {each.path for each in removed}
        numbered = removed + [each for each in checkpoints if each.ordinal is not None]
        series: list[TimelineEntry] = []
        for checkpoint in sorted(numbered, key=lambda each: each.ordinal or 0):
            if entry := self._entry(checkpoint, pool, is_busy=checkpoint.path in busy or checkpoint.path in gone):
                entry.is_removed = checkpoint.path in gone
                self._extend(series, entry, pool)
        is_numbered = bool(series)
        others = [self._entry(each, pool, is_busy=each.path in busy) for each in checkpoints if each.ordinal is None]
        copies = []
        for entry in sorted(filter(None, others), key=lambda entry: (_progress(entry) or 0, _modified(entry))):
            if not is_numbered or (not entry.checkpoint.is_export and _is_later(entry, series[-1])):
                self._extend(series, entry, pool)
            else:
                copies.append(entry)
        self._known = {entry.checkpoint.path: entry for entry in series + copies}
        _mark_unfinished(series)
        return series, copies

    def update_strays(
        self, strays: Sequence[SavedCheckpoint], pool: Pool, busy: Collection[str] = ()
    ) -> list[TimelineEntry]:
        """Returns an entry for each of the folder's other files of tensors."""
        entries = list(filter(None, (self._entry(each, pool, is_busy=each.path in busy) for each in strays)))
        self._known_strays = {entry.checkpoint.path: entry for entry in entries}
        return entries

    def _removed(self, checkpoints: Sequence[SavedCheckpoint]) -> list[SavedCheckpoint]:
        """Returns the checkpoints that an earlier scan saw and that are gone, if they are worth remembering."""
        present = {each.path for each in checkpoints}
        removed = [
            entry.checkpoint
            for path, entry in self._known.items()
            if path not in present and entry.checkpoint.ordinal is not None
            if _is_comparable(entry) or entry.errors(NON_FINITE)
        ]
        return removed[-MAX_REMOVED:]

    def compare(self, before: TimelineEntry, after: TimelineEntry, pool: Pool) -> Change | None:
        """Returns the change between two checkpoints, or None if either is not whole and finite."""
        first, second = before.summary.weights, after.summary.weights
        if first is None or second is None or not _is_comparable(before) or not _is_comparable(after):
            return None
        return self._cache.fetch(
            Change,
            [(entry.checkpoint.path, fs.absolute(entry.checkpoint.path), entry.identity) for entry in (before, after)],
            lambda: measure_change(first, second, self._selection, self._gate, pool),
            lambda change: (
                change.failure is None
                and all(entry.checkpoint.identity() == entry.identity for entry in (before, after))
            ),
        )

    def _entry(self, checkpoint: SavedCheckpoint, pool: Pool, *, is_busy: bool) -> TimelineEntry | None:
        """Returns a checkpoint's entry, made anew if its files changed. None if it is busy and was never read."""
        known = (self._known_strays if checkpoint.is_stray else self._known).get(checkpoint.path)
        if is_busy or (known and known.identity == checkpoint.identity() and known.summary.failure is None):
            return known
        identity = checkpoint.identity()
        summary = self._cache.fetch(
            CheckpointSummary,
            (checkpoint, fs.absolute(checkpoint.path), identity),
            lambda: summarise_checkpoint(checkpoint, self._selection, self._gate, pool),
            lambda summary: summary.failure is None and checkpoint.identity() == identity,
        )
        return TimelineEntry(
            checkpoint=checkpoint, identity=identity, summary=summary, name=valid_text(checkpoint.name)
        )

    def _extend(self, series: list[TimelineEntry], entry: TimelineEntry, pool: Pool) -> None:
        """Appends an entry to the series, with its change since the last comparable one."""
        before = next((each for each in reversed(series) if _is_comparable(each)), None)
        if before and not entry.is_removed and entry.previous_identity != before.identity and not before.is_removed:
            entry.previous_name, entry.previous_identity = before.name, before.identity
            entry.change = self.compare(before, entry, pool)
        if series:
            _share_equal_lists(series[-1], entry)
        series.append(entry)


def _is_comparable(entry: TimelineEntry) -> bool:
    is_finite = not any(finding.rule == NON_FINITE and not finding.suppressed for finding in entry.summary.findings)
    return entry.summary.weight_rms is not None and entry.summary.weights_are_whole and is_finite


def _progress(entry: TimelineEntry) -> int | None:
    """Returns how far training had come at a checkpoint, by the first count of steps or epochs that it has."""
    summary = entry.summary
    counts = (summary.step, summary.epoch, summary.optimizer.step if summary.optimizer else None, entry.checkpoint.step)
    return next((count for count in counts if count is not None), None)


def _modified(entry: TimelineEntry) -> int:
    return max((file.modified_ns for file in entry.identity), default=0)


def _is_later(entry: TimelineEntry, last: TimelineEntry) -> bool:
    own, other = _progress(entry), _progress(last)
    return own is not None and other is not None and own > other


def _share_equal_lists(before: TimelineEntry, after: TimelineEntry) -> None:
    """Saves memory by keeping one copy of the long lists that repeat from one checkpoint to the next."""
    names = {finding.rule: finding.tensors for finding in before.summary.all_findings}
    for finding in after.summary.all_findings:
        if names.get(finding.rule) == finding.tensors:
            finding.tensors = names[finding.rule]
    if (earlier := before.summary.average) and (later := after.summary.average) and earlier.tensors == later.tensors:
        later.tensors = earlier.tensors
    old, new = before.summary.optimizer, after.summary.optimizer
    if old and new and old.shapes == new.shapes:
        new.shapes = old.shapes
    if before.change and after.change and before.change.unchanged == after.change.unchanged:
        after.change = structs.replace(after.change, unchanged=before.change.unchanged)


def _mark_unfinished(series: list[TimelineEntry]) -> None:
    """Sets `missing_files` on the checkpoints whose saving did not finish.

    Only the newest can be unfinished: older ones are often thinned on purpose, to save space.
    """
    for entry in series:
        entry.missing_files = ["weights"] if entry.summary.weights is None and entry.summary.failure is None else []
    numbered = [entry for entry in series if entry.checkpoint.ordinal is not None and not entry.is_removed]
    if len(numbered) > 1 and numbered[-1].identity:  # of a folder that cannot be listed, nothing is known
        *earlier, newest = numbered
        whole = next((each for each in reversed(earlier) if not each.missing_files), None)
        if whole and (missing := _lacking(newest, whole)):
            newest.missing_files = missing
    # The Trainer writes its state last. That reveals a first save that failed, and several in a row on a full disk.
    if len(numbered) == 1 or any(_holds(entry, TRAINER_STATE) for entry in numbered):
        for entry in takewhile(lambda entry: not _holds(entry, TRAINER_STATE), reversed(numbered)):
            if entry.checkpoint.name.startswith("checkpoint-") and _holds(entry, _TRAINER_ARGUMENTS):
                entry.missing_files = entry.missing_files or [TRAINER_STATE]


def _holds(entry: TimelineEntry, name: str) -> bool:
    return any(file.name == name for file in entry.identity)


def _lacking(newest: TimelineEntry, whole: TimelineEntry) -> list[str]:
    """Returns the files of a whole checkpoint for which the newest has no counterpart."""
    present, missing = _kinds_of_file(newest), []
    for kind, names in _kinds_of_file(whole).items():
        own = present.get(kind, [])
        if len(own) < len(names) and _are_one_for_each_model(names):
            missing += [name for name in names if name not in own]
        elif not own:
            missing.append(names[-1])
    return list(map(valid_text, missing))


def _are_one_for_each_model(names: list[str]) -> bool:
    """Whether files are numbered as accelerate numbers models and optimizers: `model.bin`, `model_1.bin` and on."""
    stem, _, suffix = (first := min(names, key=len)).rpartition(".")
    return set(names) == {first, *(f"{stem}_{number}.{suffix}" for number in range(1, len(names)))}


def _kinds_of_file(entry: TimelineEntry) -> dict[str, list[str]]:
    """Returns the files that a resume needs, grouped by their names without digits.

    Shards and ranks may change in number, and a name may hold the step.
    """
    kinds: dict[str, list[str]] = {}
    for name in (file.name for file in entry.identity):
        if name.endswith(_NEEDED_TO_RESUME) and name != entry.checkpoint.name:
            kinds.setdefault(_DIGITS.sub("", name).replace("_.", "."), []).append(name)
    return kinds
