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
    """The message names the limit."""


class Tree:
    def __init__(self, module: ast.Module) -> None:
        self.module = module
        self.nodes: list[ast.AST] = []
        """In the order of the source."""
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
                        self._places[child], self._scopes[child] = (node, field), scope
                        pending.append((child, depth + 1))

    def scope(self, node: ast.AST) -> ast.AST:
        """The function around it, or the module."""
        return self._scopes[node]

    def holders(self, node: ast.AST) -> Iterator[tuple[ast.AST, str]]:
        """From its parent up to the module, each with the field that leads down to the node."""
        while place := self._places.get(node):
            yield place
            node = place[0]

    def holds(self, outer: ast.AST, node: ast.AST) -> bool:
        return any(holder is outer for holder, _ in self.holders(node))

    def ancestors(self, node: ast.AST) -> list[ast.AST]:
        """Within its scope, innermost first."""
        scope = self.scope(node)
        return list(takewhile(lambda each: each is not scope, (holder for holder, _ in self.holders(node))))

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(each for each in (node, *(each for each, _ in self.holders(node))) if isinstance(each, ast.stmt))

    def loops(self, node: ast.AST) -> list[ast.AST]:
        """Innermost first."""
        return [each for each in self.ancestors(node) if isinstance(each, Loop)]

    def branches(self, node: ast.AST) -> dict[ast.AST, str]:
        """Each choice that leads to it, with the way taken."""
        return {
            holder: field
            for holder, field in self.holders(node)
            if (isinstance(holder, ast.If | ast.IfExp) and field != "test")
            or (isinstance(holder, ast.match_case | ast.ExceptHandler))
        }

    def are_exclusive(self, one: ast.AST, other: ast.AST) -> bool:
        """Whether they lie on opposite sides of a condition, which may be written out twice."""
        ways = {self._condition(choice): way for choice, way in self.branches(one).items()}
        theirs = {self._condition(choice): way for choice, way in self.branches(other).items()}
        if any(ways.get(condition, way) != way for condition, way in theirs.items()):
            return True
        holding = {condition for condition, way in (ways | theirs).items() if way == "body"}
        return any(conditions <= holding for conditions in self._refused)

    @cached_property
    def _refused(self) -> list[set[str]]:
        """The conditions that cannot hold together, after `if a and b: raise`."""
        guards = (node.test for node in self.nodes if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise))
        joint = (test for test in guards if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And))
        return [set(map(dotted, test.values)) for test in joint]

    def always_runs_before(self, one: ast.AST, other: ast.AST) -> bool:
        return precedes(one, other) and self.branches(one).items() <= self.branches(other).items()

    def may_run_before(self, one: ast.AST, other: ast.AST) -> bool:
        return precedes(one, other) and not self.are_exclusive(one, other)

    def _condition(self, choice: ast.AST) -> object:
        return (isinstance(choice, ast.If | ast.IfExp) and dotted(choice.test)) or choice


def precedes(one: ast.AST, other: ast.AST) -> bool:
    """Whether one ends before the other does. So arguments come before their call, and a value before its name."""
    return _end(one) < _end(other)


def _end(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)


def dotted(node: ast.AST | None) -> str:
    """`a.b.c`, or nothing for any other kind of expression."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else ""


def callee(call: ast.Call) -> str:
    """The last part of the called name."""
    return call.func.attr if isinstance(call.func, ast.Attribute) else dotted(call.func)


def receiver(call: ast.Call) -> ast.expr | None:
    return call.func.value if isinstance(call.func, ast.Attribute) else None


def argument(call: ast.Call, place: int | None, name: str) -> ast.expr | None:
    if place is not None and place < len(call.args):
        return None if any(isinstance(each, ast.Starred) for each in call.args[: place + 1]) else call.args[place]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def names_in(node: ast.AST) -> set[str]:
    return set(filter(None, map(dotted, ast.walk(node))))
