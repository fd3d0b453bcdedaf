"""The report of `profile`. Times are in seconds."""

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Report, Summary


class OperatorTimes(Struct):
    """The calls and times of one operator on the host.

    As in torch's `key_averages()`, annotations and calls into CUDA count as operators.
    """

    name: str
    calls: int
    self_seconds: float
    """Its time without that of the operators that it called."""
    total_seconds: float
    gpu_seconds: float
    """The time of the kernels and copies that it launched itself."""


class KernelTimes(Struct):
    """The calls and time of one kernel or copy on the GPUs."""

    name: str
    calls: int
    seconds: float


class StepTimes(Struct):
    """The times of one step that the profiler marked."""

    step: int
    file: str
    seconds: float
    """The step's duration, as the host saw it."""
    data_wait_seconds: float | None
    """The time spent waiting for a DataLoader. Null if the trace shows none."""
    data_stall_seconds: float | None
    """The part of that wait during which no GPU had work. Also null if the trace lacks some of their work."""


class GpuTimes(Struct):
    """How one GPU spent the time of the steps, or of the whole trace if it marks none.

    The four shares add up to 1. Each count of seconds takes overlapping streams once, but computing, communicating and
    copying may overlap each other.
    """

    device: str
    file: str
    seconds: float
    busy_seconds: float
    compute_seconds: float
    communication_seconds: float
    copy_seconds: float
    compute_share: float
    communication_share: float
    """The share in which it communicated, and computed nothing."""
    copy_share: float
    """The share in which it copied, and neither computed nor communicated."""
    idle_share: float


class StepPercentiles(Struct):
    """Percentiles of the steps' durations. They follow NumPy's `inverted_cdf`, so each is the time of a real step."""

    count: int
    min: float
    p25: float
    p50: float
    p75: float
    p90: float
    p99: float
    max: float


class OperatorChange(Struct):
    """One operator's times in this trace, and in the other."""

    name: str
    self_seconds: float
    other_self_seconds: float
    gpu_seconds: float
    other_gpu_seconds: float


class ProfileComparison(Struct):
    """This trace's times, set against those of another."""

    other_step_seconds: StepPercentiles | None
    relative_change: float | None
    """The relative change in the median step's duration. Positive if this trace is slower."""
    is_per_step: bool
    """Whether the operators' times are divided by the number of steps, which needs steps in both traces."""
    operators: list[OperatorChange]
    """The operators of both traces, with the largest change first."""


class ProfileSummary(Summary, kw_only=True):
    step_seconds: StepPercentiles | None = None
    data_wait_share: float | None = None
    """The share of the steps' time that was spent waiting for a DataLoader."""
    data_stall_share: float | None = None
    """The share of the steps' time that was spent waiting for a DataLoader while no GPU had work."""


class ProfileReport(Report, kw_only=True, tag="profile"):
    summary: ProfileSummary = field(default_factory=ProfileSummary)
    steps: list[StepTimes] = field(default_factory=list)
    gpus: list[GpuTimes] = field(default_factory=list)
    operators: list[OperatorTimes] = field(default_factory=list)
    kernels: list[KernelTimes] = field(default_factory=list)
    against: ProfileComparison | None = None
    """The comparison with the trace given with `--against`."""
