"""Goes through a run's checkpoints in order, reading only what no earlier look has."""

import re
from collections.abc import Collection, Sequence
from itertools import takewhile

from msgspec import structs

from tfdebug.analyzers.commands.run.cache import SummaryCache
from tfdebug.analyzers.commands.run.checkpoint_change import Change, measure_change
from tfdebug.analyzers.commands.run.checkpoint_summary import CheckpointSummary, summarise_checkpoint
from tfdebug.analyzers.commands.run.timeline import TimelineEntry
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.options import Selection
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.checkpoints.configs import ADAPTER_CONFIG, MODEL_CONFIG
from tfdebug.loaders.formats.registry import SUFFIXES
from tfdebug.loaders.io import fs
from tfdebug.loaders.training.runs.saved_checkpoint import TRAINER_STATE, SavedCheckpoint

MOST_REMOVED = 200
"""How many checkpoints a watch remembers after they are rotated away."""

_NEEDED = (*SUFFIXES, ".distcp", ".metadata", ".index.json", TRAINER_STATE, MODEL_CONFIG, ADAPTER_CONFIG)
_TRAINER_ARGUMENTS = "training_args.bin"
_DIGITS = re.compile(r"[0-9]+")


class CheckpointScan:
    def __init__(self, selection: Selection, gate: Gate, cache: SummaryCache) -> None:
        self._selection, self._gate, self._cache = selection, gate, cache
        self._known: dict[str, TimelineEntry] = {}

    def look(
        self, saves: Sequence[SavedCheckpoint], pool: Pool, busy: Collection[str] = ()
    ) -> tuple[list[TimelineEntry], list[TimelineEntry]]:
        """The series, and the copies beside it. The `busy` paths are being written or deleted, and are left alone."""
        present = {save.path for save in saves}
        removed = [m for path, m in self._known.items() if path not in present and m.save.ordinal is not None]
        removed = [moment for moment in removed if _is_comparable(moment) or moment.errors("non-finite")]
        gone = {moment.save.path for moment in removed[-MOST_REMOVED:]}
        numbered = [moment.save for moment in removed[-MOST_REMOVED:]] + [s for s in saves if s.ordinal is not None]
        series: list[TimelineEntry] = []
        for save in sorted(numbered, key=lambda save: save.ordinal or 0):
            if moment := self._moment(save, pool, is_busy=save.path in busy or save.path in gone):
                moment.is_removed = save.path in gone
                self._extend(series, moment, pool)
        others = [self._moment(save, pool, is_busy=save.path in busy) for save in saves if save.ordinal is None]
        aside, is_numbered = [], bool(series)
        for moment in sorted(filter(None, others), key=lambda m: (_progress(m) or 0, _modified(m))):
            if not is_numbered or (not moment.save.is_export and _is_later(moment, series[-1])):
                self._extend(series, moment, pool)
            else:
                aside.append(moment)
        self._known = {moment.save.path: moment for moment in series + aside}
        _find_unfinished(series)
        return series, aside

    def compare(self, before: TimelineEntry, after: TimelineEntry, pool: Pool) -> Change | None:
        first, second = before.digest.weights, after.digest.weights
        if first is None or second is None or not _is_comparable(before) or not _is_comparable(after):
            return None
        return self._cache.fetch(
            Change,
            [(moment.save.path, fs.absolute(moment.save.path), moment.identity) for moment in (before, after)],
            lambda: measure_change(first, second, self._selection, self._gate, pool),
            lambda change: change.failure is None and all(m.save.identity() == m.identity for m in (before, after)),
        )

    def _moment(self, save: SavedCheckpoint, pool: Pool, *, is_busy: bool) -> TimelineEntry | None:
        known = self._known.get(save.path)
        if is_busy or (known and known.identity == save.identity() and known.digest.failure is None):
            return known
        identity = save.identity()
        digest = self._cache.fetch(
            CheckpointSummary,
            (save.path, fs.absolute(save.path), identity),
            lambda: summarise_checkpoint(save, self._selection, self._gate, pool),
            lambda digest: digest.failure is None and save.identity() == identity,
        )
        return TimelineEntry(save, identity, digest, valid_text(save.name))

    def _extend(self, series: list[TimelineEntry], moment: TimelineEntry, pool: Pool) -> None:
        before = next((each for each in reversed(series) if _is_comparable(each)), None)
        if before and not moment.is_removed and moment.since_identity != before.identity and not before.is_removed:
            moment.since, moment.since_identity = before.name, before.identity
            moment.change = self.compare(before, moment, pool)
        if series:
            _share(series[-1], moment)
        series.append(moment)


def _is_comparable(moment: TimelineEntry) -> bool:
    is_finite = not any(finding.rule == "non-finite" and not finding.suppressed for finding in moment.digest.findings)
    return moment.digest.weight_rms is not None and moment.digest.weights_are_whole and is_finite


def _progress(moment: TimelineEntry) -> int | None:
    digest = moment.digest
    counts = (digest.step, digest.epoch, digest.optimizer.step if digest.optimizer else None, moment.save.step)
    return next((count for count in counts if count is not None), None)


def _modified(moment: TimelineEntry) -> int:
    return max((file.modified_ns for file in moment.identity), default=0)


def _is_later(moment: TimelineEntry, last: TimelineEntry) -> bool:
    own, other = _progress(moment), _progress(last)
    return own is not None and other is not None and own > other


def _share(before: TimelineEntry, after: TimelineEntry) -> None:
    """Long lists mostly repeat from one checkpoint to the next, and one copy of each will do."""
    names = {finding.rule: finding.tensors for finding in before.digest.all_findings}
    for finding in after.digest.all_findings:
        if names.get(finding.rule) == finding.tensors:
            finding.tensors = names[finding.rule]
    old, new = before.digest.optimizer, after.digest.optimizer
    if old and new and old.shapes == new.shapes:
        new.shapes = old.shapes
    if before.change and after.change and before.change.still == after.change.still:
        after.change = structs.replace(after.change, still=before.change.still)


def _find_unfinished(series: list[TimelineEntry]) -> None:
    """Only the newest saves can be unfinished: older ones are often thinned on purpose, to save space."""
    for moment in series:
        moment.lacks = ["weights"] if moment.digest.weights is None and moment.digest.failure is None else []
    numbered = [m for m in series if m.save.ordinal is not None and not m.is_removed]
    if len(numbered) > 1 and numbered[-1].identity:  # of a folder that cannot be listed, nothing is known
        *earlier, newest = numbered
        model = next((each for each in reversed(earlier) if not each.lacks), None)
        has = _kinds_of_file(newest)
        if model and (lacks := [name for kind, name in _kinds_of_file(model).items() if kind not in has]):
            newest.lacks = lacks
    # The Trainer writes its state last. That tells a first save that failed, and several in a row on a full disk.
    if len(numbered) == 1 or any(_holds(moment, TRAINER_STATE) for moment in numbered):
        for moment in takewhile(lambda moment: not _holds(moment, TRAINER_STATE), reversed(numbered)):
            if moment.save.name.startswith("checkpoint-") and _holds(moment, _TRAINER_ARGUMENTS):
                moment.lacks = moment.lacks or [TRAINER_STATE]


def _holds(moment: TimelineEntry, name: str) -> bool:
    return any(file.name == name for file in moment.identity)


def _kinds_of_file(moment: TimelineEntry) -> dict[str, str]:
    """Shards and ranks may change in number, and a name may hold the step."""
    files = (file.name for file in moment.identity if file.name.endswith(_NEEDED) and file.name != moment.save.name)
    return {_DIGITS.sub("", name).replace("_.", "."): valid_text(name) for name in files}
