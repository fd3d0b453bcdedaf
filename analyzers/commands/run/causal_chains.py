"""Orders a run's findings as stories: each begins with what came first, and goes on with what followed it.

The files show only order. So a finding follows another if that could have led to it, and the steps agree.
"""

import math
from collections.abc import Collection, Sequence

from msgspec import Struct

from tfdebug.analyzers.core.report import SEVERITY_RANK, Finding

_SOON = 0.05
"""Of the run's steps. A loss answers a shock within a few logged points."""

_BREAKDOWN = ("gradient-spike", "exploding-gradients", "loss-spike", "divergence", "non-finite")
_AFTER_FAILURE = (
    *_BREAKDOWN,
    *("outlier-values", "scale-outlier", "zero-tensor", "zero-run", "negative-variance", "reinitialized"),
    *("invalid-optimizer-state", "epsilon-dominated", "lost-updates", "update-ratio", "weight-growth"),
    *("vanishing-gradients", "no-gradient", "unchanged-tensors", "stalled-weights"),
    *("overfitting", "plateau", "regression"),
)
_STALL_RULES = ("stalled-weights", "unchanged-tensors", "update-ratio", "lost-updates", "plateau", "regression")


class _Effects(Struct, frozen=True):
    soon: Collection[str] = ()
    later: Collection[str] = ()
    """At any later step."""
    alongside: Collection[str] = ()
    """At any step, on some of the same tensors."""
    within: Collection[str] = ()
    """In the same checkpoint."""


_EFFECTS = {
    "optimizer-reset": _Effects(soon=("lr-discontinuity", "optimizer-changed", "ema-reset", *_BREAKDOWN)),
    "lr-discontinuity": _Effects(soon=_BREAKDOWN, later=("update-ratio", "weight-growth", "regression")),
    "lr-zero": _Effects(later=_STALL_RULES),
    "no-gradient": _Effects(later=("stalled-weights", "plateau"), alongside=("unchanged-tensors",)),
    "vanishing-gradients": _Effects(alongside=("unchanged-tensors", "epsilon-dominated")),
    "lost-updates": _Effects(alongside=("untrained-norms", "unchanged-tensors")),
    "gradient-spike": _Effects(soon=_BREAKDOWN),
    "exploding-gradients": _Effects(soon=_BREAKDOWN, later=("divergence", "non-finite")),
    "loss-spike": _Effects(soon=_BREAKDOWN),
    "divergence": _Effects(later=_AFTER_FAILURE),
    "non-finite": _Effects(later=_AFTER_FAILURE),
    "unchanged-tensors": _Effects(alongside=("untrained-norms",)),
    "damaged-file": _Effects(within=("damaged-file", "missing-shard", "index-mismatch")),
    "dead-adapter": _Effects(within=("invalid-optimizer-state", "missing-tensor")),
}
"""In the order in which one leads to another."""
_PLACES = {rule: place for place, rule in enumerate(_EFFECTS)}


def order_by_cause(findings: Sequence[Finding], steps: int, logging_interval: float) -> list[Finding]:
    """The gravest story comes first. Sets `follows` on each finding that continues one."""
    window = max(_SOON * steps, 2 * logging_interval)
    chains: list[list[Finding]] = []
    for finding in sorted((f for f in findings if not f.suppressed), key=_place):
        if chain := _chain_leading_to(finding, chains, window):
            chain.append(finding)
        else:
            chains.append([finding])
    chains = _joined(chains, window)
    for first, *rest in chains:
        for finding in rest:
            finding.follows = first.rule
    chains.sort(key=lambda chain: (-max(SEVERITY_RANK[f.severity] for f in chain), _step(chain[0], -math.inf)))
    chains = [[first, *sorted(rest, key=_place)] for first, *rest in chains]
    return [finding for chain in chains for finding in chain] + [f for f in findings if f.suppressed]


def _joined(chains: list[list[Finding]], window: float) -> list[list[Finding]]:
    """What often leads to a failure may also come in its wake, as do gradients that explode long after a divergence."""
    joined: list[list[Finding]] = []
    for chain in sorted(chains, key=lambda chain: _step(chain[0], math.inf)):
        if earlier := _chain_leading_to(chain[0], joined, window):
            earlier.extend(chain)
        else:
            joined.append(chain)
    return joined


def _chain_leading_to(finding: Finding, chains: list[list[Finding]], window: float) -> list[Finding] | None:
    told = (chain for chain in chains if chain[0].severity != "info")  # a note continues a story, and starts none
    return next((chain for chain in told if any(_leads(cause, finding, window) for cause in chain)), None)


def _step(finding: Finding, otherwise: float) -> float:
    return otherwise if finding.step is None else finding.step


def _place(finding: Finding) -> tuple[float, float]:
    """What a failure can leave behind is placed after it, so that it is there to be followed."""
    is_wreckage = finding.rule in _AFTER_FAILURE and finding.rule not in _BREAKDOWN and finding.rule != "no-gradient"
    place = _PLACES.get(finding.rule, len(_PLACES))
    return place + len(_PLACES) * is_wreckage, _step(finding, math.inf)


def _leads(cause: Finding, effect: Finding, window: float) -> bool:
    effects = _EFFECTS.get(cause.rule, _Effects())
    if effect.rule in effects.alongside and not set(cause.tensors).isdisjoint(effect.tensors):
        return True
    if effect.rule in effects.within:
        return not set(cause.evidence.get("checkpoints", ())).isdisjoint(effect.evidence.get("checkpoints", ()))
    if cause.step is None or effect.rule == cause.rule:
        return False
    began = effect.evidence.get("diverged_at", effect.step)
    if began is None:
        return False
    if effect.rule in effects.soon and -window / 2 <= began - cause.step <= window:
        return True
    return effect.rule in effects.later and began >= cause.evidence.get("diverged_at", cause.step)
