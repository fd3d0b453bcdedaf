"""What a rule is: one function from a subject to hits, whose docstring and signature document it.

    @rule("warning", unless=["non-finite"])
    def too_wide(model: Model, *, ratio: Annotated[float, "Why this value."] = 50) -> Iterator[Hit]:
        '''What it finds, in a line.

        How it decides, and why that matters.

        Remedy: what to do.
        '''

The function's name is the rule's. Its keyword parameters are its thresholds, which a policy file can set.
If its findings have a part in a training run's chain of causes, it says so with `in_run=RunTraits(...)`.
If `tfdebug fix` can mend them, it says so with `fix=`, and in a paragraph that starts with "Fix:"; its hits carry the
edits.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Annotated, Any, Generic, Literal, TypeVar, get_args, get_origin

from msgspec import Struct, field

from tfdebug.analyzers.core.fixes import Fix, FixKind
from tfdebug.analyzers.core.report import Facts, Finding, Severity

Subject = TypeVar("Subject")


class Hit(Struct, kw_only=True):
    """One thing that a rule saw. Hits with one cause become one finding, after waivers have been applied."""

    message: str
    advice: str
    tensors: Sequence[str] = ()
    files: Sequence[str] = ()
    line: int | None = None
    severity: Severity | None = None
    """The hit's severity, if that is not the rule's first."""
    step: int | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    facts: Facts = Facts()
    """The evidence that other code acts on. The gate adds it to `evidence`, where a key in both keeps its place."""
    plural: str | None = None
    """What follows a count of tensors, as in "tensors are all zeros". Hits that share it and their advice merge."""
    fix: Fix | None = None

    @classmethod
    def from_finding(cls, finding: Finding) -> "Hit":
        """Returns a hit that repeats a finding, for a command that passes on what another found."""
        return cls(
            message=finding.message,
            advice=finding.advice,
            tensors=finding.tensors,
            files=finding.files,
            line=finding.line,
            severity=finding.severity,
            step=finding.step,
            evidence=finding.evidence,
            facts=finding.facts,
        )


class Skip(Struct):
    """Yielded in place of hits by a rule that lacks its input."""

    reason: str


class Threshold(Struct):
    """A keyword parameter of a rule, which a policy file can set."""

    name: str
    default: float
    reason: str


class Stage(Enum):
    """A rule's part in a chain of causes. Chains are listed in this order."""

    CAUSE = auto()
    """A shock to the training, such as a jump in the rate. It explains an instability or a failure soon after."""
    BLOCKER = auto()
    """Something that keeps the weights from learning. It explains the rules that name this stage in `follows`."""
    INSTABILITY = auto()
    """A spike or the like. It explains another instability or a failure soon after."""
    FAILURE = auto()
    """The training is lost. It explains any later instability, failure or consequence.

    If the log shows it, and it lasts, no checkpoint from its step on is fit to resume from.
    """
    UNRELATED = auto()
    """No failure explains it. It is in a chain only through `follows`."""
    CONSEQUENCE = auto()
    """Something that a failure can leave behind."""


Link = Literal["soon after", "any time after", "same tensors", "same checkpoint"]
"""How a finding must lie to another, for that one to explain it."""


class RunTraits(Struct, frozen=True, kw_only=True):
    """What `run` does with a rule's findings: how it orders them, what it blames, and where it resumes.

    Rules of several commands that share a name share their traits, so only one of them sets each field.
    """

    stage: Stage = Stage.UNRELATED
    order: float = math.inf
    """The rule's place within its stage, lowest first. Rules without one come last, in the order of their steps."""
    follows: Mapping[str | Stage, Link] = {}
    """The rules or whole stages that explain this rule's findings, besides those that `stage` implies."""
    headline: str | None = None
    """The clause that opens a run's headline, if the finding comes first.

    It may hold `{at_step}`, which brings its own space, and `{checkpoints}`, with `{are}` to agree with it.
    """
    spoils: Literal["damaged", "faulty"] | None = None
    """The state that an error gives its checkpoint, even if every checkpoint has that error.

    Any other error makes a checkpoint faulty only if some checkpoint lacks it. `--ignore` does not excuse damage.
    """
    normal: Literal["at step 0", "early on"] | None = None
    """When a sound model shows it too. What is normal early on counts only if the last checkpoint still shows it."""
    recurs: Literal["by step", "by checkpoint", "by block"] | None = None
    """What makes a finding new to a watch that has already reported the rule."""
    is_provisional: bool = False
    """Whether a few more logged points could take a finding back, so that a watch waits for them."""
    is_undone_by_rollback: bool = False
    """Whether the advice should name the last good checkpoint before the finding's step."""
    shows_no_gradient: bool = False
    """Whether a run that never had a gradient is bound to show it, so that it adds nothing to `not-learning`."""
    is_structural: bool = False
    """For a rule of `compare`: whether what it finds is a fault between two checkpoints of one run."""


_NO_TRAITS = RunTraits()

Check = Callable[..., Iterable[Hit | Skip]]


class Rule(Struct, Generic[Subject], frozen=True, eq=False):
    """A check, with its name and what the gate needs to run it. `@rule` makes one."""

    name: str
    severities: tuple[Severity, ...]
    check: Check
    needs: Sequence[Callable[[Subject], str | None]] = ()
    """The rule's preconditions. Each returns the reason to skip the rule, or None."""
    unless: Sequence[str] = ()
    """Earlier rules whose fault would trip this one too; their tensors are not reported again."""
    in_run: RunTraits = _NO_TRAITS
    fix: FixKind | None = None
    """The kind of fix that its hits may carry; `safe` if they may carry both."""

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
    *severities: Severity,
    needs: Sequence[Callable[[Any], str | None]] = (),
    unless: Sequence[str] = (),
    in_run: RunTraits = _NO_TRAITS,
    fix: FixKind | None = None,
) -> Callable[[Check], Rule[Any]]:
    """Makes a `Rule` of a function. The first severity is that of a hit that states none."""

    def decorate(check: Check) -> Rule[Any]:
        for threshold in check.__kwdefaults__ or ():
            if get_origin(check.__annotations__.get(threshold)) is not Annotated:
                raise TypeError(f'{check.__name__}: {threshold} needs its reason, as Annotated[float, "Why."]')
        name = check.__name__.replace("_", "-")
        return Rule(name=name, severities=severities, check=check, needs=needs, unless=unless, in_run=in_run, fix=fix)

    return decorate
