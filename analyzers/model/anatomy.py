"""A model's tensors arranged by role, block and peers. Every rule and view works from this."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.analyzers.model.architectures.declared import declared_architecture
from tfdebug.analyzers.model.architectures.fit import Fit
from tfdebug.analyzers.model.config import ModelConfig
from tfdebug.analyzers.model.roles import (
    MATRICES,
    Role,
    holds_a_mask,
    module_of,
    names_a_payload,
    names_a_token_table,
    names_a_vocabulary_head,
    names_quantized_codes,
    role_from_header,
    role_if_quantized,
)
from tfdebug.analyzers.model.stacked_layers import find_layer_axes, role_of_layer
from tfdebug.loaders.formats.quantized.config import quantization_config
from tfdebug.loaders.io.natural_order import natural_key_of_parts, split_at_numbers
from tfdebug.loaders.tensors.checkpoint import Component
from tfdebug.loaders.tensors.dtypes import Array
from tfdebug.loaders.tensors.tensor import Shape, Tensor

NOT_DECODED = "its quantized codes are not decoded"
"""The value of `Tensor.unreadable` for one of `Anatomy.undecoded_codes`."""

_NUMBERED_EXPERT = "experts.*"
_SEPARATORS = "./"
_MIN_REPEATS = 4
"""How many values a number in a name needs to count blocks.

With fewer, as in `fc1` and `fc2` or `mlp.0` and `mlp.2`, it tells different parts apart.
"""
_POSITIONAL = re.compile(r"(?:^|[./])(?:arr|tensor|variable)_$", re.IGNORECASE)
"""What writers call tensors that were given no name. The number that follows makes no peers of them."""

_MAX_WIDENING = 16
"""The most that any layer widens its input by, so a taller table outside the blocks is a vocabulary."""


class Group(Struct):
    """Peers: the tensors that do the same job in different blocks or experts."""

    pattern: str
    """Their name, with a star for each number that repeats."""
    role: Role
    members: list[int]
    """Indices into the model's tensors, in depth order."""
    component: Component

    @property
    def stack(self) -> str | None:
        """The pattern up to its first star, such as `model.layers.*`."""
        head, star, _ = self.pattern.partition("*")
        return head + star if star else None


class Anatomy:
    """A model's tensors in natural order, in groups of peers that each have a role. It needs only the headers."""

    def __init__(self, tensors: Sequence[Tensor], components: Sequence[Component] = ()) -> None:
        split = [split_at_numbers(tensor.name) for tensor in tensors]
        keys = [natural_key_of_parts(parts) for parts in split]
        order = sorted(range(len(tensors)), key=keys.__getitem__)
        self.tensors = [tensors[index] for index in order]
        """The tensors in natural order, with `layers.2` before `layers.10`. All indices refer to this list."""
        self.components = list(components) or [Component()]
        self.numbers: list[tuple[int, ...]] = [()] * len(tensors)
        """For each tensor, the numbers under its pattern's stars: the block, then perhaps the expert."""
        self.groups: list[Group] = []
        self._patterns = _by_pattern([split[index] for index in order], self.numbers)
        self._shape_counts: dict[str, Counter[Shape]] = {}
        self._usual_shapes: dict[str, Shape] = {}
        self._fits: dict[str, Fit | str] = {}
        self._family_sizes: dict[str, Counter[tuple[int, ...]]] = {}
        self.layer_axes = find_layer_axes({pattern: self.tensors[own[0]] for pattern, own in self._patterns.items()})
        """For each pattern whose tensor stacks all layers, the axis that counts them."""
        for pattern, members in self._patterns.items():
            self._add_groups(pattern, members)
        self.groups.sort(key=lambda group: group.members[0])
        self.group_index: NDArray[np.intp] = np.zeros(len(tensors), np.intp)
        for number, group in enumerate(self.groups):
            self.group_index[group.members] = number
        self.token_tables: list[int] = []
        self.heads: list[int] = []
        for component in self.components:
            self._find_vocabulary(component)
        self._token_table_set = frozenset(self.token_tables)

    @cached_property
    def index_of(self) -> dict[str, int]:
        return {tensor.name: index for index, tensor in enumerate(self.tensors)}

    @cached_property
    def is_decoded(self) -> NDArray[np.bool_]:
        """For each tensor, whether its values come from quantized codes."""
        return np.array([tensor.quantization is not None for tensor in self.tensors], np.bool_)

    @property
    def undecoded_codes(self) -> list[int]:
        """The indices of the tensors that hold a weight's quantized codes."""
        groups = (group for group in self.groups if group.role is Role.QUANTIZED and names_a_payload(group.pattern))
        return [index for group in groups for index in group.members]

    def fit_of(self, component: Component) -> Fit | str:
        """Returns how a component fits the architecture that its config declares, or why that is not known."""
        if component.prefix not in self._fits:
            self._fits[component.prefix] = self._fit(component)
        return self._fits[component.prefix]

    def _fit(self, component: Component) -> Fit | str:
        if isinstance(declared := declared_architecture(component), str):
            return declared
        groups = list(self.groups_in(component))
        tensors = {index: self.tensors[index] for group in groups for index in self._without_repeated_experts(group)}
        return Fit(component, tensors, declared, has_codes=any(group.role is Role.QUANTIZED for group in groups))

    def _without_repeated_experts(self, group: Group) -> list[int]:
        """Returns a group's members, of which one stands for all experts of a block that have its shape."""
        if _NUMBERED_EXPERT not in group.pattern:
            return group.members
        firsts = {(self.numbers[i][:-1], self.tensors[i].shape): i for i in reversed(group.members)}
        return sorted(firsts.values())

    def with_experts_of_one_block(self) -> "Anatomy":
        """Returns the model without the numbered experts of later blocks, which are most tensors and no new sizes."""
        kept = [
            self.tensors[index]
            for group in self.groups
            for index in group.members
            if _NUMBERED_EXPERT not in group.pattern or self.block_of(index) == self.block_of(group.members[0])
        ]
        return self if len(kept) == len(self.tensors) else Anatomy(kept, self.components)

    def group_of(self, index: int) -> Group:
        return self.groups[int(self.group_index[index])]

    def block_of(self, index: int) -> int | None:
        return self.numbers[index][0] if self.numbers[index] else None

    def having(self, *roles: Role) -> NDArray[np.bool_]:
        """Returns, for each tensor, whether it has one of these roles."""
        return np.array([group.role in roles for group in self.groups], np.bool_)[self.group_index]

    def groups_in(self, component: Component) -> Iterator[Group]:
        return (group for group in self.groups if group.component is component)

    def by_group(self, indices: Iterable[int]) -> Iterator[tuple[Group, list[int]]]:
        """Splits the indices by group, and yields each group with its share of them."""
        members: dict[int, list[int]] = defaultdict(list)
        indices = list(indices)
        for index, number in zip(indices, self.group_index[indices].tolist(), strict=True):
            members[number].append(index)
        return ((self.groups[number], members[number]) for number in members)

    def is_token_table(self, index: int) -> bool:
        return index in self._token_table_set

    def vocabulary_of(self, component: Component) -> list[int]:
        """Returns the indices of a component's token tables."""
        return [index for index in self.token_tables if self.group_of(index).component is component]

    def shape_counts(self, pattern: str) -> Counter[Shape]:
        """Counts the shapes of all tensors of a pattern, whatever their roles."""
        if pattern not in self._shape_counts:
            self._shape_counts[pattern] = Counter(self.tensors[index].shape for index in self._patterns[pattern])
        return self._shape_counts[pattern]

    def usual_shape(self, pattern: str) -> Shape:
        """Returns the commonest shape among the tensors of a pattern."""
        if pattern not in self._usual_shapes:
            self._usual_shapes[pattern] = self.shape_counts(pattern).most_common(1)[0][0]
        return self._usual_shapes[pattern]

    def sizes_in(self, groups: Iterable[Group]) -> set[int]:
        """Returns every dimension that these groups' tensors have."""
        return {size for group in groups for shape in {self.tensors[i].shape for i in group.members} for size in shape}

    def family_size(self, group: Group, leading_numbers: tuple[int, ...]) -> int:
        """Counts the members that differ only in their last number: all blocks, or the experts of one block."""
        if group.pattern not in self._family_sizes:
            self._family_sizes[group.pattern] = Counter(self.numbers[i][:-1] for i in self._patterns[group.pattern])
        return self._family_sizes[group.pattern][leading_numbers]

    def recognise_masks(self, stats: Array) -> None:
        """Gives the role of a mask to the groups whose measured values show that they are masks."""
        for number in set(self.group_index[(stats["distinct"] <= 2) & (stats["zeros"] > 0)].tolist()):
            group = self.groups[number]
            if group.role in (Role.MATRIX, Role.INDEX):
                masks = sum(holds_a_mask(group.pattern, stats[index]) for index in group.members)
                if 2 * masks > np.count_nonzero(stats["count"][group.members]):
                    group.role = Role.MASK

    def _add_groups(self, pattern: str, members: list[int]) -> None:
        component = next((c for c in self.components if pattern.startswith(c.prefix)), self.components[0])
        roles: dict[object, Role] = {}
        by_role: dict[Role, list[int]] = defaultdict(list)
        is_quantized = quantization_config(component) or any(self.tensors[index].quantization for index in members)
        for index in members:
            tensor = self.tensors[index]
            if (key := (tensor.shape, tensor.dtype, tensor.encoding)) not in roles:
                is_codes = names_quantized_codes(pattern, self._patterns, tensor)
                role = Role.QUANTIZED if is_codes else role_from_header(pattern, tensor)
                if not is_codes and pattern in self.layer_axes:
                    role = role_of_layer(pattern, tensor, self.layer_axes[pattern])
                roles[key] = role_if_quantized(role, pattern, tensor) if is_quantized else role
            by_role[roles[key]].append(index)
        self.groups += [Group(pattern, role, indices, component) for role, indices in by_role.items()]

    def _find_vocabulary(self, component: Component) -> None:
        """Finds the token table and the head: by their names, or else by the config's size or their shape."""
        vocabulary = ModelConfig(component.config).vocabulary_sizes
        lone = [
            (group, self.tensors[group.members[0]].shape, module_of(group.pattern))
            for group in self.groups_in(component)
            if len(group.members) == 1 and (group.role in MATRICES or group.role is Role.NORM_GAIN)
            if group.pattern not in self.layer_axes
        ]
        tables = [group for group, shape, module in lone if len(shape) <= 2 and names_a_token_table(module)]
        if not tables:
            unnamed = [
                group
                for group, shape, module in lone
                if len(shape) == 2
                and group.role is Role.MATRIX
                and not names_a_vocabulary_head(module)
                and _is_sized_like_a_vocabulary(shape, vocabulary)
            ]
            tables = unnamed[:1]
        shapes = {self.tensors[group.members[0]].shape for group in tables}
        patterns = {group.pattern for group in tables}
        for group in tables:
            group.role = Role.EMBEDDING
            self.token_tables += group.members
        for group, shape, module in lone:
            sized = len(shape) == 2 and (shape in shapes or (shape[0] in vocabulary and shape[0] != shape[1]))
            named = module == "lm_head" or (sized and names_a_vocabulary_head(module))
            unnamed_head = sized and group.role is Role.MATRIX and shape[0] > 2 * shape[1]
            if group.pattern not in patterns and (named or unnamed_head):
                group.role = Role.HEAD
                self.heads += group.members


def _is_sized_like_a_vocabulary(shape: Shape, declared: set[int]) -> bool:
    """Whether a table has about a row for each token. One far from the config's size holds, say, positions."""
    rows, width = shape
    is_near = not declared or any(size < 2 * rows < 4 * size for size in declared)
    return rows in declared or (is_near and rows > _MAX_WIDENING * width > 0)


def _by_pattern(split: list[list[str]], numbers: list[tuple[int, ...]]) -> dict[str, list[int]]:
    """Groups names, each split into text and numbers, by pattern; and fills in the numbers under the stars."""
    skeletons: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for index, parts in enumerate(split):
        skeletons[tuple(parts[::2])].append(index)
    seen: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for texts, members in skeletons.items():
        for place in range(1, len(texts)):
            seen[texts[:place]].update([split[index][2 * place - 1] for index in members])

    patterns: dict[str, list[int]] = defaultdict(list)
    for texts, members in skeletons.items():
        starred = [2 * place - 1 for place in _repeating_places(texts, seen)]
        for index in members:
            parts = split[index]
            numbers[index] = tuple([int(parts[place]) for place in starred])
            for place in starred:
                parts[place] = "*"
            patterns["".join(parts)].append(index)
    return patterns


def _repeating_places(texts: tuple[str, ...], seen: dict[tuple[str, ...], set[str]]) -> Iterator[int]:
    """Yields the places of the numbers between `texts` that count repeats, and are not part of a name."""
    first_index = True
    for place in range(1, len(texts)):
        before, after = texts[place - 1], texts[place]
        stands_alone = (before[-1:] in _SEPARATORS and (before or place == 1)) and after[:1] in _SEPARATORS
        in_a_list = before[-2:] in ("s.", "s/", "s_") and after[:1] in "./_"
        repeats = len(seen[texts[:place]]) >= _MIN_REPEATS and not _POSITIONAL.search(before)
        if (stands_alone and first_index) or in_a_list or repeats:
            yield place
        first_index = first_index and not stands_alone
