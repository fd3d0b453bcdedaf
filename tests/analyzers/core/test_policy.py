"""Every setting of the gate changes a result."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tfdebug

from support import FIXTURES, cli, decoder, note, problems, save

UP = "model.layers.{}.mlp.up_proj.weight".format


@pytest.fixture
def model():
    """With one error (block 1 is too large) and one warning (block 4 is too small)."""
    tensors = decoder()
    tensors[UP(1)] *= 1000
    tensors[UP(4)] /= 1000
    return tensors


@pytest.fixture
def warned(model):
    return model | {UP(1): model[UP(1)] / 1000}


def with_policy(source, text, **options):
    Path("tfdebug.toml").write_text(text)
    return tfdebug.inspect(source, **options)


def test_fail_on(model, warned):
    assert [tfdebug.inspect(model, fail_on=level).exit_code for level in (None, "warning", "never")] == [1, 1, 0]
    assert [tfdebug.inspect(warned, fail_on=level).exit_code for level in (None, "warning", "never")] == [0, 1, 0]
    assert tfdebug.inspect(model, fail_on="never").verdict == "fail"


def test_flags_beat_the_file(warned):
    assert with_policy(warned, 'fail-on = "warning"').exit_code == 1
    assert with_policy(warned, 'fail-on = "warning"', fail_on="error").exit_code == 0
    assert with_policy(warned, 'ignore = ["scale-outlier"]').verdict == "pass"
    assert with_policy(warned, 'ignore = ["scale-outlier"]', select="scale-outlier").verdict == "warn"
    assert with_policy(warned, 'select = ["non-finite"]').verdict == "pass"


def test_select_and_ignore(model):
    assert problems(tfdebug.inspect(model, ignore="scale-outlier")) == []
    assert problems(tfdebug.inspect(model, select="non-finite,zero-tensor")) == []
    assert len(problems(tfdebug.inspect(model, select=["non-finite", "scale-outlier"]))) == 2


def test_allow_incomplete():
    source = {"text": np.array(["a"]), "w": np.ones(3)}
    assert (tfdebug.inspect(source).exit_code, with_policy(source, "allow-incomplete = true").exit_code) == (2, 0)


def test_a_severity_covers_both_of_a_rules_defaults(model):
    report = with_policy(model, '[rules.scale-outlier]\nseverity = "info"')
    assert [(f.rule, f.severity) for f in report.findings] == [("scale-outlier", "info")] * 2
    assert report.policy.rules == {"scale-outlier": {"severity": "info"}}


def test_a_threshold(model):
    assert problems(with_policy(model, "[rules.scale-outlier]\nabove = 5000")) == [("scale-outlier", "warning")]


def test_a_waiver_covers_only_its_tensors(model):
    model[UP(2)] *= 1000
    report = with_policy(model, '[[waivers]]\nrule = "scale-outlier"\ntensors = ["*.[14].mlp.*"]\nreason = "known"')
    assert [(f.tensors, f.suppressed) for f in report.findings] == [
        ([UP(2)], None),
        ([UP(1)], "waiver"),
        ([UP(4)], "waiver"),
    ]
    assert UP(2) in report.findings[0].message
    report = with_policy(model, '[[waivers]]\nrule = "scale-outlier"\nreason = "known"')
    assert (report.verdict, report.exit_code, report.summary.health_score) == ("pass", 0, 100)


def test_an_unused_waiver_is_reported():
    report = with_policy(decoder(), '[[waivers]]\nrule = "zero-tensor"\ntensors = ["gone.*"]\nreason = "old"')
    assert "gone.*" in note(report, "unused-waiver").message
    assert tfdebug.inspect(decoder(), ignore="zero-tensor").findings == []


def test_a_baseline_accepts_old_findings_unless_their_severity_rose(warned, tmp_path):
    cli("inspect", save(tmp_path / "old", warned), "-o", baseline := tmp_path / "baseline.json")
    report = tfdebug.inspect(warned, baseline=baseline, fail_on="warning")
    assert (report.exit_code, report.findings[0].suppressed) == (0, "baseline")
    elsewhere = tfdebug.inspect(warned | {UP(2): warned[UP(2)] / 1000}, baseline=baseline)
    assert [f.tensors for f in elsewhere.active_findings] == [[UP(2)]]
    assert tfdebug.inspect(warned | {UP(4): warned[UP(4)] * 1e6}, baseline=baseline).exit_code == 1


def test_the_score_is_itemised(model):
    summary = tfdebug.inspect(model).summary
    assert summary.health_score == 100 - sum(each.points for each in summary.deductions) == 30


def test_the_nearest_file_upward_wins(warned, monkeypatch):
    Path("pyproject.toml").write_text('[tool.tfdebug]\nfail-on = "warning"')
    Path("a/b").mkdir(parents=True)
    Path("a/pyproject.toml").write_text("[tool.other]")
    monkeypatch.chdir("a/b")
    assert tfdebug.inspect(warned).exit_code == 1
    Path("../tfdebug.toml").write_text("")
    assert tfdebug.inspect(warned).exit_code == 0


@pytest.mark.parametrize("path", [".", "model.safetensors"])
def test_a_download_cannot_configure_its_own_gate(model, path):
    save(Path(), model)
    report = with_policy(path, 'fail-on = "never"')
    assert report.exit_code == 1
    assert "tfdebug.toml" in note(report, "policy-ignored").message
    assert tfdebug.inspect(path, config="tfdebug.toml").exit_code == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('fail_on = "warning"', "unknown key 'fail_on'; the nearest is 'fail-on'"),
        ('fail-on = "sometimes"', "fail-on"),
        ("[rules.scale-outliers]", "the nearest is 'scale-outlier'"),
        ("[rules.scale-outlier]\nabov = 3", "the nearest is 'above'"),
        ("[rules.scale-outlier]\nabove = nan", "positive number"),
        ('[rules.scale-outlier]\nseverity = "warn"', "the nearest is 'warning'"),
        ('[[waivers]]\nrule = "zero-run"', "reason"),
        ('[[waivers]]\nrule = "zero-run"\nreason = "x"\ntensor = ["a"]', "the nearest is 'tensors'"),
        ('ignore = ["nonfinite"]', "the nearest is 'non-finite'"),
        ("fail-on = ", "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_policy_is_exit_2_with_its_file(text, cause):
    Path("tfdebug.toml").write_text(text)
    outcome = cli("inspect", FIXTURES / "demo")
    assert (outcome.code, outcome.out) == (2, "")
    assert "tfdebug.toml" in outcome.err
    assert cause in outcome.err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_policy_that_was_saved_on_windows(warned, encoding):
    Path("tfdebug.toml").write_bytes('# é\r\nfail-on = "warning"\r\n'.encode(encoding))
    assert tfdebug.inspect(warned).exit_code == 1


@pytest.mark.parametrize("version", sorted((FIXTURES / "released").iterdir()), ids=lambda path: path.name)
def test_files_of_every_release_still_open_whole(version):
    """Never edit these fixtures: a change that breaks them breaks users' files."""

    def contains(new, old):
        if isinstance(old, dict):
            return all(key in new and contains(new[key], value) for key, value in old.items())
        return len(new) == len(old) and all(map(contains, new, old)) if isinstance(old, list) else new == old

    for saved in version.glob("*.json"):
        assert contains(cli("report", saved, "--format", "json").json, json.loads(saved.read_text()))
        assert cli("report", saved, "--format", "html").out
    shutil.copy(version / "tfdebug.toml", ".")
    report = tfdebug.inspect(FIXTURES / "demo", baseline=version / "inspect.json")
    assert (report.exit_code, report.policy.fail_on) == (0, "warning")
    assert {finding.suppressed for finding in report.findings if finding.rule == "non-finite"} == {"waiver", "baseline"}
