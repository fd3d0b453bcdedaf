"""Conditions on a tensor's figures, such as `rms > 2 and zeros == 0 in *.mlp.*`. They are parsed, and never run.

A comparison with an undefined figure is itself undefined, and so is its negation: neither holds.
"""

import difflib
import operator
import re
from collections.abc import Callable, Mapping

from msgspec import Struct

from tfdebug.analyzers.common.tensor_stats import Quantiles
from tfdebug.analyzers.compute.measure.pooling import MEASURES
from tfdebug.loaders.errors import TfdebugError

MAX_CHARACTERS = 1000
MAX_NESTING = 20

OWN_STATS = ("count", "nan", "inf", "zeros", *MEASURES, "skewness", "kurtosis", "entropy")
QUANTILES = Quantiles.__struct_fields__
CHANGE_STATS = ("changed", "relative_l2", "max_abs_diff", "cosine")
"""Since the checkpoint before."""
STATS = (*OWN_STATS, *QUANTILES, *CHANGE_STATS)

_COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_TOKEN = re.compile(rf"{_NUMBER.pattern}|\w+|[<>=!]=|\S")
_SCOPE = re.compile(r"\bin(?:\s|$)")

Figures = Mapping[str, float | None]
Truth = bool | None
Test = Callable[[Figures], Truth]


class Condition(Struct, frozen=True):
    text: str
    test: Test
    stats: tuple[str, ...]
    """Those that it names."""
    scope: str | None
    """What follows `in`."""

    @property
    def needs_change(self) -> bool:
        return any(figure in CHANGE_STATS for figure in self.stats)

    @property
    def globs(self) -> list[str]:
        """The scope is a glob, or whole parts of a name: `layers.2` is not within `layers.20`."""
        if self.scope is None:
            return []
        starts = (self.scope, f"*[./]{self.scope}")
        return [start + end for start in starts for end in ("", "[./]*")]


def parse_condition(text: str) -> Condition:
    if len(text) > MAX_CHARACTERS:
        raise TfdebugError(f"the condition has {len(text):,} characters, past the limit of {MAX_CHARACTERS:,}")
    expression, *scope = _SCOPE.split(text, maxsplit=1)
    parser = _Parser(text, _TOKEN.findall(expression))
    test = parser.whole()
    if scope and not scope[0].strip():
        raise parser.error("a tensor's name or a glob must follow `in`")
    return Condition(text.strip(), test, tuple(dict.fromkeys(parser.stats)), scope[0].strip() if scope else None)


class _Parser:
    """`not` binds tightest, then `and`, then `or`."""

    def __init__(self, text: str, tokens: list[str]) -> None:
        self._text, self._tokens = text, tokens[::-1]
        self.stats: list[str] = []

    def error(self, cause: str) -> TfdebugError:
        return TfdebugError(f"in the condition {self._text!r}, {cause}")

    def whole(self) -> Test:
        test = self._either(0)
        if self._tokens:
            raise self._expected("`and`, `or` or `in`")
        if not self.stats:
            raise self.error("no figure is named; try `nan > 0`")
        return test

    def _either(self, depth: int) -> Test:
        tests = [self._both(depth)]
        while self._take("or"):
            tests.append(self._both(depth))
        return _joined(tests, decisive=True)

    def _both(self, depth: int) -> Test:
        tests = [self._single(depth)]
        while self._take("and"):
            tests.append(self._single(depth))
        return _joined(tests, decisive=False)

    def _single(self, depth: int) -> Test:
        if depth > MAX_NESTING:
            raise self.error(f"brackets and `not` nest past the limit of {MAX_NESTING}")
        if self._take("not"):
            inner = self._single(depth + 1)
            return lambda stats: None if (truth := inner(stats)) is None else not truth
        if self._take("("):
            test = self._either(depth + 1)
            if not self._take(")"):
                raise self._expected("`)`")
            return test
        return self._comparison()

    def _comparison(self) -> Test:
        left = self._operand()
        if self._next not in _COMPARISONS:
            raise self._expected(f"one of {' '.join(_COMPARISONS)}")
        compare, right = _COMPARISONS[self._tokens.pop()], self._operand()
        return lambda stats: None if (a := left(stats)) is None or (b := right(stats)) is None else compare(a, b)

    def _operand(self) -> Callable[[Figures], float | None]:
        token = self._next
        if _NUMBER.fullmatch(token):
            value = float(self._tokens.pop())
            return lambda _: value
        if token in STATS:
            self.stats.append(self._tokens.pop())
            return operator.itemgetter(token)
        if token.isidentifier() and token not in ("and", "or", "not"):
            nearest = difflib.get_close_matches(token.lower(), STATS, n=1)
            hint = f"did you mean {nearest[0]}?" if nearest else f"they are {', '.join(STATS)}"
            raise self.error(f"{token!r} is not a figure; {hint}")
        raise self._expected("a figure or a number")

    @property
    def _next(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def _take(self, token: str) -> bool:
        return self._next == token and bool(self._tokens.pop())

    def _expected(self, what: str) -> TfdebugError:
        return self.error(f"expected {what} {f'at {self._next!r}' if self._tokens else 'at the end'}")


def _joined(tests: list[Test], *, decisive: bool) -> Test:
    """One true part settles an `or`, and one false part an `and`, even if another is undefined."""

    def joined(stats: Figures) -> Truth:
        truths = [test(stats) for test in tests]
        return decisive if decisive in truths else None if None in truths else not decisive

    return joined if len(tests) > 1 else tests[0]
