"""Works out the sizes that a config gives, from the formulas of the table."""

import ast
import operator
import re
from collections.abc import Mapping, Sequence
from functools import cache

from tfdebug.analyzers.model.architectures.table import Formula

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}
_KEY = re.compile(r"[A-Za-z_][\w.]*")


class Sizes:
    """The sizes in one config. A key that it leaves out has no size, unless it follows from keys that it states."""

    def __init__(self, values: Mapping[str, object], fallbacks: Mapping[str, Sequence[Formula]]) -> None:
        """`values` are by dotted key."""
        self.values, self._fallbacks = values, fallbacks
        self._known: dict[Formula, int | None] = {"": None}

    def of(self, formula: Formula) -> int | None:
        if formula not in self._known:
            self._known[formula] = None  # two keys may each fall back on the other
            self._known[formula] = self._evaluate(_parsed(formula))
        return self._known[formula]

    def fit(self, formulas: Sequence[Formula], shape: Sequence[int]) -> bool:
        """Whether a shape agrees with every formula that has a size."""
        return len(formulas) == len(shape) and all(
            self.of(formula) in (None, size) for formula, size in zip(formulas, shape, strict=True)
        )

    def replacing(self, key: str, size: int) -> "Sizes":
        return Sizes({**self.values, key: size}, self._fallbacks)

    def keys_of(self, formula: Formula, _seen: frozenset[str] = frozenset()) -> list[str]:
        """Returns the stated keys that a formula's size rests on."""
        keys: list[str] = []
        for key in _KEY.findall(formula):
            if self.values.get(key) is not None:
                keys.append(key)
            elif key not in _seen:
                keys += self.keys_of(self._fallback(key), _seen | {key})
        return list(dict.fromkeys(keys))

    def _fallback(self, key: str) -> Formula:
        return next((each for each in self._fallbacks.get(key, ()) if self.of(each) is not None), "")

    def _evaluate(self, node: ast.expr) -> int | None:
        if isinstance(node, ast.BinOp):
            left, right = self._evaluate(node.left), self._evaluate(node.right)
            if left is None or right is None or (right == 0 and isinstance(node.op, ast.FloorDiv)):
                return None
            return int(_OPERATORS[type(node.op)](left, right))
        if (key := ast.unparse(node)).lstrip("-").isdecimal():
            return int(key)
        if (value := self.values.get(key)) is None:
            return self.of(self._fallback(key))
        return value if type(value) is int and 0 <= value < 2**31 else None


@cache
def _parsed(formula: Formula) -> ast.expr:
    return ast.parse(formula, mode="eval").body
