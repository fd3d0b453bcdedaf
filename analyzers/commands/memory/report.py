"""The report of `memory`."""

from msgspec import Struct, field

from tfdebug.analyzers.commands.memory.options import OptimizerKind, TrainingDtype
from tfdebug.analyzers.core.report import Report


class Holder(Struct):
    """The live allocations that were made in one place."""

    site: str
    """Where they were made: in a snapshot, the innermost line outside torch; in a trace, the outermost operator."""
    bytes: int
    allocations: int | None
    """How many there are. Null for what a trace counts in its totals without having seen it allocated."""
    stack: list[str]
    """The stack of the largest of them, innermost first."""


class Blocks(Struct):
    """The bytes of a snapshot that were reserved and not allocated: rounding, awaiting free, and free."""

    rounding_bytes: int
    """What the allocator added to the sizes that were asked for. `torch.cuda.memory_allocated()` counts it."""
    awaiting_free_bytes: int
    """Bytes that were released, but are still in use on another stream."""
    free_bytes: int
    split_bytes: int
    """Free bytes in segments that also hold live blocks, so that `empty_cache()` cannot return them."""
    largest_free_bytes: int
    fragmentation: float
    """`split_bytes` as a share of the reserved bytes."""


class OutOfMemory(Struct):
    """One allocation that failed, and the device's totals at that time."""

    event: int
    """How many allocations and releases came before it."""
    requested_bytes: int
    allocated_bytes: int | None
    reserved_bytes: int | None
    device_free_bytes: int | None
    site: str
    is_last: bool
    """Whether no allocation succeeded after it."""


class StepMemory(Struct):
    """The least and the most that was allocated during one step."""

    step: int
    """The profiler's number for the step. An optimizer's steps are counted from 1."""
    low_bytes: int
    peak_bytes: int


class Growth(Struct):
    """How the allocated bytes grew, from the low point of the second step to that of the last.

    The first step is left out, since it creates the optimizer's state.
    """

    bytes_per_step: float
    is_steady: bool
    """Whether the low point rose in every step."""
    holders: list[Holder]
    """The sites that grew, each with the bytes and allocations that it gained."""


class Point(Struct):
    """One point of the memory curve: the most that was held from its event until the next point's."""

    event: int
    allocated_bytes: int
    reserved_bytes: int | None


class DeviceMemory(Struct, kw_only=True):
    """The measured memory of one device, from one file."""

    device: str
    file: str
    allocated_bytes: int
    """The bytes that were allocated at the end."""
    reserved_bytes: int | None
    """The bytes that were reserved at the end. Null for the CPU, which reserves nothing."""
    blocks: Blocks | None = None
    events: int = 0
    """How many allocations and releases were recorded."""
    peak_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    holders: list[Holder] = field(default_factory=list)
    """What held the memory at the peak, or at the end where there is no history."""
    steps: list[StepMemory] = field(default_factory=list)
    growth: Growth | None = None
    out_of_memory: list[OutOfMemory] = field(default_factory=list)
    curve: list[Point] = field(default_factory=list)

    @property
    def fullest_bytes(self) -> int:
        """The most bytes that the device is known to have held."""
        return self.allocated_bytes if self.peak_bytes is None else self.peak_bytes


class TrainingEstimate(Struct, kw_only=True):
    """The memory that training takes on one device, without activations, temporary buffers or the CUDA context."""

    dtype: TrainingDtype | None
    """The dtype of weights and gradients. Null if each weight keeps its stored dtype."""
    optimizer: OptimizerKind
    master_weights: bool
    shards: int
    zero_stage: int
    trained_parameters: int
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    """The bytes of the optimizer's state, including any master weights."""
    total_bytes: int


class MemoryReport(Report, kw_only=True, tag="memory"):
    devices: list[DeviceMemory] = field(default_factory=list)
    """The memory that was measured, if the input is a snapshot or a trace."""
    estimate: TrainingEstimate | None = None
    """The estimate from the headers, if the input is a checkpoint."""
