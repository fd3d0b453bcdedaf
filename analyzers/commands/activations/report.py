"""The report of `activations`."""

from typing import Literal

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Report, Summary


class ChannelStats(Struct):
    """The statistics of one activation's channels."""

    count: int
    samples: int
    """How many values each channel has: tokens, or images times pixels."""
    dead: int
    """How many channels are zero, or next to it, in every sample."""
    saturated: int | None
    """How many channels stay at a bound. Null unless the values are bounded like a tanh, a sigmoid or a ReLU6."""
    duplicate: int
    """How many channels repeat an earlier one. Constant channels are not counted."""
    massive: list[int]
    """The indices of the channels that hold massive activations."""


class ActivationStats(Struct):
    """The statistics of one activation."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nan: int = 0
    inf: int = 0
    is_mask: bool = False
    """Whether it holds the very negative value that masks a logit. A mask has no further statistics."""
    rms: float | None = None
    max_abs: float | None = None
    float16_headroom: float | None = None
    """The largest float16, 65,504, divided by `max_abs`."""
    channels: ChannelStats | None = None
    relative_l2: float | None = None
    """The L2 norm of the second dump's difference from this tensor, relative to this tensor's norm."""


class Stream(Struct):
    """The residual stream of one stack: the scale of each block's output."""

    stack: str
    blocks: list[int]
    rms: list[float | None]
    max_abs: list[float | None]


class ActivationsSummary(Summary, kw_only=True):
    step: int | None = None
    order: Literal["execution", "file", "name"] = "file"
    """How `tensors` is ordered, and so what "first" means in a finding."""
    streams: list[Stream] = field(default_factory=list)
    compared: int | None = None
    """How many tensors were compared with the second dump."""
    parts_at: str | None = None
    """The tensor at which the two dumps diverge."""


class ActivationsReport(Report, kw_only=True, tag="activations"):
    summary: ActivationsSummary = field(default_factory=ActivationsSummary)
    tensors: list[ActivationStats] = field(default_factory=list)
