"""The rules of `memory`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

from tfdebug.analyzers.commands.memory.from_trace import CPU
from tfdebug.analyzers.commands.memory.report import DeviceMemory, OutOfMemory
from tfdebug.analyzers.common.rules.files import FILE_RULES
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.rule import Hit, Skip, rule
from tfdebug.analyzers.core.wording import byte_size, counted, percent
from tfdebug.loaders.tensors.checkpoint import Checkpoint

_MIN_STEPS = 5
"""The fewest steps from which growth is judged.

They give three rises in a row after the first step, which is more than state that is created late would cause.
"""
_EXPANDABLE = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
NO_HISTORY = "the snapshot has no history: call torch.cuda.memory._record_memory_history() before the steps"


@dataclass
class Usage:
    """What the rules of `memory` judge."""

    checkpoints: Sequence[Checkpoint]
    pool: Pool
    devices: Sequence[DeviceMemory] = ()


def _needs_history(usage: Usage) -> str | None:
    return None if any(device.events or device.out_of_memory for device in usage.devices) else NO_HISTORY


@rule("error", "warning", needs=[_needs_history])
def out_of_memory(usage: Usage) -> Iterator[Hit]:
    """An allocation failed.

    It is a warning if later ones succeeded, since cuDNN and searches for a batch size catch the failure and go on.

    Remedy: if the reserved memory had room for it, use expandable segments; else shrink what holds the peak.
    """
    for device in usage.devices:
        if failures := device.out_of_memory:
            last = failures[-1]
            times = f" It failed {len(failures):,} times in all." if len(failures) > 1 else ""
            outcome = "" if last.is_last else " The job went on."
            yield Hit(
                message=f"{device.device} could not allocate {byte_size(last.requested_bytes)} for {last.site}"
                f"{_sizes_text(last)}.{times}{outcome}",
                advice=_remedy(last),
                severity="error" if last.is_last else "warning",
                files=[device.file],
                evidence={"device": device.device, "requested_bytes": last.requested_bytes, "count": len(failures)},
            )


def _sizes_text(failure: OutOfMemory) -> str:
    sizes = failure.allocated_bytes, failure.reserved_bytes, failure.device_free_bytes
    named = zip(sizes, ("allocated", "reserved", "free on the device"), strict=True)
    known = [f"{byte_size(size)} {name}" for size, name in named if size is not None]
    return f" ({', '.join(known)})"


def _remedy(failure: OutOfMemory) -> str:
    if failure.reserved_bytes is not None and failure.allocated_bytes is not None:
        unused = failure.reserved_bytes - failure.allocated_bytes
        if unused >= failure.requested_bytes:
            return f"{byte_size(unused)} was reserved and unused, but not in one piece. Try {_EXPANDABLE}."
    return "Shrink what holds the peak: use a smaller batch or activation checkpointing, or shard the model."


@rule("warning", "info", needs=[_needs_history])
def memory_growth(
    usage: Usage,
    *,
    bytes_per_step: Annotated[float, "The least growth. A list of detached losses grows by less."] = 100_000,
) -> Iterator[Hit | Skip]:
    """The lowest memory use within a step rises with every step.

    Usually a list or a running sum keeps outputs, or the graph behind a loss. It needs five steps, and leaves out the
    first. On the CPU it is a note, since the profiler does not see the release of what was allocated before it began.

    Remedy: keep `loss.item()` or a detached copy on the CPU, and not the tensor.
    """
    if all(len(device.steps) < _MIN_STEPS for device in usage.devices):
        yield Skip(f"fewer than {_MIN_STEPS} steps are marked, by the profiler or an optimizer")
    for device in usage.devices:
        growth, steps = device.growth, device.steps
        if len(steps) >= _MIN_STEPS and growth and growth.is_steady and growth.bytes_per_step > bytes_per_step:
            source = f", mostly from {growth.holders[0].site}" if growth.holders else ""
            yield Hit(
                message=f"Memory on {device.device} grows by {byte_size(growth.bytes_per_step)} per step over "
                f"{counted(len(steps) - 2, 'step')}{source}.",
                advice="Find what holds on to these tensors, and store loss.item() or a detached CPU copy instead.",
                severity="info" if device.device == CPU else "warning",
                step=steps[2].step,
                files=[device.file],
                evidence={"device": device.device, "bytes_per_step": growth.bytes_per_step},
            )


@rule("info")
def fragmentation(
    usage: Usage,
    *,
    share: Annotated[float, "The share of reserved bytes. Some splitting is how the allocator works."] = 0.25,
    least_bytes: Annotated[float, "A few segments of 20 MiB are split in every small job."] = 100e6,
) -> Iterator[Hit | Skip]:
    """Much of a snapshot's reserved memory is free, but lies in segments that also hold live blocks.

    It cannot go back to the device, and serves only requests that fit its gaps. That does no harm until one does not.

    Remedy: set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`, or pad batches to a few sizes.
    """
    for device in usage.devices:
        if device.blocks is None:
            yield Skip("only a snapshot shows the blocks")
        elif device.blocks.fragmentation > share and device.blocks.split_bytes > least_bytes:
            yield Hit(
                message=f"{byte_size(device.blocks.split_bytes)} on {device.device}, or "
                f"{percent(device.blocks.fragmentation)} of what is reserved, is free but lies between blocks in use.",
                advice=f"If memory is short, set {_EXPANDABLE}, or pad batches to a few sizes.",
                files=[device.file],
                evidence={"device": device.device, "share": device.blocks.fragmentation},
            )


RULES = (*FILE_RULES, out_of_memory, memory_growth, fragmentation)
