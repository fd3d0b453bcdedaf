"""Runs rules under a policy, and settles a report's findings, verdict and exit code."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, cast

from msgspec import Struct, field, structs

from tfdebug.analyzers.core import exit_codes, globs
from tfdebug.analyzers.core.report import SEVERITY_RANK, Deduction, Finding, Policy, Report, Severity, Skipped, Waiver
from tfdebug.analyzers.core.rule import Hit, Rule, Skip, Subject, rule
from tfdebug.analyzers.core.wording import counted, listed, valid_text

Suppression = Literal["waiver", "baseline"] | None
Case = tuple[Iterable[Rule[Subject]], Subject]
"""Rules, and what they judge."""
OnFixable = Callable[[Finding, Sequence[Hit]], None]

_DEDUCTIONS = {"error": 60, "warning": 10}
"""The points that a finding takes off the health score.

One error takes the score under half, so that no number of sound tensors can dilute it.
"""


class Gate(Struct, frozen=True):
    """A policy and a baseline, which together turn rules' hits into a verdict."""

    policy: Policy = field(default_factory=Policy)
    accepted: Mapping[tuple[str, str], Severity] = field(default_factory=dict)
    """The baseline: for a rule and each of `names_of` a finding, the severity that was accepted."""
    on_fixable: OnFixable | None = None
    """Is called with each finding that is not suppressed, and those of its hits that carry a fix, if any do."""

    def judge(self, report: Report, rules: Iterable[Rule[Subject]], subject: Subject, *further: Case[Subject]) -> None:
        """Fills in the report's findings and all that follows from them. `further` subjects bring their own rules."""
        runner = _RuleRunner(self)
        for own_rules, own in ((rules, subject), *further):
            for each in own_rules:
                runner.run(each, own)
        for policy_rule in POLICY_RULES:
            runner.run(policy_rule, runner)
        report.findings = sorted(runner.findings, key=lambda f: (bool(f.suppressed), -SEVERITY_RANK[f.severity]))
        report.skipped += runner.skipped
        report.policy = self.policy
        set_verdict(report)


class _RuleRunner:
    """One report's pass through the rules."""

    def __init__(self, gate: Gate) -> None:
        self.policy = gate.policy
        self.findings: list[Finding] = []
        self.skipped: list[Skipped] = []
        self.used_waivers: set[Waiver] = set()
        self.reported: dict[str, set[str]] = {}
        """For each rule that ran in full, the tensors that it named."""
        self._accepted, self._on_fixable = gate.accepted, gate.on_fixable
        self._waivers = [(waiver, globs.matcher(waiver.tensors or ["*"])) for waiver in self.policy.waivers]

    def run(self, rule: Rule[Subject], subject: Subject) -> None:
        """Runs one rule, unless the policy or its needs rule it out, and turns its hits into findings."""
        if not self.policy.runs(rule.name):
            return
        if reason := next(filter(None, (need(subject) for need in rule.needs)), None):
            self.skipped.append(Skipped(rule.name, reason))
            return
        settings = dict(self.policy.rules.get(rule.name, {}))
        set_severity = cast(Severity | None, settings.pop("severity", None))
        own = {threshold.name for threshold in rule.thresholds}  # rules of several commands may share a name
        results = list(rule.check(subject, **{key.replace("-", "_"): v for key, v in settings.items() if key in own}))
        hits = [result for result in results if isinstance(result, Hit)]
        self.skipped += dict.fromkeys(Skipped(rule.name, r.reason) for r in results if isinstance(r, Skip))
        self.reported[rule.name] = {globs.stored_name(name) for hit in hits for name in hit.tensors}

        explained = set().union(*(self.reported.get(cause, ()) for cause in rule.unless))
        causes: dict[tuple[Severity, Suppression, object], list[Hit]] = defaultdict(list)
        for number, hit in enumerate(hits):
            if not hit.tensors or not explained.issuperset(map(globs.stored_name, hit.tensors)):
                severity = set_severity or hit.severity or rule.severities[0]
                for suppression, part in self._split(rule.name, severity, hit):
                    causes[severity, suppression, (hit.plural, hit.advice) if hit.plural else number].append(part)
        for (severity, suppression, _), same in causes.items():
            self.findings.append(finding := _merge(rule.name, severity, suppression, same))
            if self._on_fixable and not suppression and (fixable := [hit for hit in same if hit.fix]):
                self._on_fixable(finding, fixable)

    def _split(self, rule: str, severity: Severity, hit: Hit) -> Iterator[tuple[Suppression, Hit]]:
        """Splits a hit's tensors by what suppresses them."""
        if not self._waivers and not self._accepted:
            yield None, hit
            return
        parts: dict[Suppression, list[str]] = defaultdict(list)
        for name in names_of(hit):
            parts[self._suppression(rule, severity, name)].append(name)
        for suppression, names in parts.items():
            yield suppression, structs.replace(hit, tensors=names) if hit.tensors else hit

    def _suppression(self, rule: str, severity: Severity, name: str) -> Suppression:
        names = (name, globs.stored_name(name))
        if waivers := [each for each, matches in self._waivers if each.rule == rule and any(map(matches, names))]:
            self.used_waivers.update(waivers)
            return "waiver"
        accepted = self._accepted.get((rule, name))
        return "baseline" if accepted and SEVERITY_RANK[severity] <= SEVERITY_RANK[accepted] else None


def _merge(rule: str, severity: Severity, suppression: Suppression, hits: Sequence[Hit]) -> Finding:
    """Makes one finding of hits that have one cause."""
    first = hits[0]
    tensors = _distinct(hits, lambda hit: hit.tensors)
    message = f"{len(tensors):,} {first.plural}. For example, {first.message}" if len(hits) > 1 else first.message
    return Finding(
        rule=rule,
        severity=severity,
        tensors=tensors,
        step=first.step,
        files=_distinct(hits, lambda hit: hit.files),
        line=first.line,
        message=valid_text(message),
        advice=valid_text(first.advice),
        evidence=first.evidence | first.facts.as_evidence(),
        suppressed=suppression,
    )


def _distinct(hits: Sequence[Hit], items: Callable[[Hit], Sequence[str]]) -> list[str]:
    return [valid_text(item) for item in dict.fromkeys(item for hit in hits for item in items(hit))]


def names_of(found: Finding | Hit) -> Sequence[str]:
    """Returns the names that waivers and baselines know a finding by: its tensors, or in source code its file."""
    return found.tensors or (found.files if found.line else [""])


def set_verdict(report: Report) -> None:
    """Sets `complete` from what went unread, and then the verdict, the exit code and the score from the findings."""
    report.complete = not report.unread
    active, summary = report.active_findings, report.summary
    severities = [finding.severity for finding in active]
    if "error" in severities:
        report.verdict = "fail"
    elif not report.complete:
        report.verdict = "incomplete"
    else:
        report.verdict = "warn" if "warning" in severities else "pass"
    if any(report.fails_gate(finding) for finding in active):
        report.exit_code = exit_codes.FAILED
    elif report.complete or report.policy.allow_incomplete:
        report.exit_code = exit_codes.PASSED
    else:
        report.exit_code = exit_codes.COULD_NOT_JUDGE
    summary.deductions = [Deduction(f.rule, _DEDUCTIONS[f.severity]) for f in active if f.severity in _DEDUCTIONS]
    score = max(100 - sum(deduction.points for deduction in summary.deductions), 0)
    summary.health_score = None if report.verdict == "incomplete" else score


def count_findings(report: Report) -> str:
    """Returns a phrase such as `1 error and 2 warnings`."""
    severities = [finding.severity for finding in report.active_findings]
    counts = [
        counted(severities.count(severity), severity) for severity in ("error", "warning") if severity in severities
    ]
    return listed(counts) or no_problems(report.findings)


def no_problems(findings: Iterable[Finding]) -> str:
    """Returns the phrase for a report without errors or warnings, which must not deny those that were accepted."""
    has_accepted = any(finding.suppressed and finding.severity != "info" for finding in findings)
    return "no new errors or warnings" if has_accepted else "no errors or warnings"


@rule("info")
def unused_waiver(runner: _RuleRunner) -> Iterator[Hit]:
    """A waiver in the policy file matched no finding.

    A stale waiver would hide the fault if it came back, and a mistyped one hides nothing. Waivers for rules that did
    not run are left alone.

    Remedy: correct its patterns, or delete it.
    """
    for waiver in runner.policy.waivers:
        if waiver.rule in runner.reported and waiver not in runner.used_waivers:
            yield Hit(
                message=f"The waiver of {waiver.rule} for {listed(waiver.tensors) or 'all tensors'} matched nothing.",
                advice="Correct its patterns, or delete it so that it cannot hide a new fault.",
                files=[runner.policy.config] if runner.policy.config else [],
                evidence={"rule": waiver.rule, "reason": waiver.reason},
            )


@rule("info")
def policy_ignored(runner: _RuleRunner) -> Iterator[Hit]:
    """A policy file was passed over, because it lies within the folder being judged.

    A downloaded model must not be able to configure its own gate. `lint` is exempt, since source code is no
    download.

    Remedy: if the file is yours, name it with `--config`.
    """
    for path in runner.policy.passed_over:
        yield Hit(
            message=f"{path} was not used, because it lies in the folder being checked.",
            advice="If the file is yours, pass it with --config.",
            files=[path],
        )


POLICY_RULES = (unused_waiver, policy_ignored)
"""The rules on the policy itself. Every command runs these, after its own."""
