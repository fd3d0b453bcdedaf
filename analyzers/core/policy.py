"""Builds a gate from flags, the policy file and a baseline."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import structs

from tfdebug.analyzers.core.gate import Gate, names_of
from tfdebug.analyzers.core.options import GateOptions
from tfdebug.analyzers.core.policy_search import find_policy_file
from tfdebug.analyzers.core.report import SEVERITY_RANK, Policy, Severity
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.types import PathLike


def build_gate(options: GateOptions, judged: Sequence[PathLike]) -> Gate:
    """Builds the gate. `judged` are the paths under examination, which may not bring a policy of their own."""
    path, passed_over = (Path(options.config), []) if options.config is not None else find_policy_file(judged)
    policy = Policy(passed_over=tuple(valid_text(str(each)) for each in passed_over))
    select, ignore = _split(options.select), _split(options.ignore)
    if path or select or ignore:
        from tfdebug.analyzers.core import policy_file  # imports every command's rules, so only when there is need

        policy_file.check_rule_names("--select", select)
        policy_file.check_rule_names("--ignore", ignore)
        policy = policy_file.read_policy(path, policy) if path else policy
    policy = structs.replace(
        policy,
        fail_on=options.fail_on or policy.fail_on,
        allow_incomplete=options.allow_incomplete or policy.allow_incomplete,
        select=select or policy.select,
        ignore=(*(name for name in policy.ignore if name not in (*select, *ignore)), *ignore),
        baseline=None if options.baseline is None else valid_text(options.baseline),
    )
    return Gate(policy, {} if options.baseline is None else _accepted_findings(options.baseline))


def _split(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(part.strip() for name in names for part in name.split(",") if part.strip()))


def _accepted_findings(baseline: PathLike) -> dict[tuple[str, str], Severity]:
    from tfdebug.analyzers.core.saved_reports import read_reports

    findings = [finding for report in read_reports(baseline) for finding in report.findings]
    findings.sort(key=lambda finding: SEVERITY_RANK[finding.severity])
    return {(finding.rule, name): finding.severity for finding in findings for name in names_of(finding)}
