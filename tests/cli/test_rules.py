import pytest

from tfdebug.analyzers.core.catalogue import rule_names, rules_named

from support import ROOT, cli


def test_the_reference_is_up_to_date():
    assert cli("rules", "--format", "markdown").out == (ROOT / "docs/rules.md").read_text(), "run `make generate`"


@pytest.mark.parametrize("name", rule_names())
def test_every_rule_says_what_why_and_the_remedy(name):
    for rule in rules_named(name):
        paragraphs = rule.documentation
        if rule.fix:
            assert paragraphs.pop().startswith("Fix: ")
        what, why, *_, remedy = [*paragraphs[:2], *paragraphs]
        assert what.endswith(".")
        assert why != remedy
        assert remedy.startswith("Remedy: ")
    assert name in cli("rules").out
    assert "Remedy" in cli("rules", name).out


def test_the_list_marks_the_rules_that_have_a_fix():
    lines = {line.split()[0]: line for line in cli("rules").out.splitlines() if line[:1].strip()}
    assert "  yes  " in lines["wrapper-prefix"]
    assert "  --from  " in lines["missing-tensor"]
    assert "  yes  " not in lines["dead-adapter"]


def test_an_unknown_rule_gets_the_nearest():
    outcome = cli("rules", "zero-tensors")
    assert outcome.code == 2
    assert "'zero-tensor'" in outcome.err


def test_the_list_fits_a_narrow_terminal_and_cuts_no_word(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    out = cli("rules").out
    assert max(map(len, out.splitlines())) <= 80
    assert "…" not in out
