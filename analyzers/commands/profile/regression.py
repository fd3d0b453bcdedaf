"""Sets the times of a trace against those of another."""

from tfdebug.analyzers.commands.profile.report import OperatorChange, ProfileComparison
from tfdebug.analyzers.commands.profile.steps import percentiles
from tfdebug.analyzers.commands.profile.timing import Timing

FEWEST_STEPS = 3
"""With fewer, the spread of a trace's steps is unknown."""


def can_be_judged(timing: Timing) -> bool:
    """The same step on several ranks is one step."""
    return len({step.step for step in timing.steps}) >= FEWEST_STEPS


def compare_timings(ours: Timing, theirs: Timing) -> ProfileComparison:
    steps, other_steps = percentiles(ours.steps), percentiles(theirs.steps)
    is_per_step = bool(steps and other_steps)
    times, others = (_by_name(each, len(each.steps) if is_per_step else 1) for each in (ours, theirs))
    changes = []
    for name in times | others:
        (own, gpu), (other_own, other_gpu) = times.get(name, (0.0, 0.0)), others.get(name, (0.0, 0.0))
        changes.append(OperatorChange(name, own, other_own, gpu, other_gpu))
    changes.sort(key=lambda change: -abs(added_seconds(change)))
    relative = steps.p50 / other_steps.p50 - 1 if steps and other_steps and other_steps.p50 else None
    return ProfileComparison(other_steps, relative, is_per_step, changes)


def added_seconds(change: OperatorChange) -> float:
    """On the host or on the GPU, whichever changed more; they run side by side, so a sum would mean nothing."""
    return max(change.self_seconds - change.other_self_seconds, change.gpu_seconds - change.other_gpu_seconds, key=abs)


def _by_name(timing: Timing, steps: int) -> dict[str, tuple[float, float]]:
    return {row.name: (row.self_seconds / steps, row.gpu_seconds / steps) for row in timing.totals.operators}
