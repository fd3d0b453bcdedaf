"""Every command's rules and report type, for what must know them all: policies, saved reports and the docs.

Importing this imports every analyzer, so a command does it only when it has to.
"""

import difflib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Union

from tfdebug.analyzers.core.command import all_commands
from tfdebug.analyzers.core.gate import POLICY_RULES
from tfdebug.analyzers.core.report import Report
from tfdebug.analyzers.core.rule import Rule

if TYPE_CHECKING:
    AnyReport = Report
else:
    AnyReport = Union[tuple(command.report_type for command in all_commands())]  # noqa: UP007 - built from a tuple

RULES_BY_COMMAND: dict[str, Sequence[Rule[Any]]] = {
    **{command.name: command.rules for command in all_commands()},
    "every command": POLICY_RULES,
}


def rule_names() -> list[str]:
    return list(dict.fromkeys(rule.name for rules in RULES_BY_COMMAND.values() for rule in rules))


def rules_named(name: str) -> dict[Rule[Any], list[str]]:
    """Returns the rules of this name, each with its commands. Commands may share one, or each have their own."""
    found: dict[Rule[Any], list[str]] = {}
    for command, rules in RULES_BY_COMMAND.items():
        for rule in rules:
            if rule.name == name:
                found.setdefault(rule, []).append(command)
    return found


def unknown(kind: str, word: str, known: Iterable[str]) -> str:
    """Returns the message for a misspelt name, with the nearest known one."""
    (nearest,) = difflib.get_close_matches(word, list(known), n=1, cutoff=0)
    return f"unknown {kind} {word!r}; the nearest is {nearest!r}"
