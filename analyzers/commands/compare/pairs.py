"""The working state of a comparison: two sides, and the pairs between them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, Literal

from msgspec import Struct, structs

from tfdebug.analyzers.commands.compare.options import CompareOptions
from tfdebug.analyzers.commands.compare.report import ChangedElement, Relation
from tfdebug.analyzers.compute.measure.differences import Closeness, Differences, Operands
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.casts import precision_of
from tfdebug.analyzers.core.rule import Hit
from tfdebug.analyzers.model.anatomy import Anatomy, Group
from tfdebug.analyzers.model.matching import MatchedBy
from tfdebug.analyzers.model.roles import LEARNED, MATRICES, Role
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.dtypes import DType
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.types import IN_MEMORY

SAME_VALUES: frozenset[Relation] = frozenset({"identical", "cast"})
NEW_LAYOUT: frozenset[Relation] = frozenset({"transposed", "permuted", "reshaped"})
MOVED: frozenset[Relation] = frozenset({"changed", "scaled"})

_UNRELATED_COSINE = 0.1
"""Independent matrices have a cosine within a few 1/√n of 0; even long training leaves far more than this."""
_UNRELATED_SHARE = 0.1
FEWEST_FOR_A_COSINE = 256
LOST_COSINE = 0.3
"""Fine-tuning leaves 0.95 or more, and a new draw gives about 0."""
_FLOAT32_NOISE = 1e-6

_NOT_DECODED = "its quantized codes are not decoded"


class ComparedModel(Struct):
    label: str
    checkpoint: Checkpoint
    anatomy: Anatomy
    may_hide_tensors: bool
    """Whether it has a damaged or missing file, in which a tensor that seems absent may lie."""


class Pair(Struct, gc=False):
    """A tensor and its counterpart. Either may be absent, and either may be a view of what is stored."""

    a: Tensor | None
    b: Tensor | None
    group: Group
    numbers: tuple[int, ...]
    matched_by: MatchedBy | None = None
    relation: Relation = "unread"
    operands: Operands | None = None
    """What the figures were measured on: the two, laid out alike."""
    explanation: str | None = None
    scale: float | None = None
    rounded_to: DType | None = None
    rotary_head_size: int | None = None
    is_rearranged: bool = False
    """Whether B seems to hold A's values in other places, in a way that the relation does not tell."""
    undone: Relation | None = None
    """The new layout that B was read back from, where its values changed as well."""
    undecoded: Literal["A", "B"] | None = None
    """The side that holds quantized codes, if the other has none to set against them."""
    is_pruned: bool = False
    elements: list[ChangedElement] | None = None
    rows: list[int] | None = None

    @property
    def tensor(self) -> Tensor:
        """The one that gives the pair its name."""
        tensor = self.a or self.b
        assert tensor is not None
        return tensor

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def names(self) -> list[str]:
        return [tensor.name for tensor in (self.a, self.b) if tensor]

    @property
    def is_learned(self) -> bool:
        return self.group.role in LEARNED

    @property
    def is_renamed(self) -> bool:
        return self.matched_by not in (None, "name", "prefix")

    @property
    def is_quantized(self) -> bool:
        """Whether one side is quantized and the other is not, or in another way."""
        return self.a is not None and self.b is not None and self.a.quantization != self.b.quantization

    @property
    def reordering(self) -> Relation | None:
        return self.relation if self.relation in ("transposed", "permuted") else self.undone

    @property
    def aside(self) -> str:
        """The explanation, to end a sentence with."""
        return f"; {self.explanation}" if self.explanation else ""

    def explain(self, text: str) -> None:
        self.explanation = f"{self.explanation}; {text}" if self.explanation else text


def pair_of(
    side: ComparedModel, index: int, a: Tensor | None, b: Tensor | None, matched_by: MatchedBy | None = None
) -> Pair:
    """`index` is the tensor of `side` whose role and block the pair takes."""
    return Pair(a, b, side.anatomy.group_of(index), side.anatomy.numbers[index], matched_by)


def hit(about: Pair | Sequence[Pair], message: str, advice: str, **more: Any) -> Hit:
    """A hit on one pair or several, in B's files where they have a side there; `more` are the other fields of `Hit`."""
    pairs = [about] if isinstance(about, Pair) else about
    files = [path for path in dict.fromkeys((pair.b or pair.tensor).path for pair in pairs) if path != IN_MEMORY]
    return Hit(message=message, advice=advice, tensors=[pair.name for pair in pairs], files=files, **more)


class Merge(Struct):
    """What became of one module that an adapter changes."""

    module: str
    pair: Pair | None = None
    outcome: Literal["merged", "not applied", "misscaled", "different", "no such module"] = "no such module"
    applied: float | None = None
    """The multiple of the adapter's update that fits B − A best."""


@dataclass(frozen=True)
class Comparison:
    """What the rules look at. `differences` has an entry for each pair, zero for one that was not measured."""

    a: ComparedModel
    b: ComparedModel
    pairs: list[Pair]
    differences: Differences
    options: CompareOptions
    pool: Pool
    merges: list[Merge] | None = None
    may_move: frozenset[str] = frozenset()
    """The names in A of the weights that the adapter replaces outright, or moves through a tie."""
    beside: "Comparison | None" = None
    """Of the weights that both sides hold beside their models."""

    @property
    def parts(self) -> "list[Comparison]":
        return [self, self.beside] if self.beside else [self]

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [self.a.checkpoint, self.b.checkpoint]

    @cached_property
    def relative_l2(self) -> list[float]:
        return [*self.differences.relative_l2.tolist()]

    @cached_property
    def cosine(self) -> list[float]:
        return [*self.differences.cosine.tolist()]

    def having(self, *relations: Relation) -> list[int]:
        return [index for index, pair in enumerate(self.pairs) if pair.relation in relations]

    @cached_property
    def undecoded(self) -> list[str]:
        """The sides whose quantized codes could not be compared."""
        return sorted({pair.undecoded for pair in self.pairs if pair.undecoded})

    def embeds_tokens(self, pair: Pair) -> bool:
        anatomy = self.a.anatomy
        return anatomy.index_of.get(pair.name) in anatomy.token_tables + anatomy.heads

    def moved_outside_adapter(self) -> list[int]:
        adapted = {merge.pair.name for merge in self.merges or () if merge.pair} | self.may_move
        return [
            index
            for index in self.having(*MOVED)
            if (pair := self.pairs[index]).name not in adapted and pair.is_learned and pair.matched_by != "tie"
        ]

    def has_lost_resemblance(self, index: int) -> bool:
        """Whether a matrix, as it was measured, is nothing like its old self."""
        return (
            abs(self.cosine[index]) < LOST_COSINE
            and self.pairs[index].relation in ("changed", "resized")
            and self.pairs[index].group.role in MATRICES
            and self.differences.records["count"][index] >= FEWEST_FOR_A_COSINE
        )

    def is_within_rounding(self, index: int) -> bool:
        """Whether the change is as small as a conversion makes. Training in one 16-bit dtype can move less still."""
        a, b = self.pairs[index].operands or (None, None)
        if a is None or b is None or not a.dtype.kind == b.dtype.kind == "float":
            return False
        rounding = 0.0 if a.dtype == b.dtype else max(precision_of(a.dtype), precision_of(b.dtype))
        return 0 < self.relative_l2[index] <= max(rounding, _FLOAT32_NOISE)

    def seems_trained(self, index: int) -> bool:
        """Whether it changed throughout, and nothing else explains that."""
        pair = self.pairs[index]
        is_explained = pair.elements or pair.is_pruned or pair.is_quantized or self.is_within_rounding(index)
        return pair.relation == "changed" and not is_explained and not self.has_lost_resemblance(index)

    @cached_property
    def is_unrelated(self) -> bool:
        """Whether almost none of the smaller model's matrices resemble anything in the other."""
        if any(checkpoint.is_damaged for checkpoint in self.checkpoints) or self.having("unread") or self.undecoded:
            return False
        if self.options.include or self.options.tensor:  # a part says nothing of the whole
            return False
        matrices = [index for index, pair in enumerate(self.pairs) if pair.group.role in MATRICES]
        smaller = min(sum(t.count for i in matrices if (t := getattr(self.pairs[i], side))) for side in "ab")
        if smaller == 0:
            return not any(pair.a and pair.b for pair in self.pairs)
        counts, akin = self.differences.records["count"].tolist(), 0
        for index in matrices:
            pair, noise = self.pairs[index], max(_UNRELATED_COSINE, 4 / math.sqrt(max(counts[index], 1)))
            # A side that is all zeros or NaN has no cosine: it is broken, which is no sign of another model.
            is_chance = abs(self.cosine[index]) <= min(noise, 0.9)
            if pair.relation in SAME_VALUES | NEW_LAYOUT or pair.is_rearranged or not is_chance:
                akin += counts[index]
        return len(matrices) > 1 and akin < _UNRELATED_SHARE * smaller


def related(comparison: Comparison) -> str | None:
    """For a rule's `needs`."""
    return "the models are unrelated" if comparison.is_unrelated else None


def set_aside_codes(sides: tuple[ComparedModel, ComparedModel], pairs: Sequence[Pair]) -> None:
    """Between two models that are quantized alike, the codes are compared as they are stored."""
    in_a, in_b = map(_names_of_codes, sides)
    if not (in_a or in_b) or any(pair.a and pair.b and pair.a.name in in_a and pair.b.name in in_b for pair in pairs):
        return
    for pair in pairs:
        if pair.a and pair.a.name in in_a:
            pair.a, pair.undecoded = structs.replace(pair.a, unreadable=_NOT_DECODED), "A"
        elif pair.b and pair.b.name in in_b:
            pair.b, pair.undecoded = structs.replace(pair.b, unreadable=_NOT_DECODED), "B"


def _names_of_codes(side: ComparedModel) -> set[str]:
    """A vector with this role is a zero point or a note, which a model in training may hold too."""
    tensors = compress(side.anatomy.tensors, side.anatomy.having(Role.QUANTIZED).tolist())
    return {tensor.name for tensor in tensors if len(tensor.shape) > 1}


def closeness_of(options: CompareOptions) -> Closeness | None:
    """Returns the tolerances within which values count as equal, if any were given."""
    if options.rtol is None and options.atol is None:
        return None
    return Closeness(options.rtol or 0.0, options.atol or 0.0)
