"""The report of `attention`. A figure is null where its values are not finite."""

from typing import Literal

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Report, Summary

Pattern = Literal["previous-token", "first-token", "local"]


class AttentionLayer(Struct):
    name: str
    stack: str
    tensors: list[str]
    heads: int
    kv_heads: int
    head_size: int
    layout: Literal["separate", "contiguous", "interleaved"]
    layout_is_inferred: bool
    """Whether the order within a fused matrix was told from its values."""
    gain: str | None
    """The norm's gain that is folded into `logit_scale`."""


class HeadStats(Struct, gc=False):
    """Norms are Frobenius norms, without biases."""

    layer: str
    head: int
    kv_head: int
    q_norm: float | None
    k_norm: float | None
    v_norm: float | None
    o_norm: float | None
    ov_norm: float | None
    """Of the product of O and V, which is what the head can write."""
    logit_scale: float | None
    """The largest singular value of QᵀK over the root of the head size. Null where queries and keys are normalised."""
    nearest_head: int | None
    similarity: float | None
    """With that head: the least of the cosines of their Q, their K and their V."""


class MapStats(Struct, gc=False):
    """Means over the rows that are not padding and can see two keys or more."""

    layer: str
    head: int | None
    """Null for maps without an axis of heads."""
    rows: int
    entropy: float | None
    """In nats."""
    relative_entropy: float | None
    """Each row's over the most that its visible keys allow."""
    first_token: float | None
    previous_token: float | None
    local: float | None
    """The mass within three places. Like `previous_token`, null in cross-attention."""
    pattern: Pattern | None


class AttentionSummary(Summary, kw_only=True):
    layers: list[AttentionLayer] = field(default_factory=list)
    step: int | None = None
    """Of the maps."""
    sequences: int | None = None


class AttentionReport(Report, kw_only=True, tag="attention"):
    summary: AttentionSummary = field(default_factory=AttentionSummary)
    heads: list[HeadStats] = field(default_factory=list)
    maps: list[MapStats] = field(default_factory=list)
