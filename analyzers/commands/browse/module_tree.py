"""The tree of modules that tensors' names spell. A module's children are worked out when it is first opened."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from os.path import commonprefix

from tfdebug.analyzers.core import globs
from tfdebug.loaders.io.natural_order import natural_key

_SEPARATOR = re.compile(r"[./]")


class Node:
    """A tensor or a module. Its `path` is the tensor's name, or the prefix of the names in the module."""

    def __init__(self, path: str, names: list[str], parent: "Node | None" = None, *, is_tensor: bool = False) -> None:
        self.path = path
        self.names = names
        self.parent = parent
        self.is_tensor = is_tensor
        self.depth: int = parent.depth + 1 if parent else 0

    @property
    def label(self) -> str:
        """The part of the path below the parent, without a separator at its end."""
        rest = self.path[len(self.parent.path) :] if self.parent else ""
        return rest if self.is_tensor else rest[:-1]

    def contains(self, path: str) -> bool:
        return path == self.path if self.is_tensor else path.startswith(self.path)

    @cached_property
    def children(self) -> list["Node"]:
        """The nodes directly below this one. A module with one child shares its row, as in `mlp.up_proj.weight`."""
        if self.is_tensor:
            return []
        start = len(self.path)
        nodes = []
        modules = defaultdict(list)
        for name in self.names:
            if found := _SEPARATOR.search(name, start):
                modules[name[: found.end()]].append(name)
            else:
                nodes.append(Node(name, [name], self, is_tensor=True))
        for names in modules.values():
            if len(names) == 1:
                nodes.append(Node(names[0], names, self, is_tensor=True))
            else:
                shared = commonprefix(names)  # noqa: RUF071 - these are not paths
                last_separator = max(shared.rfind("."), shared.rfind("/"))
                nodes.append(Node(shared[: last_separator + 1], names, self))
        return sorted(nodes, key=lambda node: natural_key(node.path[start:]))


class NameTree:
    """The tree, and its visible rows. `opened` holds the paths of open modules, and can outlive one tree."""

    def __init__(self, names: Iterable[str], opened: set[str]) -> None:
        self.root = Node("", list(names))
        self.opened = opened
        node = self.root
        while len(node.children) == 1 and not node.children[0].is_tensor:
            node = node.children[0]
            opened.add(node.path)
        self.rows: list[Node] = []
        self._update_rows()

    def is_open(self, node: Node) -> bool:
        return not node.is_tensor and (node is self.root or node.path in self.opened)

    def set_open(self, node: Node, is_open: bool) -> None:
        if node.is_tensor or node is self.root:
            return
        if is_open:
            self.opened.add(node.path)
        else:
            self.opened.discard(node.path)
        self._update_rows()

    def reveal(self, path: str) -> int:
        """Opens the way to a tensor or a module, and returns its row, or that of the nearest module above it."""
        node = self.root
        while within := [child for child in node.children if child.contains(path)]:
            self.opened.add(node.path)
            node = max(within, key=lambda child: len(child.path))
        self._update_rows()
        return self.rows.index(node)

    def open_all(self) -> None:
        pending = [self.root]
        while pending:
            node = pending.pop()
            self.opened.add(node.path)
            pending += (child for child in node.children if not child.is_tensor)
        self._update_rows()

    def _update_rows(self) -> None:
        self.rows = []
        pending = [self.root]
        while pending:
            node = pending.pop()
            self.rows.append(node)
            if self.is_open(node):
                pending += reversed(node.children)


def matching_names(names: Iterable[str], wanted: str) -> list[str]:
    """Returns the names that contain the text, or something that it matches as a glob. Case is ignored."""
    wanted = wanted.lower()
    is_glob = any(character in wanted for character in "*?[")
    matches = globs.matcher([f"*{wanted}*"] if is_glob else [])
    return [name for name in names if wanted in (lower := name.lower()) or matches(lower)]
