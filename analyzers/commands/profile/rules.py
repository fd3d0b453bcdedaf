"""The rules of `profile`. No share of time is healthy for every job, so only a comparison can fail a sound trace."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

from tfdebug.analyzers.commands.profile.report import GpuTimes, ProfileReport
from tfdebug.analyzers.commands.profile.steps import NO_STEPS
from tfdebug.analyzers.commands.profile.timing import added_seconds
from tfdebug.analyzers.common.rules.files import damaged_file
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.rule import Hit, Skip, rule
from tfdebug.analyzers.core.wording import counted, duration, listed, percent, ranges
from tfdebug.loaders.tensors.checkpoint import Checkpoint


@dataclass
class Profiled:
    """What the rules of `profile` judge."""

    report: ProfileReport
    is_comparable: bool
    """Whether every trace is undamaged, and has enough steps to show a regression."""
    shows_all_gpu_work: bool
    checkpoints: Sequence[Checkpoint]
    pool: Pool


def _needs_steps(profiled: Profiled) -> str | None:
    return None if profiled.report.steps else NO_STEPS


def _needs_all_gpu_work(profiled: Profiled) -> str | None:
    return None if profiled.shows_all_gpu_work else "hpu_op spans mix the device's work with the host's"


def _needs_gpu(profiled: Profiled) -> str | None:
    return None if profiled.report.gpus else _needs_all_gpu_work(profiled) or "the trace shows no GPU work"


@rule("error")
def regression(
    profiled: Profiled,
    *,
    slowdown: Annotated[float, "The least relative rise of the median step. Timings vary by a few percent."] = 0.1,
) -> Iterator[Hit]:
    """Steps take longer than in the trace given with `--against`.

    The median must have risen, and the middle halves of the two sets of steps must not overlap. Each trace needs
    three steps, or the report is incomplete. Two traces cannot show how far runs or machines differ: set `slowdown`
    above that.

    Remedy: start with the operators whose time grew most.
    """
    ours = profiled.report.summary.step_seconds
    against = profiled.report.against
    if not (profiled.is_comparable and ours and against and against.other_step_seconds):
        return
    theirs = against.other_step_seconds
    change = against.relative_change or 0
    if change > slowdown and ours.p25 > theirs.p75:
        grown = [each for each in against.operators if added_seconds(each) > 0][:3]
        named = [f"{each.name} (+{duration(added_seconds(each))} per step)" for each in grown]
        yield Hit(
            message=f"The median step takes {duration(ours.p50)}, against {duration(theirs.p50)} in the other trace: "
            f"{percent(change)} longer.",
            advice=f"Start with what grew most: {listed(named)}." if named else "Look at what runs between operators.",
            evidence={"relative_change": change, "operators": [each.name for each in grown]},
        )


@rule("info", needs=[_needs_steps, _needs_all_gpu_work])
def data_wait(
    profiled: Profiled, *, share: Annotated[float, "The share of the steps' time. Less is seldom worth the work."] = 0.1
) -> Iterator[Hit | Skip]:
    """Steps stand still while a DataLoader fetches their batch.

    Time in which a GPU still has work is not counted, since the wait then costs nothing. Only torch's DataLoader
    marks its waits.

    Remedy: raise `num_workers` and `prefetch_factor`, or prepare the data ahead of time.
    """
    stalled = profiled.report.summary.data_stall_share
    if stalled is None:
        yield Skip("no DataLoader ran in the steps")
    elif stalled > share:
        idle = ", with no work on a GPU" if profiled.report.gpus else ""
        yield Hit(
            message=f"{percent(stalled).capitalize()} of the steps' time goes to waiting for the DataLoader{idle}.",
            advice="Raise num_workers and prefetch_factor, or prepare the data ahead of time.",
            evidence={"share": stalled},
        )


@rule("info", needs=[_needs_gpu])
def gpu_idle(
    profiled: Profiled,
    *,
    share: Annotated[float, "The share of the GPU's time. Profiling itself leaves some gaps."] = 0.3,
) -> Iterator[Hit]:
    """A GPU has nothing to do for much of the steps' time.

    The host does not launch work fast enough: it waits for data, stops to read a result, or runs many small kernels.

    Remedy: take `.item()` and `.cpu()` out of the step, use larger batches, or try `torch.compile` or CUDA graphs.
    """
    advice = "Take .item() and .cpu() out of the step, use larger batches, or try torch.compile or CUDA graphs."
    return _worst_gpu(profiled, lambda gpu: gpu.idle_share, share, "is idle", advice)


@rule("info", needs=[_needs_gpu])
def exposed_communication(
    profiled: Profiled,
    *,
    share: Annotated[float, "The share of the GPU's time. The last gradients can never be hidden."] = 0.2,
) -> Iterator[Hit]:
    """A GPU spends much of its time in NCCL or RCCL kernels while it computes nothing.

    Such a kernel also runs while it waits for the other ranks, so the cause may be a slow rank and not the network.

    Remedy: look for a rank with a far smaller share, which the others wait for; else communicate less often.
    """
    advice = "If one rank has a far smaller share, the others are waiting for it. If not, communicate less often."
    return _worst_gpu(profiled, lambda gpu: gpu.communication_share, share, "only communicates", advice)


def _worst_gpu(
    profiled: Profiled, share_of: Callable[[GpuTimes], float], limit: float, state: str, advice: str
) -> Iterator[Hit]:
    """Yields one hit, which names the worst GPU, if the share of any is over the limit."""
    if over := sorted((gpu for gpu in profiled.report.gpus if share_of(gpu) > limit), key=share_of, reverse=True):
        others = f", and {counted(len(over) - 1, 'other')} for over {percent(limit)}" if len(over) > 1 else ""
        yield Hit(
            message=f"GPU {over[0].device} {state} for {percent(share_of(over[0]))} of its time{others}.",
            advice=advice,
            files=[gpu.file for gpu in over],
            evidence={"device": over[0].device, "share": share_of(over[0])},
        )


@rule("info", needs=[_needs_steps])
def slow_step(
    profiled: Profiled,
    *,
    ratio: Annotated[float, "A multiple of the median step. Batches of uneven length stay below."] = 2,
) -> Iterator[Hit]:
    """Some steps take far longer than most.

    Usual causes are compilation, a new input shape, garbage collection, logging, a checkpoint, and the optimizer's
    step when gradients are accumulated.

    Remedy: open the trace at that step; if it is the first, give the schedule more warm-up.
    """
    times = profiled.report.summary.step_seconds
    if times is None:
        return
    if slow := [step for step in profiled.report.steps if step.seconds > ratio * times.p50]:
        numbers = sorted({step.step for step in slow})
        which = f"Steps {ranges(numbers)} take up to" if len(numbers) > 1 else f"Step {numbers[0]} takes"
        yield Hit(
            message=f"{which} {duration(times.max)}, while the median is {duration(times.p50)}.",
            advice="Open the trace at that step. If it is the first, give the schedule more warm-up.",
            step=numbers[0],
            files=[step.file for step in slow],
            evidence={"steps": numbers},
        )


RULES = (damaged_file, regression, data_wait, gpu_idle, exposed_communication, slow_step)
