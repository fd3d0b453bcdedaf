"""Turns a timeline into the report's records."""

from collections.abc import Sequence

import numpy as np

from tfdebug.analyzers.commands.run.report import CheckpointStats
from tfdebug.analyzers.commands.run.resumability import Resumability
from tfdebug.analyzers.commands.run.rule_traits import NON_FINITE, OPTIMIZER_RESET
from tfdebug.analyzers.commands.run.timeline import Timeline, TimelineEntry
from tfdebug.analyzers.core.report import UNREAD, Skipped, SourceFile
from tfdebug.analyzers.core.statistics import median
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.training.logs.log import Series

_LOSS_POINTS = 5


def block_names(timeline: Timeline) -> list[str]:
    """Returns the blocks whose change was measured, in order."""
    changes = (entry.change.by_block for entry in timeline.series if entry.change)
    return list(dict.fromkeys(block for by_block in changes for block in by_block))


def checkpoint_records(timeline: Timeline, resumability: Resumability, blocks: Sequence[str]) -> list[CheckpointStats]:
    """Returns the report's row for each checkpoint."""
    log = timeline.curves.log if timeline.curves else None
    steps = np.unique([entry.step for entry in timeline.entries if entry.step is not None])
    reach = float(np.diff(steps).min()) / 2 if len(steps) > 1 else 1
    return [
        CheckpointStats(
            name=entry.name,
            path=valid_text(entry.checkpoint.path),
            step=entry.step,
            state=resumability.states[entry],
            bytes=sum(file.size for file in entry.identity),
            loss=_loss_at(timeline.curves.loss if timeline.curves else None, entry.step),
            eval_loss=_nearest(log.eval_losses[0] if log and log.eval_losses else None, entry.step, reach),
            weight_rms=None if entry.errors(NON_FINITE) else entry.summary.weight_rms,
            change=entry.change.relative_l2 if entry.change else None,
            block_changes=[entry.change.by_block.get(block) for block in blocks] if entry.change else [],
            optimizer_step=entry.summary.optimizer.step if entry.summary.optimizer else None,
            update_ratio=entry.summary.optimizer.update_ratio if entry.summary.optimizer else None,
        )
        for entry in timeline.entries
    ]


def _loss_at(series: Series | None, step: int | None) -> float | None:
    """Returns the median of the last few losses up to a step. None if one is not finite, or the log ends too early."""
    if series is None or step is None or not len(series.steps):
        return None
    stop = int(np.searchsorted(series.steps, step, "right"))
    values = series.values[max(stop - _LOSS_POINTS, 0) : stop]
    is_past_log = step - series.steps[-1] > np.diff(series.steps[-2:]).sum()
    return median(values) if len(values) and np.isfinite(values).all() and not is_past_log else None


def _nearest(series: Series | None, step: int | None, reach: float) -> float | None:
    """Returns the value that was logged nearest to a step, if it is finite and under `reach` steps away."""
    if series is None or step is None or not len(series.steps):
        return None
    place = int(np.abs(series.steps - step).argmin())
    value = float(series.values[place])
    return value if abs(series.steps[place] - step) < max(reach, 0.5) and np.isfinite(value) else None


def best_by_evaluation(records: Sequence[CheckpointStats]) -> str | None:
    """Returns the name of the sound checkpoint with the lowest evaluation loss."""
    sound = [each for each in records if each.eval_loss is not None and each.state in ("good", "after-fault")]
    return min(sound, key=lambda each: each.eval_loss or 0).name if sound else None


def source_files(timeline: Timeline) -> list[SourceFile]:
    """Returns the files that were read, each once."""
    sources = [
        source for entry in timeline.entries_and_strays if not entry.is_removed for source in entry.summary.sources
    ]
    sources += timeline.dumps.sources + (timeline.curves.report.sources if timeline.curves else [])
    return list({source.path: source for source in sources}.values())


def what_was_skipped(timeline: Timeline) -> list[Skipped]:
    """Returns the checks that lacked their input, and what went unread in each checkpoint.

    All checkpoints skip the same checks, so only those of the newest whole one are listed.
    """
    skipped = list(timeline.skipped)
    for entry in timeline.entries_and_strays:
        for reason in entry.summary.unread:
            is_named = entry.checkpoint.is_stray or reason.startswith(entry.checkpoint.path)
            skipped.append(Skipped(UNREAD, reason if is_named else f"in {entry.name}, {reason}"))
        if entry.summary.failure:
            skipped.append(Skipped(UNREAD, entry.summary.failure))
        if entry.change and entry.change.failure:
            skipped.append(Skipped("change", entry.change.failure))
    newest = next((entry for entry in reversed(timeline.series) if _is_sound(entry)), None)
    has_two_states = sum(entry.summary.optimizer is not None for entry in timeline.series) > 1
    covered = (UNREAD, OPTIMIZER_RESET) if has_two_states else (UNREAD,)
    skipped += [each for each in (newest.summary.skipped if newest else ()) if each.check not in covered]
    skipped += timeline.dumps.skipped
    if curves := timeline.curves:
        for each in curves.report.skipped:
            # A log that is too short to judge is no reason to doubt the checkpoints.
            is_short = each.check == UNREAD and each.reason == curves.shortage
            skipped.append(Skipped("dynamics", each.reason) if is_short and timeline.entries else each)
    return list(dict.fromkeys(skipped))


def other_weights(timeline: Timeline) -> list[str]:
    """Returns the newest checkpoint of each other series, and the other sets of weights in the run's last."""
    within = [path for entry in timeline.series[-1:] for path in entry.summary.passed_over]
    return [*map(valid_text, timeline.folder.passed_over), *within]


def _is_sound(entry: TimelineEntry) -> bool:
    return entry.summary.complete and entry.summary.weights_are_whole and not entry.errors(NON_FINITE)
