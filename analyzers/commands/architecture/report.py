"""The report of `architecture`."""

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Report, Summary
from tfdebug.analyzers.model.config_checks import ConfigCheck, Stack, VocabularySize
from tfdebug.analyzers.model.parameters import Size, Tie
from tfdebug.loaders.tensors.tensor import Shape


class Module(Struct):
    """A node of the tree that the tensors' names form. Its size is that of all its repeats."""

    path: str
    """Its full name, with a star for each number that repeats."""
    name: str
    """What the path adds to its parent's."""
    depth: int
    repeats: int
    shape: Shape | None
    """The shape of a leaf's largest tensor, if that is the same in every repeat."""
    size: Size


class ArchitectureSummary(Summary, kw_only=True):
    tensors: int = 0
    parameters: int | None = None
    """How many learned values the model has.

    It is null if quantized codes could not be decoded, since they hide how many values they pack.
    """
    active_parameters: int | None = None
    """The parameters that one token uses: all but those of the experts that it is not routed to."""
    bytes: int = 0
    experts: int | None = None
    experts_per_token: int | None = None
    estimated_flops_per_token: int | None = None
    """The FLOPs of a forward pass: two for each active value of a linear layer or the head.

    Attention scores are left out.
    """
    by_component: dict[str, Size] = field(default_factory=dict)
    by_dtype: dict[str, Size] = field(default_factory=dict)


class ArchitectureReport(Report, kw_only=True, tag="architecture"):
    summary: ArchitectureSummary = field(default_factory=ArchitectureSummary)
    modules: list[Module] = field(default_factory=list)
    """The tree of modules, depth first: each is followed by its children."""
    stacks: list[Stack] = field(default_factory=list)
    vocabularies: list[VocabularySize] = field(default_factory=list)
    ties: list[Tie] = field(default_factory=list)
    config_checks: list[ConfigCheck] = field(default_factory=list)
