"""The report of `attention`. A statistic is null where the values behind it are not finite."""

from typing import Literal

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Report, Summary

Pattern = Literal["previous-token", "first-token", "local"]


class AttentionLayer(Struct):
    """One attention layer, and how its matrices divide into heads."""

    name: str
    stack: str
    """The name that it shares with the same layer of the other blocks."""
    tensors: list[str]
    heads: int
    kv_heads: int
    head_size: int
    layout: Literal["separate", "contiguous", "interleaved"]
    """How Q, K and V are stored: as separate matrices, or fused in one of two orders."""
    layout_is_inferred: bool
    """Whether the order within a fused matrix was inferred from its values."""
    gain: str | None
    """The name of the norm's gain that is folded into `logit_scale`."""


class HeadStats(Struct, gc=False):
    """The statistics of one head's weights. Norms are Frobenius norms, without biases."""

    layer: str
    head: int
    kv_head: int
    """The key and value head that it uses."""
    q_norm: float | None
    k_norm: float | None
    v_norm: float | None
    o_norm: float | None
    ov_norm: float | None
    """The norm of the product of O and V, which is what the head can write."""
    logit_scale: float | None
    """The largest singular value of QᵀK, divided by the square root of the head size.

    It is null where queries and keys are normalised.
    """
    nearest_head: int | None
    """The most similar other head of the layer."""
    similarity: float | None
    """The similarity to `nearest_head`: the smallest of the cosines of their Q, their K and their V."""


class LargestLogitScale(Struct, frozen=True):
    """What `run` keeps of a checkpoint's heads: the largest `logit_scale` and its layer, or why there is none."""

    scale: float = 0
    layer: str = ""
    failure: str | None = None


class MapStats(Struct, gc=False):
    """The statistics of one head's attention maps.

    Each is a mean over the rows that are not padding and can see two keys or more.
    """

    layer: str
    head: int | None
    """The head's number. Null for maps without an axis of heads."""
    rows: int
    """How many rows the means cover."""
    entropy: float | None
    """The entropy of a row, in nats."""
    relative_entropy: float | None
    """The entropy of a row, divided by the most that its visible keys allow."""
    first_token: float | None
    """The attention mass on the first key that is not padding."""
    previous_token: float | None
    """The attention mass on the position before the query. Null in cross-attention."""
    local: float | None
    """The attention mass within three positions of the query. Null in cross-attention."""
    pattern: Pattern | None
    """What the head mostly attends to, if one of the three masses stands out."""


class AttentionSummary(Summary, kw_only=True):
    layers: list[AttentionLayer] = field(default_factory=list)
    step: int | None = None
    """The step at which the maps were saved."""
    sequences: int | None = None
    """How many sequences the maps cover."""


class AttentionReport(Report, kw_only=True, tag="attention"):
    summary: AttentionSummary = field(default_factory=AttentionSummary)
    heads: list[HeadStats] = field(default_factory=list)
    maps: list[MapStats] = field(default_factory=list)
