"""The report of `memory`."""

from msgspec import Struct, field

from tfdebug.analyzers.commands.memory.options import OptimizerKind, TrainingDtype
from tfdebug.analyzers.core.report import Report


class Holder(Struct):
    """The live allocations that were made in one place."""

    site: str
    """In a snapshot, the innermost line outside torch; in a trace, the outermost operator."""
    bytes: int
    allocations: int | None
    """Null for what a trace counts in its totals without having seen it allocated."""
    stack: list[str]
    """Of the largest of them, innermost first."""


class Blocks(Struct):
    """The bytes of a snapshot that were reserved and not allocated: rounding, awaiting free, and free."""

    rounding_bytes: int
    """What the allocator added to the sizes that were asked for. `torch.cuda.memory_allocated()` counts it."""
    awaiting_free_bytes: int
    """Released, but still in use on another stream."""
    free_bytes: int
    split_bytes: int
    """Free, but in segments that also hold live blocks, so `empty_cache()` cannot return them."""
    largest_free_bytes: int
    fragmentation: float
    """Split over reserved bytes."""


class OutOfMemory(Struct):
    event: int
    requested_bytes: int
    allocated_bytes: int | None
    reserved_bytes: int | None
    device_free_bytes: int | None
    site: str
    is_last: bool
    """Whether no allocation succeeded after it."""


class StepMemory(Struct):
    step: int
    """The profiler's number; for an optimizer's steps, counted from 1."""
    low_bytes: int
    peak_bytes: int


class Growth(Struct):
    """From the low point of the second step to that of the last. The first step makes the optimizer's state."""

    bytes_per_step: float
    is_steady: bool
    """Whether it rose in every step."""
    holders: list[Holder]
    """With what each gained."""


class Point(Struct):
    """The most that was held in the events from this one to the next point."""

    event: int
    allocated_bytes: int
    reserved_bytes: int | None


class DeviceMemory(Struct, kw_only=True):
    device: str
    file: str
    allocated_bytes: int
    reserved_bytes: int | None
    """Both at the end. The CPU reserves nothing."""
    blocks: Blocks | None = None
    events: int = 0
    """Allocations and releases."""
    peak_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    holders: list[Holder] = field(default_factory=list)
    """At the peak, or at the end where there is no history."""
    steps: list[StepMemory] = field(default_factory=list)
    growth: Growth | None = None
    out_of_memory: list[OutOfMemory] = field(default_factory=list)
    curve: list[Point] = field(default_factory=list)

    @property
    def fullest_bytes(self) -> int:
        """The most that it is known to have held."""
        return self.allocated_bytes if self.peak_bytes is None else self.peak_bytes


class TrainingEstimate(Struct, kw_only=True):
    """For one device, without activations, temporary buffers or the CUDA context."""

    dtype: TrainingDtype | None
    """Null for each weight's own."""
    optimizer: OptimizerKind
    master_weights: bool
    shards: int
    zero_stage: int
    trained_parameters: int
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    """With the master weights."""
    total_bytes: int


class MemoryReport(Report, kw_only=True, tag="memory"):
    devices: list[DeviceMemory] = field(default_factory=list)
    """Measured, from a snapshot or a trace."""
    estimate: TrainingEstimate | None = None
    """From a checkpoint's headers."""
