"""Builds the tree of modules that the tensors' names form, with repeated blocks folded."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from tfdebug.analyzers.commands.architecture.report import Module
from tfdebug.analyzers.model.anatomy import Group
from tfdebug.analyzers.model.parameters import ParameterCounts
from tfdebug.analyzers.model.roles import RUNNING_STATS, is_parameter, leaf_of
from tfdebug.loaders.tensors.tensor import Shape

_MAX_DEPTH = 32
"""The levels into which a name is split. The rest of it stays in one piece."""


@dataclass
class _Node:
    children: dict[str, "_Node"] = field(default_factory=dict)
    """The child nodes by their part of the name, which includes the separator before it."""
    groups: list[Group] = field(default_factory=list)
    """The groups of tensors at or under this node."""
    is_layer: bool = False


def modules_of(counts: ParameterCounts) -> list[Module]:
    """Returns the modules depth first, each followed by its children."""
    root = _Node()
    for group in counts.anatomy.groups:
        words = re.split(r"(?=[./][^*])", group.pattern, maxsplit=_MAX_DEPTH)
        is_of_a_layer = is_parameter(group.pattern) or group.role in RUNNING_STATS
        if len(words) > 1 and "*" not in words[-1] and (is_of_a_layer or leaf_of(group.pattern).endswith("_tracked")):
            words.pop()
        node = root
        for word in words:
            node = node.children.setdefault(word, _Node())
            node.groups.append(group)
        node.is_layer = True
    return list(_walk(counts, root, "", 0))


def _walk(counts: ParameterCounts, parent: _Node, prefix: str, depth: int) -> Iterator[Module]:
    """Yields the modules under `parent`, and joins a chain of only children into one."""
    for name, node in parent.children.items():
        while len(node.children) == 1 and not node.is_layer and "*" not in name:
            ((word, node),) = node.children.items()
            name += word
        path = prefix + name
        members = [index for group in node.groups for index in group.members]
        stars = path.count("*")
        repeats = len({counts.anatomy.numbers[index][:stars] for index in members})
        shape = None if node.children else _shape(counts, node)
        yield Module(
            path=path, name=name.lstrip("./"), depth=depth, repeats=repeats, shape=shape, size=counts.size_of(members)
        )
        yield from _walk(counts, node, path, depth + 1)


def _shape(counts: ParameterCounts, node: _Node) -> Shape | None:
    """Returns the shape of a node's largest tensor, if it is the same in every repeat."""
    tensors = counts.anatomy.tensors
    largest = max(node.groups, key=lambda group: tensors[group.members[0]].count)
    shapes = counts.anatomy.shape_counts(largest.pattern)
    return next(iter(shapes)) if len(shapes) == 1 else None
