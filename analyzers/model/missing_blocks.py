"""Finds the blocks and experts that lack what their siblings have."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from msgspec import Struct

from tfdebug.analyzers.model.anatomy import Anatomy, Group
from tfdebug.analyzers.model.roles import LEARNED, RUNNING_STATS, Role
from tfdebug.loaders.tensors.checkpoint import Component

Unit = tuple[int, ...]
"""The numbers of one block, or of one expert within a block."""

_WEIGHTS = (Role.MATRIX, Role.QUANTIZED)
_REQUIRED = LEARNED | RUNNING_STATS | {Role.QUANTIZED}


class Level(Struct):
    """The units under one star, such as `model.layers.*` or `model.layers.*.mlp.experts.*`."""

    prefix: str
    groups: dict[str, Group]
    """The group of each part of a unit, by what follows the prefix in its pattern."""
    contents: dict[Unit, set[str]]
    """The parts that each unit has."""
    is_uniform: bool
    """Whether each part has one shape throughout, as in a transformer and unlike a CNN."""

    @property
    def has_matrices(self) -> bool:
        return any(group.role in _WEIGHTS for group in self.groups.values())

    @property
    def is_composite(self) -> bool:
        """Whether a unit is a block of several modules, and not one layer in a flat list."""
        return len({re.sub(r"[^./]*$", "", part) for part in self.groups}) > 1

    @property
    def holds_experts(self) -> bool:
        return self.prefix.count("*") == 2 and "expert" in self.prefix.split("*")[1] and "shared" not in self.prefix

    def name_of(self, unit: Unit, part: str = "") -> str:
        """Returns the name of a unit, or of one part of it."""
        name = self.prefix
        for number in unit:
            name = name.replace("*", str(number), 1)
        return name + part


class Gap(Struct):
    """The parts that one block or expert lacks."""

    level: Level
    unit: Unit
    parts: list[str]
    siblings: int
    """How many units have them."""
    has_no_matrix: bool


def levels_of(anatomy: Anatomy, component: Component) -> list[Level]:
    """Returns a level for each list of blocks or of experts in the component."""
    levels: dict[str, Level] = {}
    # By pattern, so that a weight which has shrunk to one value still counts as present.
    required = {group.pattern for group in anatomy.groups_in(component) if group.role in _REQUIRED}
    for group in anatomy.groups_in(component):
        pieces = group.pattern.split("*")
        stars = len(anatomy.numbers[group.members[0]])
        if group.pattern not in required or stars != len(pieces) - 1:
            continue
        one_shape = len(anatomy.shape_counts(group.pattern)) == 1
        for depth in range(1, stars + 1):
            prefix = "*".join(pieces[:depth]) + "*"
            part = "*".join(pieces[depth:])
            level = levels.setdefault(prefix, Level(prefix, groups={}, contents=defaultdict(set), is_uniform=True))
            if part not in level.groups or len(group.members) > len(level.groups[part].members):
                level.groups[part] = group
            level.is_uniform &= one_shape
            for unit in {anatomy.numbers[index][:depth] for index in group.members}:
                level.contents[unit].add(part)
    return list(levels.values())


def find_gaps(level: Level) -> Iterator[Gap]:
    """Finds the units that lack parts which their siblings have, unless that looks deliberate."""
    if not level.is_composite or all(len(parts) == len(level.groups) for parts in level.contents.values()):
        return
    units = sorted(level.contents)
    places: dict[frozenset[str], list[int]] = defaultdict(list)
    # A table that one block holds for all, such as a position bias, does not make it another kind of block.
    extras = {part for part, group in level.groups.items() if group.role is Role.EMBEDDING and len(group.members) == 1}
    for place, unit in enumerate(units):
        places[frozenset(level.contents[unit] - extras)].append(place)
    common = sorted(places, key=lambda parts: len(places[parts]), reverse=True)[:8]
    for parts, at in places.items():
        full = next((other for other in common if parts < other), None)
        if full is None:
            continue
        lacking = sorted(full - parts)
        siblings = len(places[full])
        has_no_matrix = level.is_uniform and not _any_weight(level, parts) and _any_weight(level, full)
        if has_no_matrix or (siblings > len(at) and not _is_by_design(level, parts, lacking, at, len(units))):
            yield from (Gap(level, units[place], lacking, siblings, has_no_matrix) for place in at)


def _any_weight(level: Level, parts: frozenset[str]) -> bool:
    return any(level.groups[part].role in _WEIGHTS for part in parts)


def _is_by_design(level: Level, parts: frozenset[str], lacking: list[str], at: list[int], total: int) -> bool:
    """Whether a gap looks deliberate: architectures omit whole modules, at a stack's ends or at even intervals."""
    if level.holds_experts and level.is_uniform:
        return False  # experts are all alike, wherever they stand
    kept_modules = {_parent(part) for part in parts}
    if any(_parent(part) in kept_modules and level.groups[part].role is not Role.BIAS for part in lacking):
        return False  # a bias without its weight
    first, last = at[0], at[-1]
    leading = next((count for count, place in enumerate(at) if place != count), len(at))
    at_the_ends = at[leading:] == list(range(total - len(at) + leading, total))
    if not level.is_uniform:
        return len(at) > 1 or at_the_ends or any("*" in part for part in lacking)
    if len(at) == 1:
        return at_the_ends and bool({_child(part) for part in lacking} - {_child(part) for part in parts})
    return at_the_ends or (is_periodic(at) and (last - first) > total // 2)


def is_periodic(numbers: Sequence[int]) -> bool:
    """Whether there are three or more numbers, evenly spaced and not consecutive."""
    steps = {later - earlier for earlier, later in pairwise(numbers)}
    return len(numbers) > 2 and len(steps) == 1 and steps != {1}


def _parent(part: str) -> str:
    return re.sub(r"[./]?[^./]*$", "", part)


def _child(part: str) -> str:
    """Returns the module directly under the unit."""
    return next((word for word in re.split(r"[./]", part) if word not in ("", "*")), "")
