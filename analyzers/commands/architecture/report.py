"""The report of `architecture`."""

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Report, Summary
from tfdebug.analyzers.core.wording import listed
from tfdebug.analyzers.model.parameters import Size, Tie
from tfdebug.loaders.tensors.tensor import Shape


class Module(Struct):
    """A node of the tree that the names form. Its size is that of all its repeats."""

    path: str
    """With a star for each number that repeats."""
    name: str
    """What the path adds to its parent's."""
    depth: int
    repeats: int
    shape: Shape | None
    """Of a leaf's largest tensor, if that is the same in every repeat."""
    size: Size


class Stack(Struct):
    """Repeated blocks. A size is null if they disagree on it, or nothing shows it."""

    pattern: str
    blocks: int
    width: int | None
    feed_forward: int | None
    experts: int | None
    parameters: int


class Vocabulary(Struct):
    name: str
    tokens: int
    width: int


class ConfigCheck(Struct):
    key: str
    config: int
    weights: list[int]
    """What the shapes show."""
    agrees: bool

    @property
    def weights_text(self) -> str:
        return listed([f"{size:,}" for size in self.weights])


class ArchitectureSummary(Summary, kw_only=True):
    tensors: int = 0
    parameters: int | None = None
    """Null if quantized codes could not be decoded, since they hide how many values they pack."""
    active_parameters: int | None = None
    """All but the experts that a token is not routed to."""
    bytes: int = 0
    experts: int | None = None
    experts_per_token: int | None = None
    estimated_flops_per_token: int | None = None
    """Of a forward pass: two for each active value of a linear layer or the head. Attention scores are left out."""
    by_component: dict[str, Size] = field(default_factory=dict)
    by_dtype: dict[str, Size] = field(default_factory=dict)


class ArchitectureReport(Report, kw_only=True, tag="architecture"):
    summary: ArchitectureSummary = field(default_factory=ArchitectureSummary)
    modules: list[Module] = field(default_factory=list)
    """Each is followed by its children."""
    stacks: list[Stack] = field(default_factory=list)
    vocabularies: list[Vocabulary] = field(default_factory=list)
    ties: list[Tie] = field(default_factory=list)
    config_checks: list[ConfigCheck] = field(default_factory=list)
