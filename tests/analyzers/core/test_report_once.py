import pytest

from tfdebug.analyzers.core.report import Facts, Finding
from tfdebug.analyzers.core.report_once import ReportOnce, places_in_run, places_in_session
from tfdebug.analyzers.core.rule import RunTraits


def finding(severity="warning", tensors=(), **facts):
    evidence = Facts(**facts).as_evidence()
    return Finding(rule="r", severity=severity, message="", advice="", tensors=list(tensors), evidence=evidence)


@pytest.mark.parametrize(
    ("recurs", "key"), [("by step", "steps"), ("by checkpoint", "checkpoints"), ("by block", "blocks"), (None, "steps")]
)
def test_a_watch_repeats_a_rule_only_for_a_new_place_or_severity(recurs, key):
    once = ReportOnce()
    findings = [finding(**{key: [1]}), finding(**{key: [1]}), finding(**{key: [1, 2]}), finding("error", **{key: [1]})]
    are_new = [once.is_new_finding("run", each, places_in_run(each, RunTraits(recurs=recurs))) for each in findings]
    assert are_new == [True, False, recurs is not None, True]


def test_a_session_repeats_a_rule_for_a_new_tensor_step_or_command():
    once = ReportOnce()
    findings = [
        finding(tensors="ab"),
        finding(tensors="b"),
        finding(tensors="bc"),
        finding(steps=[1]),
        finding(steps=[1]),
    ]
    are_new = [once.is_new_finding("inspect", each, places_in_session(each)) for each in findings]
    assert are_new == [True, False, True, True, False]
    assert once.is_new_finding("compare", findings[0], places_in_session(findings[0]))
