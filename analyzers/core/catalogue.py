"""Every command's rules and report type, for what must know them all: policies, saved reports and the docs.

Importing this imports every analyzer, so a command does it only when it has to.
"""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

from tfdebug.analyzers.commands.activations import rules as activations
from tfdebug.analyzers.commands.activations.report import ActivationsReport
from tfdebug.analyzers.commands.architecture import rules as architecture
from tfdebug.analyzers.commands.architecture.report import ArchitectureReport
from tfdebug.analyzers.commands.attention import rules as attention
from tfdebug.analyzers.commands.attention.report import AttentionReport
from tfdebug.analyzers.commands.browse import rules as browse
from tfdebug.analyzers.commands.browse.report import BrowseReport
from tfdebug.analyzers.commands.compare import rules as comparison
from tfdebug.analyzers.commands.compare.report import CompareReport
from tfdebug.analyzers.commands.dynamics import rules as dynamics
from tfdebug.analyzers.commands.dynamics.report import DynamicsReport
from tfdebug.analyzers.commands.energy import rules as energy
from tfdebug.analyzers.commands.energy.report import EnergyReport
from tfdebug.analyzers.commands.gradients import rules as gradients
from tfdebug.analyzers.commands.gradients.report import GradientsReport
from tfdebug.analyzers.commands.graph import rules as graph
from tfdebug.analyzers.commands.graph.report import GraphReport
from tfdebug.analyzers.commands.inspect import rules as weights
from tfdebug.analyzers.commands.inspect.report import InspectReport
from tfdebug.analyzers.commands.lint import rules as lint
from tfdebug.analyzers.commands.lint.report import LintReport
from tfdebug.analyzers.commands.memory import rules as memory
from tfdebug.analyzers.commands.memory.report import MemoryReport
from tfdebug.analyzers.commands.optimizer import rules as optimizer
from tfdebug.analyzers.commands.optimizer.report import OptimizerReport
from tfdebug.analyzers.commands.profile import rules as profile
from tfdebug.analyzers.commands.profile.report import ProfileReport
from tfdebug.analyzers.commands.ranks import rules as ranks
from tfdebug.analyzers.commands.ranks.report import RanksReport
from tfdebug.analyzers.commands.run import rules as run
from tfdebug.analyzers.commands.run.report import RunReport
from tfdebug.analyzers.commands.saliency import rules as saliency
from tfdebug.analyzers.commands.saliency.report import SaliencyReport
from tfdebug.analyzers.commands.spectrum import rules as spectrum
from tfdebug.analyzers.commands.spectrum.report import SpectrumReport
from tfdebug.analyzers.core.gate import POLICY_RULES
from tfdebug.analyzers.core.rule import Rule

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
