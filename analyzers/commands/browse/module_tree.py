"""The tree of modules that tensors' names spell. A module's children are worked out when it is first opened."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from os.path import commonprefix

from tfdebug.analyzers.core import globs
from tfdebug.analyzers.model.anatomy import natural_key

_SEPARATOR = re.compile(r"[./]")


class Node:
    """`path` is a tensor's name, or what the names in a module start with."""

    def __init__(self, path: str, names: list[str], parent: "Node | None" = None, *, is_tensor: bool = False) -> None:
        self.path, self.names, self.parent, self.is_tensor = path, names, parent, is_tensor
        self.depth: int = parent.depth + 1 if parent else 0

    @property
    def label(self) -> str:
        rest = self.path[len(self.parent.path) :] if self.parent else ""
        return rest if self.is_tensor else rest[:-1]

    def holds(self, path: str) -> bool:
        return path == self.path if self.is_tensor else path.startswith(self.path)

    @cached_property
    def children(self) -> list["Node"]:
        """A module with one child shares its row, as in `mlp.up_proj.weight`."""
        start, nodes, modules = len(self.path), [], defaultdict(list)
        for name in () if self.is_tensor else self.names:
            if found := _SEPARATOR.search(name, start):
                modules[name[: found.end()]].append(name)
            else:
                nodes.append(Node(name, [name], self, is_tensor=True))
        for names in modules.values():
            shared = commonprefix(names)  # noqa: RUF071 - these are not paths
            path = shared if len(names) == 1 else shared[: max(map(shared.rfind, "./")) + 1]
            nodes.append(Node(path, names, self, is_tensor=len(names) == 1))
        return sorted(nodes, key=lambda node: natural_key(node.path[start:]))


class NameTree:
    """The rows on show. `opened` holds the paths of open modules, and can outlast an outline."""

    def __init__(self, names: Iterable[str], opened: set[str]) -> None:
        self.root, self.opened = Node("", list(names)), opened
        node = self.root
        while len(node.children) == 1 and not node.children[0].is_tensor:
            opened.add((node := node.children[0]).path)
        self.rows: list[Node] = []
        self.lay_out()

    def is_open(self, node: Node) -> bool:
        return not node.is_tensor and (node is self.root or node.path in self.opened)

    def set_open(self, node: Node, is_open: bool) -> None:
        if not node.is_tensor and node is not self.root:
            (self.opened.add if is_open else self.opened.discard)(node.path)
            self.lay_out()

    def reveal(self, path: str) -> int:
        """Opens the way to a tensor or a module, and returns its row, or that of the nearest module above it."""
        node = self.root
        while within := [child for child in node.children if child.holds(path)]:
            self.opened.add(node.path)
            node = max(within, key=lambda child: len(child.path))
        self.lay_out()
        return self.rows.index(node)

    def open_all(self) -> None:
        pending = [self.root]
        while pending:
            self.opened.add((node := pending.pop()).path)
            pending += (child for child in node.children if not child.is_tensor)
        self.lay_out()

    def lay_out(self) -> None:
        self.rows, pending = [], [self.root]
        while pending:
            self.rows.append(node := pending.pop())
            pending += reversed(node.children) if self.is_open(node) else ()


def matching(names: Iterable[str], wanted: str) -> list[str]:
    """Those that hold the text, or something that it matches as a glob, in either case."""
    wanted = wanted.lower()
    matches = globs.matcher([f"*{wanted}*"] if set(wanted) & set("*?[") else [])
    return [name for name in names if wanted in (lower := name.lower()) or matches(lower)]
