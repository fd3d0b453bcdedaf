"""The report of `activations`."""

from typing import Literal

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Report, Summary


class ChannelStats(Struct):
    count: int
    samples: int
    """How many values each channel has: tokens, or images times pixels."""
    dead: int
    saturated: int | None
    """None unless the values are bounded as a tanh's, a sigmoid's or a ReLU6's are."""
    duplicate: int
    """Those that repeat an earlier one, constant channels aside."""
    massive: list[int]


class ActivationStats(Struct):
    name: str
    dtype: str
    shape: tuple[int, ...]
    nan: int = 0
    inf: int = 0
    is_mask: bool = False
    """Whether it holds the very negative value that masks a logit. Then it has no further figures."""
    rms: float | None = None
    max_abs: float | None = None
    float16_headroom: float | None = None
    """65,504 over `max_abs`."""
    channels: ChannelStats | None = None
    relative_l2: float | None = None
    """Of the second dump's difference from this one."""


class Stream(Struct):
    """What the blocks of one stack give out."""

    stack: str
    blocks: list[int]
    rms: list[float | None]
    max_abs: list[float | None]


class ActivationsSummary(Summary, kw_only=True):
    step: int | None = None
    order: Literal["execution", "file", "name"] = "file"
    """Of `tensors`, and so what "first" means."""
    streams: list[Stream] = field(default_factory=list)
    compared: int | None = None
    """How many tensors the second dump shares."""
    parts_at: str | None = None


class ActivationsReport(Report, kw_only=True, tag="activations"):
    summary: ActivationsSummary = field(default_factory=ActivationsSummary)
    tensors: list[ActivationStats] = field(default_factory=list)
