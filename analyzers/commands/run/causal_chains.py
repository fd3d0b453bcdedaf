"""Orders a run's findings as chains of causes: each begins with what came first, and goes on with what followed.

The files show only order. So a finding follows another if that could have led to it, and the steps agree. What could
lead to what comes from the rules' `RunTraits`.
"""

import math
from collections.abc import Sequence

from tfdebug.analyzers.commands.run.ending.report import CRASHED
from tfdebug.analyzers.commands.run.rule_traits import start_step, traits_of
from tfdebug.analyzers.core.report import SEVERITY_RANK, Finding
from tfdebug.analyzers.core.rule import Link, Stage

Chain = list[Finding]

SOON = 0.05
"""The share of the run's steps that counts as soon. A loss answers a shock within a few logged points."""

_AFTER_SHOCK: dict[Stage, Link] = {
    Stage.CAUSE: "soon after",
    Stage.INSTABILITY: "soon after",
    Stage.FAILURE: "any time after",
}
_IMPLIED_LINKS: dict[Stage, dict[Stage, Link]] = {
    Stage.INSTABILITY: _AFTER_SHOCK,
    Stage.FAILURE: _AFTER_SHOCK,
    Stage.CONSEQUENCE: {Stage.FAILURE: "any time after"},
}
"""For each stage, the stages that explain it although no rule says so."""


def order_by_cause(findings: Sequence[Finding], steps: int, logging_interval: float) -> list[Finding]:
    """Returns the findings chain by chain, the most severe first. Sets `follows` on each that continues a chain."""
    window = max(SOON * steps, 2 * logging_interval)
    chains: list[Chain] = []
    for finding in sorted((f for f in findings if not f.suppressed), key=_causes_first):
        if chain := _chain_leading_to(finding, chains, window):
            chain.append(finding)
        else:
            chains.append([finding])
    ordered = []
    for first, *rest in sorted(_join_chains(chains, window), key=_most_severe_first):
        for finding in rest:
            finding.follows = first.rule
        ordered += [first, *sorted(rest, key=_causes_first)]
    return ordered + [finding for finding in findings if finding.suppressed]


def _join_chains(chains: list[Chain], window: float) -> list[Chain]:
    """Appends each chain to an earlier one that explains its first finding.

    What often leads to a failure may also come after it, as do gradients that explode long after a divergence.
    """
    joined: list[Chain] = []
    for chain in sorted(chains, key=lambda chain: _step(chain[0], math.inf)):
        if earlier := _chain_leading_to(chain[0], joined, window):
            earlier.extend(chain)
        else:
            joined.append(chain)
    return joined


def _chain_leading_to(finding: Finding, chains: list[Chain], window: float) -> Chain | None:
    """Returns the first chain that explains a finding. A note can continue a chain, but cannot start one."""
    for chain in chains:
        if chain[0].severity != "info" and any(_explains(cause, finding, window) for cause in chain):
            return chain
    return None


def _step(finding: Finding, otherwise: float) -> float:
    return otherwise if finding.step is None else finding.step


def _causes_first(finding: Finding) -> tuple[int, float, float]:
    """Sort key: causes first, then failures, then their side effects."""
    traits = traits_of(finding.rule)
    return traits.stage.value, traits.order, _step(finding, math.inf)


def _most_severe_first(chain: Chain) -> tuple[int, float]:
    """Sort key: by a chain's most severe finding, and then by the step of its first."""
    return -max(SEVERITY_RANK[finding.severity] for finding in chain), _step(chain[0], -math.inf)


def _explains(cause: Finding, effect: Finding, window: float) -> bool:
    """Returns whether one finding could have led to another, and their steps, tensors or checkpoints agree."""
    cause_stage = traits_of(cause.rule).stage
    if effect.rule == CRASHED and effect.facts.diverged_at is None:  # its kind or its step rules that out
        return False
    traits = traits_of(effect.rule)
    links = (
        traits.follows.get(cause.rule),
        traits.follows.get(cause_stage),
        _IMPLIED_LINKS.get(traits.stage, {}).get(cause_stage),
    )
    return any(_are_linked(cause, effect, link, window) for link in links if link)


def _are_linked(cause: Finding, effect: Finding, link: Link, window: float) -> bool:
    if link == "same tensors":
        return not set(cause.tensors).isdisjoint(effect.tensors)
    if link == "same checkpoint":
        return not set(cause.facts.checkpoints or ()).isdisjoint(effect.facts.checkpoints or ())
    cause_began = start_step(cause)
    effect_began = start_step(effect)
    if cause.step is None or cause_began is None or effect_began is None or effect.rule == cause.rule:
        return False
    if link == "soon after":
        return -window / 2 <= effect_began - cause.step <= window
    return effect_began >= cause_began
