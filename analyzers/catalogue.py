"""Every command's rules and report type, for what must know them all: policies, saved reports and the docs.

Importing this imports every analyzer, so a command does it only when it has to.
"""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

from tfdebug.analyzers.activations import rules as activations
from tfdebug.analyzers.activations.records import ActivationsReport
from tfdebug.analyzers.architecture import rules as architecture
from tfdebug.analyzers.architecture.records import ArchitectureReport
from tfdebug.analyzers.attention import rules as attention
from tfdebug.analyzers.attention.records import AttentionReport
from tfdebug.analyzers.browse import rules as browse
from tfdebug.analyzers.browse.records import BrowseReport
from tfdebug.analyzers.comparison import rules as comparison
from tfdebug.analyzers.comparison.records import CompareReport
from tfdebug.analyzers.dynamics import rules as dynamics
from tfdebug.analyzers.dynamics.records import DynamicsReport
from tfdebug.analyzers.energy import rules as energy
from tfdebug.analyzers.energy.records import EnergyReport
from tfdebug.analyzers.gate import POLICY_RULES
from tfdebug.analyzers.gradients import rules as gradients
from tfdebug.analyzers.gradients.records import GradientsReport
from tfdebug.analyzers.graph import rules as graph
from tfdebug.analyzers.graph.records import GraphReport
from tfdebug.analyzers.lint import rules as lint
from tfdebug.analyzers.lint.records import LintReport
from tfdebug.analyzers.memory import rules as memory
from tfdebug.analyzers.memory.records import MemoryReport
from tfdebug.analyzers.optimizer import rules as optimizer
from tfdebug.analyzers.optimizer.records import OptimizerReport
from tfdebug.analyzers.profile import rules as profile
from tfdebug.analyzers.profile.records import ProfileReport
from tfdebug.analyzers.ranks import rules as ranks
from tfdebug.analyzers.ranks.records import RanksReport
from tfdebug.analyzers.rule import Rule
from tfdebug.analyzers.run import rules as run
from tfdebug.analyzers.run.records import RunReport
from tfdebug.analyzers.saliency import rules as saliency
from tfdebug.analyzers.saliency.records import SaliencyReport
from tfdebug.analyzers.spectrum import rules as spectrum
from tfdebug.analyzers.spectrum.records import SpectrumReport
from tfdebug.analyzers.weights import rules as weights
from tfdebug.analyzers.weights.records import InspectReport

AnyReport = (
    InspectReport
    | CompareReport
    | GradientsReport
    | OptimizerReport
    | DynamicsReport
    | RunReport
    | ArchitectureReport
    | SpectrumReport
    | AttentionReport
    | SaliencyReport
    | ActivationsReport
    | GraphReport
    | RanksReport
    | ProfileReport
    | MemoryReport
    | EnergyReport
    | LintReport
    | BrowseReport
)

RULES_BY_COMMAND: dict[str, Sequence[Rule[Any]]] = {
    "inspect": weights.RULES,
    "compare": comparison.RULES,
    "gradients": gradients.RULES,
    "optimizer": optimizer.RULES,
    "dynamics": dynamics.RULES,
    "run": run.RULES,
    "architecture": architecture.RULES,
    "spectrum": spectrum.RULES,
    "attention": attention.RULES,
    "saliency": saliency.RULES,
    "ranks": ranks.RULES,
    "graph": graph.RULES,
    "activations": activations.RULES,
    "profile": profile.RULES,
    "memory": memory.RULES,
    "energy": energy.RULES,
    "lint": lint.RULES,
    "browse": browse.RULES,
    "every command": POLICY_RULES,
}


def rule_names() -> list[str]:
    return list(dict.fromkeys(rule.name for rules in RULES_BY_COMMAND.values() for rule in rules))


def rules_named(name: str) -> dict[Rule[Any], list[str]]:
    """Commands may share a rule, or have rules of their own under one name. Each comes with its commands."""
    found: dict[Rule[Any], list[str]] = {}
    for command, rules in RULES_BY_COMMAND.items():
        for rule in rules:
            if rule.name == name:
                found.setdefault(rule, []).append(command)
    return found


def unknown(kind: str, word: str, known: Iterable[str]) -> str:
    """The message for a misspelt name, with the nearest known one."""
    (nearest,) = difflib.get_close_matches(word, list(known), n=1, cutoff=0)
    return f"unknown {kind} {word!r}; the nearest is {nearest!r}"
