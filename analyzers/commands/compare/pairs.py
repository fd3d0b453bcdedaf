"""The working state of a comparison: two sides, and the pairs between them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeVar

from msgspec import Struct, structs

from tfdebug.analyzers.commands.compare.options import CompareOptions
from tfdebug.analyzers.commands.compare.report import ChangedElement, Relation, SettingChange
from tfdebug.analyzers.compute.measure.differences import Closeness, Differences, Operands
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.casts import precision_of
from tfdebug.analyzers.core.rule import Hit
from tfdebug.analyzers.model.anatomy import NOT_DECODED, Anatomy, Group
from tfdebug.analyzers.model.matching import MatchedBy
from tfdebug.analyzers.model.roles import LEARNED, MATRICES
from tfdebug.loaders.formats.gguf.header import Metadata, read_metadata
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.dtypes import DType
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.types import IN_MEMORY

Either = TypeVar("Either")

SAME_VALUES: frozenset[Relation] = frozenset({"identical", "cast"})
NEW_LAYOUT: frozenset[Relation] = frozenset({"transposed", "permuted", "reshaped"})
MOVED: frozenset[Relation] = frozenset({"changed", "scaled"})

_UNRELATED_COSINE = 0.1
"""The cosine up to which two matrices count as unrelated.

Independent matrices have one within a few 1/√n of 0; even long training leaves far more than this.
"""
_UNRELATED_SHARE = 0.1
"""Models are unrelated if less than this share of the smaller one's matrix values resemble the other's."""
MIN_VALUES_FOR_COSINE = 256
"""The values that a pair needs for its cosine to be judged."""
LOST_COSINE = 0.3
"""The cosine under which a matrix is nothing like before. Fine-tuning leaves 0.95 or more, and a new draw about 0."""
_FLOAT32_NOISE = 1e-6
MAX_ROUNDED_AWAY = 0.25
"""The share of an update that a merge may lose to rounding.

In real merges into bfloat16, losing 14% took 2% off the adapter's effect on the logits. Losing 39% took 7%, and losing
69% took 26%.
"""


class ComparedModel(Struct):
    """One side of a comparison."""

    label: str
    checkpoint: Checkpoint
    anatomy: Anatomy
    may_hide_tensors: bool
    """Whether it has a damaged or missing file, in which a tensor that seems absent may lie."""

    def is_in(self, format: str) -> bool:
        return any(each.format == format for each in self.checkpoint.files)

    def gguf_metadata(self) -> Metadata:
        """Reads all of a GGUF model's metadata, which its first split holds."""
        files = (each.file for each in self.checkpoint.files if each.format == "gguf")
        return read_metadata(min(files, key=lambda file: file.path))


class Settings(Struct):
    """How the two sides differ beside their weights, and why some of that could not be compared."""

    changes: list[SettingChange] = []
    unread_configs: list[str] = []
    unread_tokenizers: list[str] = []


class Convention(Struct, frozen=True):
    """Something that a conversion must do to a tensor."""

    name: str
    """A noun phrase, such as `the rotary permutation`."""
    relation: Relation | None = None
    """The relation that it makes between the stored tensors, if it reorders their values."""


class Pair(Struct, gc=False):
    """A tensor and its counterpart. Either may be absent, and either may be a view of what is stored."""

    a: Tensor | None
    b: Tensor | None
    group: Group
    numbers: tuple[int, ...]
    """The numbers in its name, of which the first is its block."""
    matched_by: MatchedBy | None = None
    relation: Relation = "unread"
    operands: Operands | None = None
    """The two tensors laid out alike, on which the differences were measured; None if they were not."""
    explanation: str | None = None
    scale: float | None = None
    """The factor from A to B, if the relation is `scaled`."""
    rounded_to: DType | None = None
    rotary_head_size: int | None = None
    is_rearranged: bool = False
    """Whether B seems to hold A's values in other places, in a way that the relation does not tell."""
    undone: Relation | None = None
    """The change of layout that was undone to measure B, where its values changed as well."""
    undecoded: Literal["A", "B"] | None = None
    """The side that holds quantized codes, if the other has none to compare them with."""
    is_pruned: bool = False
    """Whether B differs from A only in values that were set to zero."""
    elements: list[ChangedElement] | None = None
    """The changed elements, if they are few."""
    rows: list[int] | None = None
    """The changed rows of an embedding or head, if they are few."""
    convention: Convention | None = None
    """What a conversion must do to it. The source's side is then a view with that done, or the other is absent."""
    stored: tuple[Tensor, Tensor] | None = None
    """A's and B's tensors before the convention was applied."""
    expected_error: float | None = None
    """The relative error that its quantization gives on such values."""

    @property
    def reported_relation(self) -> Relation:
        """The relation between the stored tensors. `relation` is between those that were measured."""
        reordering = self.convention.relation if self.convention else None
        return reordering if reordering and self.relation in SAME_VALUES else self.relation

    @property
    def is_left_out(self) -> bool:
        """Whether only one side has it, as a conversion's convention has it."""
        return self.convention is not None and (self.a is None or self.b is None)

    @property
    def tensor(self) -> Tensor:
        """The tensor that gives the pair its name: A's, or else B's."""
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
        """How B's values were transposed or permuted, whether or not they also changed."""
        return self.relation if self.relation in ("transposed", "permuted") else self.undone

    @property
    def aside(self) -> str:
        """The explanation as a clause that ends a sentence; empty if there is none."""
        return f"; {self.explanation}" if self.explanation else ""

    def explain(self, text: str) -> None:
        """Appends a clause to the explanation."""
        self.explanation = f"{self.explanation}; {text}" if self.explanation else text


def pair_of(
    side: ComparedModel, index: int, a: Tensor | None, b: Tensor | None, matched_by: MatchedBy | None = None
) -> Pair:
    """Builds a pair that takes its role and block from tensor `index` of `side`."""
    return Pair(a, b, side.anatomy.group_of(index), side.anatomy.numbers[index], matched_by)


def hit(about: Pair | Sequence[Pair], message: str, advice: str, **more: Any) -> Hit:
    """Builds a hit on one pair or several.

    It names B's file for each pair that has a tensor in B. `more` are the other fields of `Hit`.
    """
    pairs = [about] if isinstance(about, Pair) else about
    files = [path for path in dict.fromkeys((pair.b or pair.tensor).path for pair in pairs) if path != IN_MEMORY]
    return Hit(message=message, advice=advice, tensors=[pair.name for pair in pairs], files=files, **more)


class Merge(Struct):
    """What became of one weight that an adapter changes."""

    module: str
    pair: Pair | None = None
    outcome: Literal[
        "merged", "not checked", "not applied", "misscaled", "no magnitudes", "different", "no such module", "not saved"
    ] = "no such module"
    applied: float | None = None
    """The multiple of the adapter's update that fits B − A best."""
    has_factors: bool = False
    """Whether LoRA factors adapt it, as opposed to a bias, trainable tokens or a saved copy."""
    why: str | None = None
    """Why it is not checked."""

    @property
    def is_wrong(self) -> bool:
        return self.outcome not in ("merged", "not checked")


def rounded_away(merges: list[Merge]) -> float:
    """Returns the share of the update that rounding took, on average over the weights that were merged rightly."""
    kept = [m.applied for m in merges if m.outcome == "merged" and m.has_factors and m.applied is not None]
    return max(1 - sum(kept) / len(kept), 0.0) if kept else 0.0


class Fault(Struct):
    """One cause for which a conversion is wrong."""

    cause: str
    """A clause that can open a sentence."""
    remedy: str
    pairs: Sequence[Pair] = ()
    example: str | None = None


class Conversion(Struct, kw_only=True):
    """Two sides of which one, the target, is the other converted to GGUF or ONNX."""

    format: Literal["GGUF", "ONNX"]
    sides: tuple[ComparedModel, ComparedModel]
    source_side: int
    """0 if A is the source, and 1 if B is."""
    architecture: str | None = None
    is_known: bool = True
    """Whether its conventions are known. If not, nothing is checked."""
    not_checked: list[str] = []
    faults: list[Fault] = []
    has_other_weights: bool = False
    """Whether the target seems to be made from another checkpoint of the source, such as a fine-tune."""
    notes: list[SettingChange] = []

    @property
    def source(self) -> ComparedModel:
        return self.sides[self.source_side]

    @property
    def target(self) -> ComparedModel:
        return self.sides[1 - self.source_side]

    def ordered(self, first: Either, second: Either) -> tuple[Either, Either]:
        """Turns A's and B's into the source's and the target's, or back."""
        return (second, first) if self.source_side else (first, second)

    def give_up(self, reason: str) -> None:
        self.is_known = False
        self.not_checked.append(reason)

    def pair(self, source_index: int, source: Tensor, target_index: int, target: Tensor, how: MatchedBy) -> Pair:
        """Pairs views of two tensors, which are given with their indices on their own sides."""
        index, _ = self.ordered(source_index, target_index)
        return pair_of(self.sides[0], index, *self.ordered(source, target), how)

    def apply(self, pair: Pair, convention: Convention, converted_source: Tensor) -> None:
        """Puts the source as the convention turns it in the place of the stored one."""
        _, target = self.ordered(pair.a, pair.b)
        assert pair.a is not None and pair.b is not None  # noqa: PT018
        pair.stored, pair.convention = (pair.a, pair.b), convention
        pair.a, pair.b = self.ordered(converted_source, target)


@dataclass(frozen=True)
class Comparison:
    """The subject of the rules. `differences` has an entry for each pair, zero for one that was not measured."""

    a: ComparedModel
    b: ComparedModel
    pairs: list[Pair]
    differences: Differences
    options: CompareOptions
    pool: Pool
    merges: list[Merge] | None = None
    """With `--adapter`: what became of each module that it changes."""
    assumption: str | None = None
    """With `--adapter`: what had to be assumed to compute its update."""
    may_move: frozenset[str] = frozenset()
    """The names in A of the weights that the adapter moves through a tie."""
    verified: frozenset[str] = frozenset()
    """The names of the weights whose change is the adapter's update, however large that is."""
    beside: "Comparison | None" = None
    """The comparison of the auxiliary weights, such as EMA copies, that both sides hold."""
    settings: Settings = field(default_factory=Settings)
    conversion: Conversion | None = None

    @property
    def parts(self) -> "list[Comparison]":
        """This comparison and, if there is one, that of the auxiliary weights."""
        return [self, self.beside] if self.beside else [self]

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [self.a.checkpoint, self.b.checkpoint]

    @cached_property
    def relative_l2(self) -> list[float]:
        return list(self.differences.relative_l2.tolist())

    @cached_property
    def cosine(self) -> list[float]:
        return list(self.differences.cosine.tolist())

    def having(self, *relations: Relation) -> list[int]:
        """Returns the indices of the pairs that have one of the relations."""
        return [index for index, pair in enumerate(self.pairs) if pair.relation in relations]

    def error(self, index: int) -> float:
        """Returns the norm of a pair's difference over that of its original, which is B if only A is a copy."""
        pair, record = self.pairs[index], self.differences.records[index]
        if self.conversion:
            is_b_original = self.conversion.source_side == 1
        else:
            is_b_original = bool(pair.a and pair.a.quantization and pair.b and not pair.b.quantization)
        squares = float(record["bb" if is_b_original else "aa"])
        return math.sqrt(record["dd"] / squares) if squares else math.inf if record["dd"] else 0.0

    @cached_property
    def undecoded(self) -> list[str]:
        """The sides whose quantized codes could not be compared."""
        return sorted({pair.undecoded for pair in self.pairs if pair.undecoded})

    def embeds_tokens(self, pair: Pair) -> bool:
        """Whether a pair is one of A's token embeddings or output heads."""
        anatomy = self.a.anatomy
        return anatomy.index_of.get(pair.name) in anatomy.token_tables + anatomy.heads

    def moved_outside_adapter(self) -> list[int]:
        """Returns the indices of the learned pairs that moved although the adapter does not change them."""
        if any(merge.outcome == "not checked" and merge.pair is None for merge in self.merges or ()):
            return []  # it is not known which weights that part of the adapter changes
        adapted = {merge.pair.name for merge in self.merges or () if merge.pair} | self.may_move
        return [
            index
            for index in self.having(*MOVED)
            if (pair := self.pairs[index]).name not in adapted and pair.is_learned and pair.matched_by != "tie"
            if not pair.is_quantized
        ]

    def has_lost_resemblance(self, index: int) -> bool:
        """Whether a matrix, as it was measured, is nothing like its old self."""
        return (
            abs(self.cosine[index]) < LOST_COSINE
            and self.pairs[index].relation in ("changed", "resized")
            and self.pairs[index].group.role in MATRICES
            and self.differences.records["count"][index] >= MIN_VALUES_FOR_COSINE
        )

    def is_within_rounding(self, index: int) -> bool:
        """Whether the change is as small as a conversion makes. Training in one 16-bit dtype can move less still."""
        operands = self.pairs[index].operands
        if operands is None:
            return False
        a, b = operands
        if a.dtype.kind != "float" or b.dtype.kind != "float":
            return False
        rounding = 0.0 if a.dtype == b.dtype else max(precision_of(a.dtype), precision_of(b.dtype))
        return 0 < self.relative_l2[index] <= max(rounding, _FLOAT32_NOISE)

    def seems_trained(self, index: int) -> bool:
        """Whether a pair changed throughout, and nothing but training explains that."""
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
        count_a = sum(tensor.count for index in matrices if (tensor := self.pairs[index].a))
        count_b = sum(tensor.count for index in matrices if (tensor := self.pairs[index].b))
        smaller = min(count_a, count_b)
        if smaller == 0:
            return not any(pair.a and pair.b for pair in self.pairs)
        counts = self.differences.records["count"].tolist()
        related_count = 0
        for index in matrices:
            pair = self.pairs[index]
            noise = max(_UNRELATED_COSINE, 4 / math.sqrt(max(counts[index], 1)))
            # A side that is all zeros or NaN has no cosine: it is broken, which is no sign of another model.
            is_chance = abs(self.cosine[index]) <= min(noise, 0.9)
            if pair.relation in SAME_VALUES | NEW_LAYOUT or pair.is_rearranged or not is_chance:
                related_count += counts[index]
        return len(matrices) > 1 and related_count < _UNRELATED_SHARE * smaller


def related(comparison: Comparison) -> str | None:
    """Returns why to skip a rule that makes sense only for related models, or None. For a rule's `needs`."""
    return "the models are unrelated" if comparison.is_unrelated else None


def mark_codes_unread(sides: tuple[ComparedModel, ComparedModel], pairs: Sequence[Pair]) -> None:
    """Marks quantized codes as unread, where the other side has none to compare them with.

    Between two models that are quantized alike, the codes are compared as they are stored.
    """
    in_a, in_b = map(_names_of_codes, sides)
    if not (in_a or in_b):
        return
    if any(pair.a and pair.b and pair.a.name in in_a and pair.b.name in in_b for pair in pairs):
        return
    for pair in pairs:
        if pair.a and pair.a.name in in_a:
            pair.a, pair.undecoded = structs.replace(pair.a, unreadable=NOT_DECODED), "A"
        elif pair.b and pair.b.name in in_b:
            pair.b, pair.undecoded = structs.replace(pair.b, unreadable=NOT_DECODED), "B"


def _names_of_codes(side: ComparedModel) -> set[str]:
    return {side.anatomy.tensors[index].name for index in side.anatomy.undecoded_codes}


def closeness_of(options: CompareOptions) -> Closeness | None:
    """Returns the tolerances within which values count as equal, if any were given."""
    if options.rtol is None and options.atol is None:
        return None
    return Closeness(options.rtol or 0.0, options.atol or 0.0)
