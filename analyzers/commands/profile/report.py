"""The report of `profile`. Times are in seconds."""

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Report, Summary


class OperatorTimes(Struct):
    """On the host. As in torch's `key_averages()`, annotations and calls into CUDA count as operators."""

    name: str
    calls: int
    self_seconds: float
    """Without the operators that it called."""
    total_seconds: float
    gpu_seconds: float
    """Of the kernels and copies that it launched itself."""


class KernelTimes(Struct):
    name: str
    calls: int
    seconds: float


class StepTimes(Struct):
    step: int
    file: str
    seconds: float
    """As the host saw it."""
    data_wait_seconds: float | None
    """In a DataLoader; null if the trace shows none."""
    data_stall_seconds: float | None
    """The part of that wait during which no GPU had work; null too if the trace was cut short."""


class GpuTimes(Struct):
    """From a device's first work to its last. The four shares add up to 1."""

    device: str
    file: str
    seconds: float
    busy_seconds: float
    compute_seconds: float
    communication_seconds: float
    copy_seconds: float
    """Each of these counts overlapping streams once; the kinds may overlap each other."""
    compute_share: float
    communication_share: float
    """While nothing was computed."""
    copy_share: float
    """While nothing was computed or communicated."""
    idle_share: float


class StepPercentiles(Struct):
    """NumPy's `inverted_cdf`, so each is the time of a real step."""

    count: int
    min: float
    p25: float
    p50: float
    p75: float
    p90: float
    p99: float
    max: float


class OperatorChange(Struct):
    name: str
    self_seconds: float
    other_self_seconds: float
    gpu_seconds: float
    other_gpu_seconds: float


class ProfileComparison(Struct):
    other_step_seconds: StepPercentiles | None
    relative_change: float | None
    """Of the median step."""
    is_per_step: bool
    """Whether the operators' times are divided by the number of steps, which needs steps in both traces."""
    operators: list[OperatorChange]
    """The largest change first."""


class ProfileSummary(Summary, kw_only=True):
    step_seconds: StepPercentiles | None = None
    data_wait_share: float | None = None
    data_stall_share: float | None = None
    """Both are shares of the steps' time."""


class ProfileReport(Report, kw_only=True, tag="profile"):
    summary: ProfileSummary = field(default_factory=ProfileSummary)
    steps: list[StepTimes] = field(default_factory=list)
    gpus: list[GpuTimes] = field(default_factory=list)
    operators: list[OperatorTimes] = field(default_factory=list)
    kernels: list[KernelTimes] = field(default_factory=list)
    against: ProfileComparison | None = None
