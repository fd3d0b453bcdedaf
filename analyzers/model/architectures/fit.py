"""Checks a model's names and shapes against the architecture that its config declares."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product

from msgspec import Struct

from tfdebug.analyzers.core.wording import counted
from tfdebug.analyzers.model.architectures.declared import Declared
from tfdebug.analyzers.model.architectures.table import (
    OUTSIDE,
    ExpectedStack,
    Formula,
    PartSet,
    module_in_block,
    split_name,
)
from tfdebug.analyzers.model.architectures.wrong_keys import Demand, wrong_keys
from tfdebug.analyzers.model.config import ModelConfig
from tfdebug.analyzers.model.roles import names_a_prediction_head
from tfdebug.loaders.formats.quantized.config import quantization_config
from tfdebug.loaders.tensors.checkpoint import Component
from tfdebug.loaders.tensors.parameter_names import modern_name, unwrapped_names
from tfdebug.loaders.tensors.tensor import Tensor

Layout = Mapping[str, ExpectedStack]

MAX_BLOCKS = 10_000
"""The limit on the blocks that are looked for, since a config may claim any number."""
_MAX_NAMED_BLOCKS = 500


_BESIDE_CODES = re.compile(r"(scales?|zeros|zero_point|g_idx|bias|biases)$")


class Placed(Struct, frozen=True):
    """A stored tensor, and its place in the architecture."""

    index: int
    tensor: Tensor
    stack: str
    block: int | None
    part: str


class Absence(Struct, frozen=True):
    """A part that a block lacks, or that the model lacks outside its blocks."""

    stack: str
    block: int | None
    part: str
    name: str
    """The name that it would have in the file."""
    stand_in: Tensor | None
    """An unknown tensor that may be the same under another name."""
    is_certain: bool
    """False in a block with a module that the table does not know, which may be a newer kind of block."""


class WrongDepth(Struct, frozen=True):
    """A stack with fewer or more blocks than the config gives."""

    stack: str
    """Its pattern as the file spells it."""
    key: str
    stated: int
    held: int
    absent: list[int]
    absent_names: list[str]
    extra: list[Placed]


class WrongShape(Struct, frozen=True):
    placed: Placed
    shapes: Sequence[Sequence[Formula]]
    """The shapes that it may have."""
    is_odd: bool
    """Whether the same part of another block is right, so that the config is not at fault."""


class Fit:
    """How one component's tensors depart from its architecture."""

    def __init__(
        self, component: Component, tensors: Mapping[int, Tensor], declared: Declared, *, has_codes: bool
    ) -> None:
        """`tensors` are the component's, by their indices in the model. With `has_codes`, some are quantized."""
        self.name, self.sizes = declared.name, declared.sizes
        self.renamed: dict[int, str] = {}
        """The names under which the loader would find the tensors that a wrapper has hidden from it."""
        self._component, self._architecture, self._tensors = component, declared.architecture, tensors
        self._config = ModelConfig(component.config)
        self._is_quantized = has_codes or bool(quantization_config(component))
        self._examine()
        may_lack_some = (
            self.absent or any(each.absent for each in self.depths) or (self.may_lack_head and self._is_untied)
        )
        if may_lack_some and (renamed := self._unwrapped()):
            self.renamed = renamed
            self._examine()

    @cached_property
    def wrong_keys(self) -> dict[str, int]:
        """The keys of the config that explain wrong shapes, each with the value that the weights call for."""
        return wrong_keys(self.sizes, self.demands) if self.shapes else {}

    @property
    def demands(self) -> list[Demand]:
        """Each kind of tensor's shape, with those that it may have."""
        return list(self._demands.values())

    def depths_given_by(self, key: str) -> set[tuple[int | None, int]]:
        """Returns the stated and the stored number of blocks, of each stack whose depth rests on this key."""
        stacks = (stack for stack, each in self._layout.items() if key in self.sizes.keys_of(each.depth))
        return {(self._depth(stack), len(self._blocks[stack])) for stack in stacks}

    @property
    def tied_sets(self) -> list[list[int]]:
        """The stored tensors of each set that the loader ties, by their indices."""
        stored = {each.part: each.index for each in self._blocks[OUTSIDE][None]}
        ties = [] if self._is_untied else self._architecture.ties
        return [[stored[name] for name in names if name in stored] for names in ties]

    def filled_by_ties(self, head: Tensor) -> dict[str, str]:
        """Returns the names that are not stored since a tie fills them, each with the one that it is filled from."""
        stored = {each.part: each.tensor.name for each in self._blocks[OUTSIDE][None] if each.tensor is not head}
        held = {each.part for each in self._blocks[OUTSIDE][None]}
        return {
            self._with_prefix(name): next(stored[each] for each in names if each in stored)
            for names in self._architecture.ties
            for name in names
            if name not in held and not stored.keys().isdisjoint(names)
        }

    @property
    def _is_untied(self) -> bool:
        if self.sizes.values.get("tie_word_embeddings") is None:
            return self._architecture.is_untied_by_default
        return self._config.ties_embeddings is False

    @property
    def has_only_wrong_vocabulary(self) -> bool:
        """Whether the size of the vocabulary is all that is wrong with the shapes."""
        return bool(self.wrong_keys) and all(key.rpartition(".")[2] == "vocab_size" for key in self.wrong_keys)

    @property
    def may_lack_head(self) -> bool:
        """Whether a head can be absent unnoticed, since the table does not know what unties it."""
        return bool(self._architecture.ties) and not self._architecture.head

    def describe(self, wrong: WrongShape) -> str:
        """Says what shape a tensor has, and what shape belongs there."""
        tensor = wrong.placed.tensor
        if len(wrong.shapes[0]) != len(tensor.shape):
            axes = counted(len(wrong.shapes[0]), "axis", "axes")
            return f"{tensor.name} has shape {list(tensor.shape)}, but needs {axes}"
        sizes = (self.sizes.of(formula) for formula in wrong.shapes[0])
        wanted = [stored if size is None else size for size, stored in zip(sizes, tensor.shape, strict=True)]
        return f"{tensor.name} has shape {list(tensor.shape)}, but should be {wanted}"

    def _examine(self) -> None:
        placed = [self._place(index, self._name(index)) for index in self._tensors]
        layouts = self._architecture.layouts
        self._layout = layouts[0] if len(layouts) == 1 else max(layouts, key=lambda each: self._agreement(each, placed))
        self._blocks: dict[str, dict[int | None, list[Placed]]] = defaultdict(lambda: defaultdict(list))
        self._blocks[OUTSIDE][None] = []
        for each in placed:
            self._blocks[each.stack][each.block].append(each)
        self.strangers = [each for each in placed if not _is_known(self._layout, each)]
        self.known_count = len(placed) - len(self.strangers)
        self._has_prefix = any(self._name(each.index).startswith(self._architecture.naming.prefix) for each in placed)
        self.verified: set[str] = set()
        """The names of the tensors whose every axis has the size that the config gives."""
        self._demands: dict[object, Demand] = {}
        self._spellings = {(each.stack, each.part): each for each in placed}
        self.depths = list(self._wrong_depths())
        self.absent = [each for stack in self._layout for each in self._absent_from(stack)]
        if self._component.is_embedder and not self._has_prefix:  # it is loaded without its head
            self.absent = [each for each in self.absent if self._is_in_base(each.stack or each.part)]
        self.shapes = list(self._wrong_shapes())
        self.shapes += self._wrong_biases()
        self.switched_off = [] if self._is_quantized else list(self._switched_off())
        """The tensors that a switch in the config leaves no place for, each with that switch."""

    def _agreement(self, layout: Layout, placed: Sequence[Placed]) -> tuple[int, int]:
        """Counts the tensors that a layout knows, and those that have its shapes."""
        known = [(each.tensor.shape, layout[each.stack].parts[each.part]) for each in placed if _is_known(layout, each)]
        return len(known), sum(any(self.sizes.fit(each, shape) for each in shapes) for shape, shapes in known)

    def _name(self, index: int) -> str:
        return self.renamed.get(index) or self._tensors[index].name.removeprefix(self._component.prefix)

    def _place(self, index: int, name: str) -> Placed:
        return Placed(index, self._tensors[index], *split_name(self._architecture.naming.canonical(modern_name(name))))

    def _unwrapped(self) -> dict[int, str]:
        """Returns the known names that unknown ones become without a wrapper, where those are free."""
        taken = {(p.stack, p.block, p.part) for blocks in self._blocks.values() for ps in blocks.values() for p in ps}
        found: dict[str, dict[int, str]] = defaultdict(dict)
        balance: Counter[str] = Counter()
        for stranger in self.strangers:
            for way, name in unwrapped_names(self._name(stranger.index)):
                placed = self._place(stranger.index, name)
                if any(_is_known(layout, placed) for layout in self._architecture.layouts):
                    is_free = (placed.stack, placed.block, placed.part) not in taken
                    balance[way] += 1 if is_free else -1  # a draft model's tensors mostly collide with the model's
                    found[way] |= {stranger.index: name} if is_free else {}
                    break
        return {index: name for way, names in found.items() if balance[way] > 0 for index, name in names.items()}

    def _depth(self, stack: str) -> int | None:
        depth = self.sizes.of(self._layout[stack].depth)
        return depth if depth is None else min(depth, MAX_BLOCKS)

    def _wrong_depths(self) -> Iterator[WrongDepth]:
        for stack, expected in self._layout.items():
            blocks, depth = self._blocks[stack], self._depth(stack)
            if depth is None or (not blocks and expected.may_be_absent):
                continue
            absent = [block for block in range(depth) if block not in blocks]
            extra = [p for block, placed in blocks.items() if block is not None and block >= depth for p in placed]
            # Blocks for multi-token prediction follow the others, and have parts of their own.
            predicting = {each.block for each in extra if names_a_prediction_head(each.part)}
            extra = [each for each in extra if each.block not in predicting]
            is_draft = predicting and len(absent) == depth and self._config.gguf_architecture  # in a file of its own
            held = depth - len(absent)
            if is_draft or (expected.may_loop and held and depth % held == 0 and absent[:1] == [held]):
                absent = []
            if absent or extra:
                key = self.sizes.keys_of(expected.depth)[0]
                parts = [part for each in expected.sets if each.always for part in each.parts] or [""]
                named = product(absent[:_MAX_NAMED_BLOCKS], parts)
                yield WrongDepth(
                    stack=self._stored_stack(stack),
                    key=key,
                    stated=self.sizes.of(key) or 0,
                    held=len(blocks),
                    absent=absent,
                    absent_names=[self._stored_name(stack, block, part) for block, part in named],
                    extra=extra,
                )

    def _blocks_in(self, stack: str) -> Iterator[tuple[int | None, list[Placed]]]:
        """Yields the blocks that the loader reads."""
        depth = self._depth(stack)
        return (each for each in self._blocks[stack].items() if depth is None or (each[0] or 0) < depth)

    def _absent_from(self, stack: str) -> Iterator[Absence]:
        expected = self._layout[stack]
        modules = {module_in_block(part) for part in expected.parts}
        for block, placed in self._blocks_in(stack):
            stored = self._stored_parts(stack, placed)
            held = stored | self._tied_to(stored) if stack == OUTSIDE else stored
            is_listed_whole = not self._config.gguf_architecture  # else an unknown part means nothing
            strangers = [each for each in placed if is_listed_whole and each.part not in expected.parts]
            is_new_kind = stack != OUTSIDE and any(module_in_block(each.part) not in modules for each in strangers)
            for part_set in self._demanded(expected, stored, strangers):
                for part in (part for part in part_set.parts if part not in held):
                    stand_in = self._stand_in(part, part_set.parts[part], strangers)
                    name = self._stored_name(stack, block, part)
                    yield Absence(stack, block, part, name, stand_in, is_certain=bool(stand_in) or not is_new_kind)

    def _demanded(self, expected: ExpectedStack, held: set[str], strangers: Sequence[Placed]) -> list[PartSet]:
        """Returns the sets that a block with these parts needs whole."""
        demanded = [
            each
            for each in expected.sets
            if each.always or (not held.isdisjoint(each.parts) if self._is_on(each) is None else self._is_on(each))
        ]

        def likelihood(candidate: PartSet) -> tuple[float, bool]:
            """A set that was renamed is the one that is meant, and else one that no other block has either."""
            found = sum(self._stand_in(part, shapes, strangers) is not None for part, shapes in candidate.parts.items())
            return found / len(candidate.parts), not any(part in candidate.parts for _, part in self._spellings)

        for choices in ([expected.sets[index] for index in indices] for indices in expected.one_of):
            if not any(each in demanded or not held.isdisjoint(each.parts) for each in choices):
                demanded.append(max(choices, key=likelihood))
        return demanded

    def _is_on(self, part_set: PartSet) -> bool | None:
        """Returns whether the config switches these parts on; None if it does not say."""
        stated = self.sizes.values.get(part_set.switch[0]) if part_set.switch else None
        return stated is part_set.switch[1] if part_set.switch and isinstance(stated, bool) else None

    def _switched_off(self) -> Iterator[tuple[Placed, str]]:
        for stack, expected in self._layout.items():
            for each in expected.sets:
                # Outside the blocks, and in a stack that is switched off whole, published models keep spare parts.
                if each.switch and self._is_on(each) is False and stack != OUTSIDE and not each.always:
                    stored = (p for _, placed in self._blocks_in(stack) for p in placed if p.part in each.parts)
                    yield from ((placed, each.switch[0]) for placed in stored)

    def _stored_parts(self, stack: str, placed: Sequence[Placed]) -> set[str]:
        """Returns the parts that a block has. Each quantization scheme has its own names for a weight's codes."""
        stored, known = {each.part for each in placed}, self._layout[stack].parts
        codes = [part for part in stored - known.keys() if self._is_quantized and not _BESIDE_CODES.search(part)]
        # By its module, since a quantizer may also split stacked experts into layers of their own.
        layers = (part for part in known if not part.endswith("bias") or ".experts." in part)
        return stored | {part for part in layers if any(each.startswith(part[: part.rfind(".") + 1]) for each in codes)}

    def _tied_to(self, stored: set[str]) -> set[str]:
        """Returns the parts that the loader fills from the stored ones."""
        untied = self._architecture.head if self._is_untied else ""
        ties = [set(names) - {untied} for names in self._architecture.ties]
        return {name for names in ties if names & stored for name in names}

    def _stand_in(self, part: str, shapes: Sequence[Sequence[Formula]], strangers: Sequence[Placed]) -> Tensor | None:
        words = set(part.split("."))
        alike = [
            each
            for each in strangers
            if each.part.rpartition(".")[2] == part.rpartition(".")[2]
            and (not shapes or any(self.sizes.fit(shape, each.tensor.shape) for shape in shapes))
        ]
        return max(alike, key=lambda each: len(words.intersection(each.part.split(".")))).tensor if alike else None

    def _wrong_shapes(self) -> Iterator[WrongShape]:
        for stack, expected in self._layout.items():
            wrong, right = [], set()
            for each in (each for _, placed in self._blocks_in(stack) for each in placed):
                # Integers are codes, and a flat tensor is a slice, which `shape-mismatch` explains.
                shapes = [shape for shape in expected.parts.get(each.part, ()) if len(shape) == len(each.tensor.shape)]
                is_codes = each.tensor.dtype.kind != "float" or (self._is_quantized and each.tensor.shape[1:] == (1,))
                if is_codes or not each.tensor.count:
                    continue
                if not shapes:
                    if len(each.tensor.shape) > 1 and not self._is_quantized and expected.parts.get(each.part):
                        wrong.append((each, expected.parts[each.part]))
                    continue
                if each.tensor.encoding and not self._config.gguf_architecture:  # GPT-2's are quantized transposed
                    shapes += [[*shape[:-2], *shape[:-3:-1]] for shape in shapes]
                self._demands[stack, each.part, each.tensor.shape] = (shapes, each.tensor.shape)
                if fitting := [shape for shape in shapes if self.sizes.fit(shape, each.tensor.shape)]:
                    right.add(each.part)
                    if any(None not in map(self.sizes.of, shape) for shape in fitting):
                        self.verified.add(each.tensor.name)
                else:
                    wrong.append((each, shapes))
            yield from (WrongShape(each, shapes, is_odd=each.part in right) for each, shapes in wrong)

    def _wrong_biases(self) -> list[WrongShape]:
        """Finds the biases that fit no axis of their layer's matrix, unless that is at fault."""
        if self._is_quantized or self.shapes:
            return []
        shapes = {each.name: each.shape for each in self._tensors.values()}
        stored = (each for blocks in self._blocks.values() for placed in blocks.values() for each in placed)
        wrong = []
        for bias in (each for each in stored if each.part.endswith(".bias") and _is_known(self._layout, each)):
            matrix = shapes.get(bias.tensor.name.removesuffix("bias") + "weight", ())
            if len(matrix) == 2 and len(bias.tensor.shape) == 1 and bias.tensor.count not in matrix:
                wrong.append(WrongShape(bias, [[str(matrix[0])]], is_odd=False))
        return wrong

    def _stored_name(self, stack: str, block: int | None, part: str) -> str:
        """Spells a canonical name as the file would: like the same part of another block, if it has one."""
        if peer := self._spellings.get((stack, part)):
            return re.sub(rf"(?<![^./]){peer.block}(?=\.)", str(block), peer.tensor.name, count=1)
        name = self._stored_stack(stack).replace("*", str(block)) + part
        return name if stack != OUTSIDE else self._with_prefix(part)

    def _stored_stack(self, stack: str) -> str:
        peer = next((each for placed in self._blocks[stack].values() for each in placed), None)
        return self._component.prefix + split_name(self._name(peer.index))[0] if peer else self._with_prefix(stack)

    def _with_prefix(self, name: str) -> str:
        prefix = self._architecture.naming.prefix if self._has_prefix and self._is_in_base(name) else ""
        return self._component.prefix + prefix + name

    def _is_in_base(self, name: str) -> bool:
        return name.partition(".")[0] not in self._architecture.outside_base


def _is_known(layout: Layout, placed: Placed) -> bool:
    return placed.stack in layout and placed.part in layout[placed.stack].parts
