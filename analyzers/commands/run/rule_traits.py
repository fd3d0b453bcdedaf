"""What `run` knows of rules: the traits that they declare, and the few that it treats by name."""

from collections.abc import Iterable
from functools import cache
from typing import Final

from msgspec import structs

from tfdebug.analyzers.core.command import command_named
from tfdebug.analyzers.core.report import Finding
from tfdebug.analyzers.core.rule import RunTraits, Stage

JOINED_COMMANDS = ("inspect", "compare", "gradients", "optimizer", "dynamics", "run")
"""The commands whose findings can appear in a run's report."""

DAMAGED_FILE: Final = "damaged-file"
GRADIENT_SPIKE: Final = "gradient-spike"
LOGIT_GROWTH: Final = "logit-growth"
NO_GRADIENT: Final = "no-gradient"
NOT_LEARNING: Final = "not-learning"
NON_FINITE: Final = "non-finite"
OPTIMIZER_RESET: Final = "optimizer-reset"
OVERFITTING: Final = "overfitting"
PLATEAU: Final = "plateau"
REGRESSION: Final = "regression"
REINITIALIZED: Final = "reinitialized"
RUNS_PART: Final = "runs-part"
STALE_EMA: Final = "stale-ema"
UNCHANGED_TENSORS: Final = "unchanged-tensors"
UNRELATED_MODELS: Final = "unrelated-models"


@cache
def traits_of(rule_name: str) -> RunTraits:
    """Returns all that the rules of this name declare, in whichever commands they are."""
    rules = (rule for command in JOINED_COMMANDS for rule in command_named(command).rules if rule.name == rule_name)
    defaults = structs.asdict(RunTraits())
    declared = {
        key: value for rule in rules for key, value in structs.asdict(rule.in_run).items() if value != defaults[key]
    }
    return RunTraits(**declared)


def start_step(finding: Finding) -> int | None:
    """Returns the step at which a finding's fault began: for a NaN, that of the climb in the loss that led to it."""
    diverged_at = finding.facts.diverged_at
    return finding.step if diverged_at is None else diverged_at


def failure_onset(finding: Finding) -> int | None:
    """Returns the step from which the training was lost, if a finding of the log shows that it never recovered."""
    if traits_of(finding.rule).stage is not Stage.FAILURE:
        return None
    facts = finding.facts
    if facts.lasts is False or facts.in_evaluation or facts.in_other_metric:
        return None
    return facts.lasts_from if facts.diverged_at is None and facts.lasts_from is not None else start_step(finding)


def first_failure_onset(findings: Iterable[Finding]) -> int | None:
    """Returns the earliest `failure_onset` among findings of the log."""
    return min((step for step in map(failure_onset, findings) if step is not None), default=None)
