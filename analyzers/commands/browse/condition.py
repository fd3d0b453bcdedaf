"""Parses conditions on a tensor's statistics, such as `rms > 2 and zeros == 0 in *.mlp.*`.

They are never run as code. A comparison with an undefined statistic is itself undefined, and so is its negation:
neither holds.
"""

import difflib
import operator
import re
from collections.abc import Callable, Mapping

from msgspec import Struct

from tfdebug.analyzers.common.tensor_stats import Quantiles
from tfdebug.analyzers.compute.measure.pooled_stats import MEASURES
from tfdebug.loaders.errors import TfdebugError

MAX_CHARACTERS = 1000
MAX_NESTING = 20

OWN_STATS = ("count", "nan", "inf", "zeros", *MEASURES, "skewness", "kurtosis", "entropy")
QUANTILES = Quantiles.__struct_fields__
CHANGE_STATS = ("changed", "relative_l2", "max_abs_diff", "cosine")
"""The statistics of a tensor's change since the previous checkpoint."""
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

Stats = Mapping[str, float | None]
Truth = bool | None
"""The value of a condition: None if it is undefined."""
Predicate = Callable[[Stats], Truth]


class Condition(Struct, frozen=True):
    """A parsed condition."""

    text: str
    test: Predicate
    stats: tuple[str, ...]
    """The statistics that it names."""
    scope: str | None
    """The tensors that it applies to: the text after `in`."""

    @property
    def needs_change(self) -> bool:
        return any(stat in CHANGE_STATS for stat in self.stats)

    @property
    def globs(self) -> list[str]:
        """The globs that match the tensors in scope; empty if all are.

        The scope is a glob, or whole parts of a name: `layers.2` is not within `layers.20`.
        """
        if self.scope is None:
            return []
        starts = (self.scope, f"*[./]{self.scope}")
        return [start + end for start in starts for end in ("", "[./]*")]


def parse_condition(text: str) -> Condition:
    """Parses a condition, or raises `TfdebugError` with what is wrong in it."""
    if len(text) > MAX_CHARACTERS:
        raise TfdebugError(f"the condition has {len(text):,} characters, past the limit of {MAX_CHARACTERS:,}")
    expression, *after_in = _SCOPE.split(text, maxsplit=1)
    parser = _Parser(text, _TOKEN.findall(expression))
    test = parser.parse()
    scope = after_in[0].strip() if after_in else None
    if scope == "":
        raise parser.error("a tensor's name or a glob must follow `in`")
    return Condition(text=text.strip(), test=test, stats=tuple(dict.fromkeys(parser.stats)), scope=scope)


class _Parser:
    """A recursive-descent parser, in which `not` binds tightest, then `and`, then `or`."""

    def __init__(self, text: str, tokens: list[str]) -> None:
        self._text = text
        self._tokens = tokens[::-1]
        self.stats: list[str] = []

    def error(self, cause: str) -> TfdebugError:
        return TfdebugError(f"in the condition {self._text!r}, {cause}")

    def parse(self) -> Predicate:
        test = self._parse_or(0)
        if self._tokens:
            raise self._expected("`and`, `or` or `in`")
        if not self.stats:
            raise self.error("no statistic is named; try `nan > 0`")
        return test

    def _parse_or(self, depth: int) -> Predicate:
        tests = [self._parse_and(depth)]
        while self._take("or"):
            tests.append(self._parse_and(depth))
        return _joined(tests, decisive=True)

    def _parse_and(self, depth: int) -> Predicate:
        tests = [self._parse_not(depth)]
        while self._take("and"):
            tests.append(self._parse_not(depth))
        return _joined(tests, decisive=False)

    def _parse_not(self, depth: int) -> Predicate:
        if depth > MAX_NESTING:
            raise self.error(f"brackets and `not` nest past the limit of {MAX_NESTING}")
        if self._take("not"):
            return _negated(self._parse_not(depth + 1))
        if self._take("("):
            test = self._parse_or(depth + 1)
            if not self._take(")"):
                raise self._expected("`)`")
            return test
        return self._parse_comparison()

    def _parse_comparison(self) -> Predicate:
        left = self._parse_operand()
        if self._next not in _COMPARISONS:
            raise self._expected(f"one of {' '.join(_COMPARISONS)}")
        compare = _COMPARISONS[self._tokens.pop()]
        right = self._parse_operand()

        def test(stats: Stats) -> Truth:
            a, b = left(stats), right(stats)
            return None if a is None or b is None else compare(a, b)

        return test

    def _parse_operand(self) -> Callable[[Stats], float | None]:
        token = self._next
        if _NUMBER.fullmatch(token):
            value = float(self._tokens.pop())
            return lambda _: value
        if token in STATS:
            self.stats.append(self._tokens.pop())
            return operator.itemgetter(token)
        if token.isidentifier() and token not in ("and", "or", "not"):
            nearest = difflib.get_close_matches(token.lower(), STATS, n=1)
            hint = f"did you mean {nearest[0]}?" if nearest else f"the statistics are {', '.join(STATS)}"
            raise self.error(f"{token!r} is not a statistic; {hint}")
        raise self._expected("a statistic or a number")

    @property
    def _next(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def _take(self, token: str) -> bool:
        """Consumes the next token if it is this one, and returns whether it was."""
        if self._next != token:
            return False
        self._tokens.pop()
        return True

    def _expected(self, what: str) -> TfdebugError:
        where = f"at {self._next!r}" if self._tokens else "at the end"
        return self.error(f"expected {what} {where}")


def _negated(test: Predicate) -> Predicate:
    def negated(stats: Stats) -> Truth:
        truth = test(stats)
        return None if truth is None else not truth

    return negated


def _joined(tests: list[Predicate], *, decisive: bool) -> Predicate:
    """Joins tests by `or` if `decisive` is true, and else by `and`.

    One true part settles an `or`, and one false part an `and`, even if another is undefined.
    """

    def joined(stats: Stats) -> Truth:
        truths = [test(stats) for test in tests]
        if decisive in truths:
            return decisive
        return None if None in truths else not decisive

    return joined if len(tests) > 1 else tests[0]
