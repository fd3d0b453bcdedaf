"""The report of `saliency`. Importance is the sum of |weight × gradient|; it is null where that is not finite."""

from typing import Literal

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Report, Summary


class TensorImportance(Struct, gc=False):
    """The importance of one weight tensor."""

    name: str
    count: int
    importance: float | None
    share: float | None
    """Its share of the importance of all the tensors listed."""
    signed: float | None
    """The sum of weight × gradient. To first order, zeroing the tensor lowers the loss by this."""


class BlockImportance(Struct):
    """The importance of one block, summed over its tensors."""

    stack: str
    block: int
    importance: float | None
    share: float | None
    """Its share of the importance of all the tensors listed."""


class HeadImportance(Struct, gc=False):
    """The importance of one attention head, summed over its slices of Q, K, V and O.

    Heads that share a key and a value divide them evenly.
    """

    layer: str
    stack: str
    head: int
    importance: float | None
    share: float | None
    """Its share of the importance of all heads."""


class TokenAttribution(Struct, gc=False):
    """The attribution of the loss to one input token."""

    sequence: int
    position: int
    id: int | None
    token: str | None
    attribution: float | None
    """The dot product of its embedding with that embedding's gradient. Positive where the token raises the loss."""
    share: float | None
    """Its share of the absolute attribution in its sequence."""
    gradient_norm: float | None


class TokenRow(Struct, gc=False):
    """One row of a token table."""

    id: int
    token: str | None
    """The token as the vocabulary spells it."""
    norm: float | None
    distance: float | None
    """The row's distance from the vocabulary's `reference`, divided by the median of that distance."""
    cosine: float | None = None
    """For a neighbour, its cosine similarity to the token that was asked about."""


class Neighbours(Struct):
    """A token that was asked about, and the tokens whose rows are most similar to its own."""

    of: TokenRow
    nearest: list[TokenRow]


class Vocabulary(Struct):
    """What one token table shows about how much each token was trained."""

    table: str
    rows: int
    reference: Literal["cluster", "mean"]
    """Where unseen tokens are taken to lie: in a cluster of nearly equal rows, or failing that at the mean row."""
    least_trained: list[TokenRow]
    """The rows nearest the reference, without the spare rows that no token uses."""
    neighbours: list[Neighbours]


class SaliencySummary(Summary, kw_only=True):
    step: int | None = None
    """The step at which the gradients were saved."""
    input_step: int | None = None
    """The step at which the input gradients were saved."""
    importance: float | None = None
    """The importance of all the tensors listed."""


class SaliencyReport(Report, kw_only=True, tag="saliency"):
    summary: SaliencySummary = field(default_factory=SaliencySummary)
    tensors: list[TensorImportance] = field(default_factory=list)
    blocks: list[BlockImportance] = field(default_factory=list)
    heads: list[HeadImportance] = field(default_factory=list)
    tokens: list[TokenAttribution] = field(default_factory=list)
    vocabulary: Vocabulary | None = None
