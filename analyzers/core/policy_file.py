"""Reads and checks a policy file. Anything unknown is an error, since a typo must not open the gate."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field, structs

from tfdebug.analyzers.core.catalogue import rule_names, rules_named, unknown
from tfdebug.analyzers.core.options import FailOn
from tfdebug.analyzers.core.policy_search import read_toml, tfdebug_table
from tfdebug.analyzers.core.report import SEVERITY_RANK, Policy, Waiver
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.errors import TfdebugError


class _PolicyFile(Struct, rename="kebab"):
    fail_on: FailOn = "error"
    allow_incomplete: bool = False
    load: bool = False
    select: Annotated[tuple[str, ...], Meta(min_length=1)] = ()
    ignore: tuple[str, ...] = ()
    rules: dict[str, dict[str, Any]] = field(default_factory=dict)
    waivers: tuple[Waiver, ...] = ()


def read_policy(path: Path, defaults: Policy) -> Policy:
    document = read_toml(path)
    table = tfdebug_table(document)
    if table is None and path.name == "pyproject.toml":
        raise TfdebugError(f"{path}: has no [tool.tfdebug] table")
    table = document if table is None else table
    if isinstance(table, dict):
        _check_keys(f"{path}", table, _PolicyFile.__struct_encode_fields__)
        for waiver in table["waivers"] if isinstance(table.get("waivers"), list) else ():
            _check_keys(f"{path}: in a waiver", waiver if isinstance(waiver, dict) else (), Waiver.__struct_fields__)
    try:
        settings = msgspec.convert(table, _PolicyFile)
    except msgspec.ValidationError as error:
        raise TfdebugError(f"{path}: {error}".replace("`$.", "`")) from error
    waived = [waiver.rule for waiver in settings.waivers]
    check_rule_names(str(path), [*settings.select, *settings.ignore, *settings.rules, *waived])
    for name, values in settings.rules.items():
        _check_rule_settings(f"{path}: in [rules.{name}]", name, values)
    return structs.replace(defaults, config=valid_text(str(path)), **structs.asdict(settings))


def check_rule_names(where: str, names: Iterable[str]) -> None:
    for name in names:
        if name not in rule_names():
            raise TfdebugError(f"{where}: {unknown('rule', name, rule_names())}")


def _check_keys(where: str, keys: Iterable[str], known: tuple[str, ...]) -> None:
    for key in keys:
        if key not in known:
            raise TfdebugError(f"{where}: {unknown('key', key, known)}")


def _check_rule_settings(where: str, name: str, values: dict[str, Any]) -> None:
    thresholds = [threshold.name for rule in rules_named(name) for threshold in rule.thresholds]
    _check_keys(where, values, ("severity", *thresholds))
    for key, value in values.items():
        if key == "severity":
            if not isinstance(value, str) or value not in SEVERITY_RANK:
                raise TfdebugError(f"{where}: {unknown('severity', str(value), SEVERITY_RANK)}")
        elif type(value) not in (int, float) or not 0 < value < math.inf:
            raise TfdebugError(f"{where}: {key} must be a positive number, not {value!r}")
