"""Where a node stands in a script: in which function, loop and branch, and before or after another."""

import ast
from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile

MAX_NESTING = 500
"""Levels of the syntax tree. Each `elif` and each term of a sum is one, and real code stays under 200."""

Function = ast.FunctionDef | ast.AsyncFunctionDef
Loop = ast.For | ast.AsyncFor | ast.While
_SCOPES = Function | ast.Lambda | ast.Module


class PastLimitError(Exception):
    """A script is too large or too deeply nested to check. The message names the limit."""


class Tree:
    """A module's syntax tree, with each node's parent and scope."""

    def __init__(self, module: ast.Module) -> None:
        self.module = module
        self.nodes: list[ast.AST] = []
        """Every node, in the order of the source."""
        self._places: dict[ast.AST, tuple[ast.AST, str]] = {}
        """Each node's parent, and the parent's field that holds it."""
        self._scopes: dict[ast.AST, ast.AST] = {module: module}
        pending: list[tuple[ast.AST, int]] = [(module, 0)]
        while pending:
            node, depth = pending.pop()
            if depth > MAX_NESTING:
                raise PastLimitError(f"{MAX_NESTING} levels of nesting")
            self.nodes.append(node)
            scope = node if isinstance(node, _SCOPES) else self._scopes[node]
            for field in reversed(node._fields):
                value = getattr(node, field, None)
                for child in reversed(value) if isinstance(value, list) else (value,):
                    if isinstance(child, ast.AST) and child._fields:
                        self._places[child] = (node, field)
                        self._scopes[child] = scope
                        pending.append((child, depth + 1))

    def scope(self, node: ast.AST) -> ast.AST:
        """Returns the function around a node, or the module."""
        return self._scopes[node]

    def parents(self, node: ast.AST) -> Iterator[tuple[ast.AST, str]]:
        """Yields a node's parents up to the module, each with the field that leads down to the node."""
        while place := self._places.get(node):
            yield place
            node = place[0]

    def contains(self, outer: ast.AST, node: ast.AST) -> bool:
        """Whether a node lies within `outer`."""
        return any(parent is outer for parent, _ in self.parents(node))

    def ancestors(self, node: ast.AST) -> list[ast.AST]:
        """Returns the nodes around a node within its scope, innermost first."""
        scope = self.scope(node)
        return list(takewhile(lambda each: each is not scope, (parent for parent, _ in self.parents(node))))

    def statement(self, node: ast.AST) -> ast.stmt:
        """Returns the innermost statement that a node is, or is part of."""
        return next(each for each in (node, *(each for each, _ in self.parents(node))) if isinstance(each, ast.stmt))

    def loops(self, node: ast.AST) -> list[ast.AST]:
        """Returns the loops around a node within its scope, innermost first."""
        return [each for each in self.ancestors(node) if isinstance(each, Loop)]

    def branches(self, node: ast.AST) -> dict[ast.AST, str]:
        """Returns each `if`, `case` or `except` that leads to a node, with the branch taken."""
        return {
            parent: field
            for parent, field in self.parents(node)
            if (isinstance(parent, ast.If | ast.IfExp) and field != "test")
            or (isinstance(parent, ast.match_case | ast.ExceptHandler))
        }

    def are_exclusive(self, one: ast.AST, other: ast.AST) -> bool:
        """Whether two nodes lie on opposite sides of a condition, which may be written out twice."""
        ways = {self._condition(choice): way for choice, way in self.branches(one).items()}
        theirs = {self._condition(choice): way for choice, way in self.branches(other).items()}
        if any(ways.get(condition, way) != way for condition, way in theirs.items()):
            return True
        holding = {condition for condition, way in (ways | theirs).items() if way == "body"}
        return any(conditions <= holding for conditions in self._exclusive_conditions)

    @cached_property
    def _exclusive_conditions(self) -> list[set[str]]:
        """The sets of conditions that cannot hold together, after `if a and b: raise`."""
        guards = (node.test for node in self.nodes if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise))
        joint = (test for test in guards if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And))
        return [set(map(dotted, test.values)) for test in joint]

    def always_runs_before(self, one: ast.AST, other: ast.AST) -> bool:
        return precedes(one, other) and self.branches(one).items() <= self.branches(other).items()

    def may_run_before(self, one: ast.AST, other: ast.AST) -> bool:
        return precedes(one, other) and not self.are_exclusive(one, other)

    def _condition(self, choice: ast.AST) -> object:
        """Returns a key for a condition: the name that it tests, so that two `if flag:` match, or else the node."""
        name = dotted(choice.test) if isinstance(choice, ast.If | ast.IfExp) else ""
        return name or choice


def precedes(one: ast.AST, other: ast.AST) -> bool:
    """Whether one node ends before the other does. So arguments come before their call, and a value before its name."""
    return _end(one) < _end(other)


def _end(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)


def dotted(node: ast.AST | None) -> str:
    """Returns the text of a name such as `a.b.c`; empty for any other kind of expression."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else ""


def callee(call: ast.Call) -> str:
    """Returns the last part of the called name: `step` for `optimizer.step()`."""
    return call.func.attr if isinstance(call.func, ast.Attribute) else dotted(call.func)


def receiver(call: ast.Call) -> ast.expr | None:
    """Returns the object that a method is called on: `optimizer` for `optimizer.step()`."""
    return call.func.value if isinstance(call.func, ast.Attribute) else None


def argument(call: ast.Call, place: int | None, name: str) -> ast.expr | None:
    """Returns a call's argument, given at the position `place` or by the keyword `name`; None if it cannot be found."""
    if place is not None and place < len(call.args):
        return None if any(isinstance(each, ast.Starred) for each in call.args[: place + 1]) else call.args[place]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def names_in(node: ast.AST) -> set[str]:
    """Returns every dotted name within a node."""
    return set(filter(None, map(dotted, ast.walk(node))))
