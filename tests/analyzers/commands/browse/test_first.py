"""`browse --first`, and the session's component."""

import shutil

import numpy as np
import pytest
from servers import serve_web

import tfdebug

from support import FIXTURES, cli, normal, save

A, B = "layers.2.weight", "layers.20.weight"


def weights(step):
    """A is large at step 200 only, and B has a NaN from step 300."""
    tensors = {A: normal(6, 4, 10, std=3 if step == 200 else 0.1, seed=step), B: normal(24, 10, seed=step)}
    tensors[B][5, 7] = np.nan if step >= 300 else 0
    return tensors


@pytest.fixture
def run(tmp_path):
    for step in (100, 200, 300, 1000):
        save(tmp_path / "run" / f"checkpoint-{step}", weights(step))
    return tmp_path / "run"


def first(path, condition, *flags):
    return cli("browse", path, "--first", condition, "--format", "json", *flags).json


def rules(report):
    return [finding["rule"] for finding in report["findings"]]


def test_a_condition_that_holds_only_for_a_while_is_found_with_its_figures(run):
    report = first(run, "rms > 2")
    assert (report["first_checkpoint"], report["exit_code"]) == ("checkpoint-200", 1)
    assert [(each["holds"], each["fails"]) for each in report["checkpoints"]] == [(0, 2), (1, 1)]
    rms = np.sqrt(np.mean(weights(200)[A].astype(np.float64) ** 2))
    assert report["tensors"] == [{"name": A, "figures": {"rms": pytest.approx(rms)}}]
    assert [(f["rule"], f["step"], f["tensors"]) for f in report["findings"]] == [("condition-holds", 200, [A])]


def test_a_condition_that_never_holds_passes(run):
    report = first(run, "inf > 0")
    assert (report["verdict"], report["first_checkpoint"], len(report["checkpoints"])) == ("pass", None, 4)


def test_a_scope_takes_whole_parts_of_a_name(run):
    assert first(run, "nan > 0 in layers.2")["first_checkpoint"] is None
    assert first(run, "nan > 0 in layers.20")["first_checkpoint"] == "checkpoint-300"
    assert first(run, "nan > 0", "--exclude", B)["first_checkpoint"] is None


def test_a_condition_on_the_change(run):
    before, after = (weights(step)[A].astype(np.float64) for step in (100, 200))
    (match,) = first(run, "relative_l2 > 10")["tensors"]
    assert match["figures"]["relative_l2"] == pytest.approx(np.linalg.norm(after - before) / np.linalg.norm(before))


def test_a_tensor_that_is_all_nan_does_not_pass_for_small(run):
    save(run / "checkpoint-1000", weights(1000) | {B: np.full((24, 10), np.nan, np.float32)})
    report = first(run, "rms > 100")
    assert (report["verdict"], rules(report), report["findings"][0]["step"]) == ("warn", ["condition-undefined"], 1000)
    assert rules(first(run, "rms > 100 or nan > 1")) == ["condition-holds"]


def test_an_earlier_checkpoint_that_is_damaged_is_not_passed_over_in_silence(run):
    file = run / "checkpoint-200" / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    report = first(run, "nan > 0")
    assert (report["first_checkpoint"], report["complete"]) == ("checkpoint-300", False)
    assert "checkpoint-200 could not be read in full" in report["summary"]["headline"]
    assert "damaged-file" in rules(report)


@pytest.mark.parametrize("format", ["table", "markdown", "junit", "github", "html"])
def test_every_reporter_names_the_checkpoint(run, format):
    outcome = cli("browse", run, "--first", "nan > 0", "--format", format)
    assert outcome.code == 1
    assert "In checkpoint-300, the condition holds for 1 tensor" in outcome.out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere", "--first", "nan > 0"], "nowhere"),
        ([FIXTURES / "demo", "--first", "nan > 0 in typo"], "'typo' matches no tensor"),
        ([FIXTURES / "demo", "--first", "changed > 0"], "this is one checkpoint"),
        ([FIXTURES / "logs" / "trainer", "--first", "nan > 0"], "none of its checkpoints holds weights"),
        ([FIXTURES / "demo", "--first", "nan >"], "expected a statistic"),
        ([FIXTURES / "demo", "--format", "json"], "need --first"),
        ([FIXTURES / "demo"], "needs a terminal"),
    ],
)
def test_what_cannot_be_answered_is_one_line_and_exit_2(arguments, cause):
    outcome = cli("browse", *arguments)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert cause in outcome.err


def test_the_sessions_debugger_walks_a_run_and_its_findings_reach_the_report(run):
    session = tfdebug.DebugSession()
    debugger = session.interactive_debugger.open(run)
    assert (debugger.checkpoint, debugger.tensors()) == ("checkpoint-1000", [A, B])
    assert debugger.first("nan > 0").first_checkpoint == debugger.checkpoint == "checkpoint-300"
    assert debugger.figures(B).nan == 1
    assert debugger.inspect().verdict == "fail"
    assert debugger.previous().inputs[0].endswith("checkpoint-100")
    assert np.array_equal(debugger.values(A, (1, 3, 7), rows=3), weights(200)[A].reshape(24, 10)[7:10, 7:])
    assert debugger.previous() is None
    with pytest.raises(tfdebug.TfdebugError, match="no checkpoint comes before"):
        debugger.previous()
    with pytest.raises(tfdebug.TfdebugError, match="outside its shape"):
        debugger.values(A, (6,))
    assert {"condition-holds", "non-finite"} <= {finding.rule for finding in session.stop().findings}


def test_long_integers_are_shown_exactly(tmp_path):
    path = save(tmp_path / "a.safetensors", {"seed": np.array([2**62 + 1])})
    assert tfdebug.DebugSession().interactive_debugger.open(path).values("seed").tolist() == [[2**62 + 1]]


def test_the_debugger_reads_a_url_call_after_call_and_never_shows_its_query(tmp_path):
    shutil.copy(FIXTURES / "demo" / "model.safetensors", tmp_path)
    with serve_web(tmp_path) as web:
        debugger = tfdebug.DebugSession().interactive_debugger.open(f"{web.url}/model.safetensors?token=hush")
        assert debugger.figures("layers.4.mlp.down_proj.weight").nan == 5
        assert debugger.values("lm_head.weight").shape == (8, 8)
        assert "hush" not in repr(debugger.first("nan > 0"))
