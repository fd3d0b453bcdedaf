"""What a rule is: one function from a subject to hits, whose docstring and signature document it.

    @rule("warning", unless=["non-finite"])
    def too_wide(model: Model, *, ratio: Annotated[float, "Why this value."] = 50) -> Iterator[Hit]:
        '''What it finds, in a line.

        How it decides, and why that matters.

        Remedy: what to do.
        '''

The function's name is the rule's. Its keyword parameters are its thresholds, which a policy file can set.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar, get_args

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Severity

Subject = TypeVar("Subject")


class Hit(Struct, kw_only=True):
    """One thing that a rule saw. Hits with one cause become one finding, once waivers have had their say."""

    message: str
    advice: str
    tensors: Sequence[str] = ()
    files: Sequence[str] = ()
    line: int | None = None
    severity: Severity | None = None
    """If not the rule's first."""
    step: int | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    plural: str | None = None
    """Follows a count of tensors, as in "tensors are all zeros". Hits that share it and their advice merge."""


class Skip(Struct):
    """Yielded in place of hits by a rule that lacks its input."""

    reason: str


class Threshold(Struct):
    name: str
    default: float
    reason: str


Check = Callable[..., Iterable[Hit | Skip]]


class Rule(Struct, Generic[Subject], frozen=True, eq=False):
    name: str
    severities: tuple[Severity, ...]
    check: Check
    needs: Sequence[Callable[[Subject], str | None]] = ()
    """Each returns the reason to skip the rule, or None."""
    unless: Sequence[str] = ()
    """Earlier rules whose fault would trip this one too; their tensors are not reported again."""

    @property
    def documentation(self) -> list[str]:
        """The docstring's paragraphs, each on one line."""
        return [" ".join(part.split()) for part in (inspect.getdoc(self.check) or "").split("\n\n")]

    @property
    def thresholds(self) -> list[Threshold]:
        return [
            Threshold(name.replace("_", "-"), default, get_args(self.check.__annotations__[name])[1])
            for name, default in (self.check.__kwdefaults__ or {}).items()
        ]


def rule(
    *severities: Severity, needs: Sequence[Callable[[Any], str | None]] = (), unless: Sequence[str] = ()
) -> Callable[[Check], Rule[Any]]:
    return lambda check: Rule(check.__name__.replace("_", "-"), severities, check, needs, unless)
