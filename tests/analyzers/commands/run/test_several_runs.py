import json
import os
import shutil

import numpy as np
import pytest
import torch
from training_logs import falling, scalar_event
from training_runs import from_step, healthy_rows, tensors, trainer_run, trajectory, write_jsonl

import tfdebug
from tfdebug.loaders.errors import TfdebugError

from support import FIXTURES, cli

DIVERGING = {"loss": from_step(250, falling(), 30)}


def job(folder, settings, *, saves=True, **changes):
    rows = healthy_rows(**changes)
    folder.mkdir(parents=True)
    if saves:
        trainer_run(folder, rows, trajectory((200, 400)))
    else:
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": 400, "log_history": rows}))
    (folder / "args.json").write_text(json.dumps({"output_dir": str(folder), "seed": 1} | settings))
    return folder


@pytest.fixture
def sweep(tmp_path):
    job(tmp_path / "sweep/a", {"lr": 0.1}, **DIVERGING)
    job(tmp_path / "sweep/b", {"lr": 0.001}, saves=False, loss=falling() + 0.5, eval_loss=falling() + 0.6)
    job(tmp_path / "sweep/c", {"lr": 0.003}, eval_loss=falling() + 0.1)
    return tmp_path / "sweep"


def verdicts(report):
    return {row.name: row.verdict for row in report.runs}


def test_a_folder_is_described_by_its_newest_run_and_has_a_row_for_each(sweep):
    report, alone = tfdebug.run(sweep), tfdebug.run(sweep / "c")
    assert (report.verdict, report.exit_code, report.checkpoints) == ("pass", 0, alone.checkpoints)
    assert verdicts(report) == {"a": "fail", "b": "pass", "c": "pass"}
    assert report.summary.headline.startswith(alone.summary.headline)
    assert "1 failed: a (divergence)" in report.summary.headline
    assert [row.gates for row in report.runs] == [False, False, True]
    assert [row.settings for row in report.runs] == [{"lr": 0.1}, {"lr": 0.001}, {"lr": 0.003}]
    assert report.runs[0].last_good_checkpoint == "checkpoint-200"
    best = report.runs[2].best_evaluation
    assert (best.metric, best.step) == ("eval_loss", falling().argmin() + 1)
    assert best.value == pytest.approx(falling().min() + 0.1)
    assert (alone.runs, alone.differing_settings) == ([], [])


def test_older_runs_past_the_limit_are_counted(sweep):
    os.utime(sweep / "a", (0, 0))
    report = tfdebug.run(sweep, max_runs=2)
    assert (list(verdicts(report)), report.runs_left_out) == (["b", "c"], 1)


def test_a_failure_in_any_named_path_fails(sweep):
    report = tfdebug.run(sweep / "c", sweep / "a")
    assert (report.verdict, report.exit_code, verdicts(report)) == ("fail", 1, {"c": "pass", "a": "fail"})
    assert [(each.rule, each.evidence["run"]) for each in report.findings] == [("divergence", "a")]
    assert tfdebug.run([sweep / "c", sweep / "a"]) == report
    assert tfdebug.run(sweep / "c", sweep / "a", fail_on="never").exit_code == 0
    assert tfdebug.run(sweep / "b", sweep / "c").summary.headline.endswith("in c.")


def test_a_named_path_that_cannot_be_judged_is_no_pass(sweep):
    report = tfdebug.run(sweep / "c", sweep / "absent")
    assert (report.verdict, report.exit_code) == ("incomplete", 2)
    assert "no such file" in report.runs[1].error


def test_a_named_folder_of_runs_gates_by_its_newest(sweep):
    report = tfdebug.run(sweep, job(sweep.parent / "other", {"lr": 0.5}))
    assert (report.exit_code, list(verdicts(report))) == (0, ["sweep/a", "sweep/b", "sweep/c", "other"])


def test_runs_with_only_logs_are_not_mixed(tmp_path):
    for name, changes in (("a", {}), ("b", DIVERGING), ("d", {})):
        (tmp_path / name).mkdir()
        write_jsonl(tmp_path / name / "log.jsonl", healthy_rows(**changes))
        os.utime(tmp_path / name / "log.jsonl", (0, 6000 if name == "b" else 0))
    report = tfdebug.run(tmp_path)
    assert (report.verdict, verdicts(report)) == ("fail", {"a": "pass", "b": "fail", "d": "pass"})


def test_hydras_numbered_jobs_are_runs_and_one_that_died_at_once_has_a_row(tmp_path):
    for number, rate in enumerate(("1e-3", "1e-2", "10")):
        folder = tmp_path / f"multirun/2026-01-02/10-00-00/{number}"
        (folder / ".hydra").mkdir(parents=True)
        (folder / ".hydra/config.yaml").write_text(f"optim:\n  lr: {rate}\n")
        (folder / "train.log").touch()
        if number < 2:
            write_jsonl(folder / "metrics.jsonl", healthy_rows())
            torch.save(tensors(next(trajectory())[1]), folder / "model.pt")
    report = tfdebug.run(tmp_path)
    assert verdicts(report) == {"0": "pass", "1": "pass", "2": "incomplete"}
    assert [row.settings["optim.lr"] for row in report.runs] == [0.001, 0.01, 10]


def test_a_run_that_has_only_just_begun_gives_way_to_the_one_before(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        write_jsonl(tmp_path / name / "log.jsonl", healthy_rows() if name == "a" else [])
    report = tfdebug.run(tmp_path)
    assert (report.inputs, verdicts(report)) == ([str(tmp_path)], {"a": "pass", "b": "incomplete"})


def test_logs_that_lie_in_a_tree_of_their_own_stay_with_their_run(tmp_path):
    for name, changes in (("a", DIVERGING), ("b", {})):
        for kind in ("logs", "checkpoints"):
            (tmp_path / kind / name).mkdir(parents=True)
        write_jsonl(tmp_path / "logs" / name / "log.jsonl", healthy_rows(**changes))
        for step, weights in trajectory((200, 400)):
            torch.save(tensors(weights), tmp_path / "checkpoints" / name / f"step_{step}.pt")
    report = tfdebug.run(tmp_path)
    assert (verdicts(report), report.summary.log) == ({"a": "fail", "b": "pass"}, str(tmp_path / "logs/b/log.jsonl"))


@pytest.mark.parametrize("store", ["wandb", "mlruns", "mlflow.db", "trackio"])
def test_a_trackers_runs_get_a_row_each(tmp_path, store):
    source = FIXTURES / "trackers" / store
    (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp_path / store)
    report = tfdebug.run(tmp_path)
    assert [row.name for row in report.runs] == ["first", "second"]
    for row in report.runs:
        assert row.final_loss == tfdebug.dynamics(tmp_path, run=row.name).summary.final_loss
    assert tfdebug.run(tmp_path, run="first").runs == []


def test_an_experiments_folder_is_a_store_too():
    [experiment] = (FIXTURES / "trackers/mlruns").glob("[0-9]*")
    assert [row.name for row in tfdebug.run(experiment).runs] == ["first", "second"]


def test_run_still_chooses_among_tensorboards_folders(tmp_path):
    for name, losses in (("a", DIVERGING["loss"]), ("b", falling())):
        (tmp_path / name).mkdir()
        events = (scalar_event("loss", step, loss) for step, loss in enumerate(losses, 1))
        (tmp_path / name / "events.out.tfevents.1.host").write_bytes(b"".join(events))
    assert verdicts(tfdebug.run(tmp_path)) == {"a": "fail", "b": "pass"}
    assert tfdebug.run(tmp_path, run="a").verdict == "fail"


def test_against_names_the_settings_that_differ(sweep):
    report = tfdebug.run(sweep / "b", against=sweep / "c")
    assert [(each.name, each.value, each.other) for each in report.against.settings] == [("lr", 0.001, 0.003)]
    findings = [each for each in report.findings if each.rule in ("regression", "runs-part")]
    assert len(findings) == 2
    for finding in findings:
        assert "lr (0.001 against 0.003)" in finding.message
        assert "set lr back to 0.003" in finding.advice
        assert "what differs" not in finding.advice


def test_against_tells_equal_settings_from_unknown_ones(sweep):
    shutil.copy(sweep / "c/args.json", sweep / "b")
    assert "same values for the 2 settings" in tfdebug.run(sweep / "b", against=sweep / "c").findings[0].message
    (sweep / "b/args.json").unlink()
    report = tfdebug.run(sweep / "b", against=sweep / "c")
    assert "settings" not in report.findings[0].message
    assert "settings" in [each.check for each in report.skipped]


def test_options_on_one_run_refuse_several(sweep):
    with pytest.raises(TfdebugError, match="one run"):
        tfdebug.run(sweep / "a", sweep / "c", log=sweep / "b/trainer_state.json")


@pytest.mark.parametrize("flag", ["--watch", "--print-last-good"])
def test_modes_that_follow_one_run_refuse_several(sweep, flag):
    result = cli("run", sweep / "a", sweep / "c", flag)
    assert (result.code, result.out) == (2, "")
    assert "follow one run" in result.err


def test_the_table_fits_a_narrow_terminal_and_a_quiet_pass_still_tells_of_a_failure(sweep, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    table = cli("run", sweep).out.partition("\nRun ")[2]
    assert all(text in table for text in ("fail: divergence", "checkpoint-200", "0.003"))
    assert max(map(len, table.splitlines())) <= 60
    assert "failed" in cli("run", sweep, "-q").out


def test_a_saved_report_draws_each_runs_curve_without_letting_one_flatten_the_rest(sweep, tmp_path):
    job(sweep / "a<b>", {"lr": np.inf}, saves=False, loss=from_step(250, falling(), 1e20))
    cli("run", sweep, "-o", tmp_path / "report.json")
    page = cli("report", tmp_path / "report.json", "--format", "html").out
    chart = page.partition("Loss of each run")[2].partition("</section>")[0]
    assert chart.count("<path") == 4
    assert "a&lt;b&gt;" in chart
    assert "e+20" not in chart
