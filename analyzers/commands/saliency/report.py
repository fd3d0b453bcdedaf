"""The report of `saliency`. Importance is the sum of |weight × gradient|; it is null where that is not finite."""

from typing import Literal

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Report, Summary


class TensorImportance(Struct, gc=False):
    name: str
    count: int
    importance: float | None
    share: float | None
    """Of the importance of all the tensors listed."""
    signed: float | None
    """The sum of weight × gradient. To first order, zeroing the tensor lowers the loss by this."""


class BlockImportance(Struct):
    stack: str
    block: int
    importance: float | None
    share: float | None


class HeadImportance(Struct, gc=False):
    """Over its slices of Q, K, V and O. Heads that share a key and a value divide them evenly."""

    layer: str
    stack: str
    head: int
    importance: float | None
    share: float | None
    """Of the importance of all heads."""


class TokenAttribution(Struct, gc=False):
    sequence: int
    position: int
    id: int | None
    token: str | None
    attribution: float | None
    """Its embedding times that embedding's gradient, summed. Positive where the token raises the loss."""
    share: float | None
    """Of the absolute attribution in its sequence."""
    gradient_norm: float | None


class TokenRow(Struct, gc=False):
    id: int
    token: str | None
    """As the vocabulary spells it."""
    norm: float | None
    distance: float | None
    """From the vocabulary's reference, over the median of that distance."""
    cosine: float | None = None
    """For a neighbour, with the token that was asked about."""


class Neighbours(Struct):
    of: TokenRow
    nearest: list[TokenRow]


class Vocabulary(Struct):
    table: str
    rows: int
    reference: Literal["cluster", "mean"]
    """Where unseen tokens are taken to lie: in a cluster of nearly equal rows, or failing that at the mean row."""
    least_trained: list[TokenRow]
    """Those nearest the reference, without the spare rows that no token uses."""
    neighbours: list[Neighbours]


class SaliencySummary(Summary, kw_only=True):
    step: int | None = None
    """Of the gradients."""
    input_step: int | None = None
    """Of the input gradients."""
    importance: float | None = None


class SaliencyReport(Report, kw_only=True, tag="saliency"):
    summary: SaliencySummary = field(default_factory=SaliencySummary)
    tensors: list[TensorImportance] = field(default_factory=list)
    blocks: list[BlockImportance] = field(default_factory=list)
    heads: list[HeadImportance] = field(default_factory=list)
    tokens: list[TokenAttribution] = field(default_factory=list)
    vocabulary: Vocabulary | None = None
