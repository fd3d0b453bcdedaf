"""No row or column of a log is lost in silence, and the blanks that loggers leave raise no alarm."""

import json
import os
from math import inf, nan

import numpy as np
import pytest
from training_logs import falling, norms, rows_of
from training_runs import from_step, states, trainer_run

import tfdebug
from tfdebug.loaders.training.logs import lines, load

from support import note, only, problems

LOSS = falling(200)
ROWS = [f"{step},{loss:.4f},ok" for step, loss in enumerate(LOSS, 1)]
JSON_ROWS = [json.dumps(row) for row in rows_of(loss=LOSS)]
CONSOLE_ROWS = [f"{{'loss': {loss:.4f}, 'epoch': {step / 100}}}" for step, loss in enumerate(LOSS, 1)]


@pytest.fixture
def judge(tmp_path):
    def judge(rows, header="step,loss,note\n", end="\n"):
        (tmp_path / "log").write_text(header + "\n".join(rows) + end)
        return tfdebug.dynamics(tmp_path / "log")

    return judge


def replaced(rows, first, last, change):
    return [change(step, row) if first <= step <= last else row for step, row in enumerate(rows, 1)]


def gap(report):
    assert report.verdict == "incomplete"
    (reason,) = report.unread
    return reason


def test_a_stray_quote_is_counted_and_quoted_text_is_not(judge):
    assert "turns 79 rows into one" in gap(judge(replaced(ROWS, 121, 121, lambda _, row: row.replace("ok", '"ok'))))
    assert "turns 9 rows" in gap(
        judge([row.replace("ok", '"ok') if row[:3] in ("50,", "59,") else row for row in ROWS])
    )
    assert judge([row.replace("ok", '"a cat,\non 2 mats"') for row in ROWS]).verdict == "pass"
    assert "turns 80 rows" in gap(judge([*ROWS[:119], '120,2.5,"ok', *(f"{step},nan" for step in range(121, 201))]))


@pytest.mark.parametrize(("rows", "header"), [(ROWS, "step,loss,note\n"), (JSON_ROWS, ""), (CONSOLE_ROWS, "")])
def test_nul_bytes_cost_the_pass_and_a_cut_last_line_does_not(judge, rows, header):
    assert "4,096 NUL" in gap(judge(rows, header, end="\n" + "\0" * 4096))
    assert "500 NUL" in gap(judge(replaced(rows, 90, 90, lambda _, row: row[:5] + "\0" * 500 + row[5:]), header))
    for length in range(1, len(rows[-1])):
        report = judge([*rows[:-1], rows[-1][:length]], header, end="")
        assert report.complete, rows[-1][:length]


@pytest.mark.parametrize(
    ("rows", "change"),
    [
        (JSON_ROWS, lambda _, row: row[1:]),
        (JSON_ROWS, lambda _, row: row[:-4]),
        (JSON_ROWS, lambda *_: '": 2.5}'),
        (JSON_ROWS, lambda _, row: f"INFO {row}"),
        (CONSOLE_ROWS, lambda _, row: row[:-4]),
    ],
)
def test_dropped_lines_are_counted(judge, rows, change):
    assert "40 lines are cut off or malformed" in gap(judge(replaced(rows, 61, 100, change), ""))


def test_other_text_among_the_rows_is_no_loss(judge):
    talk = ["Saving the model", 'config: {"loss": "ce"}', "{'loss': {'name': 'ce'}}", ""]
    assert judge(JSON_ROWS[:50] + talk[:2] + JSON_ROWS[50:], "").verdict == "pass"
    assert judge(CONSOLE_ROWS[:50] + talk + CONSOLE_ROWS[50:], "").verdict == "pass"
    assert judge(["-,nats,-", *ROWS[:50], talk[0], *ROWS[50:], "mean,2.5,"]).verdict == "pass"


def test_text_for_a_loss_and_losses_without_a_step_are_counted(judge):
    assert "not a number in 3 rows" in gap(judge(replaced(ROWS, 7, 9, lambda step, _: f"{step},#NUM!,ok")))
    assert "20 rows have a loss and no step" in gap(judge(replaced(ROWS, 181, 200, lambda *_: ",9.5,ok")))


@pytest.mark.parametrize("cell", ["", "null", "NA", "-nan(ind)", "1.#QNAN", "-1.#IND00", "1.#INF", ".nan", "-nan"])
def test_each_spelling_of_nan_gives_the_same_finding(judge, cell):
    found = only(judge(replaced(ROWS, 121, 200, lambda step, _: f"{step},{cell},ok")), "non-finite", "error")
    assert (found.step, found.message) == (121, "loss is NaN or Inf from step 121 to the end.")


@pytest.mark.parametrize("word", ["null", "nan", "-nan(ind)", "inf"])
def test_and_so_in_json(judge, word):
    rows = replaced(JSON_ROWS, 121, 200, lambda step, _: f'{{"step": {step}, "loss": {word}}}')
    assert only(judge(rows, ""), "non-finite", "error").step == 121


def test_a_few_blank_losses_are_named_as_doubtful_and_more_are_nan(judge):
    assert "blank at step 70" in gap(judge(replaced(ROWS, 70, 70, lambda step, _: f"{step},,ok")))
    assert only(judge(replaced(ROWS, 70, 75, lambda step, _: f"{step},,ok")), "non-finite", "error").step == 70


def test_a_sparse_loss_counts_as_blank_only_once_it_is_overdue(judge):
    def rows(last):
        return [f"{s},{LOSS[s - 1] if s % 10 == 0 and s <= last else ''},0.001" for s in range(1, 200)]

    assert judge(rows(200), "step,loss,lr\n").verdict == "pass"
    assert only(judge(rows(120), "step,loss,lr\n"), "non-finite", "error").step == 130


def test_the_rows_of_other_metrics_and_runs_are_no_blank_losses(judge):
    rows = [f"{step},{loss},," for step, loss in enumerate(LOSS, 1)]
    later = [f"{step},,{2 if step % 2 else ''},{'' if step % 2 else 0.5}" for step in range(201, 260)]
    assert judge(rows + later, "step,loss,test_loss,phase_2\n").verdict == "pass"
    export = [f"{step},{loss if step < 100 else ''},{loss}" for step, loss in enumerate(LOSS, 1)]
    with open("export.csv", "w") as file:
        file.write("\n".join(["Step,a - loss,b - loss", *export]))
    assert tfdebug.dynamics("export.csv", loss="a - loss").verdict == "pass"


def test_a_row_with_only_a_message_is_no_blank_loss(judge):
    rows = [f"{step},{loss}," for step, loss in enumerate(LOSS, 1)]
    assert judge([*rows, "201,,saving", "202,,uploading", "203,,done"]).verdict == "pass"


def test_a_blank_loss_needs_no_step_column(judge):
    rows = [f"{loss if step <= 120 else ''},0.001" for step, loss in enumerate(LOSS, 1)]
    assert only(judge(rows, "loss,lr\n"), "non-finite", "error").step == 121


def test_zero_losses_beside_a_norm_that_went_null():
    rows = rows_of(loss=from_step(121, LOSS, 0), grad_norm=norms(200))
    rows[120:] = [row | {"grad_norm": None} for row in rows[120:]]
    assert only(tfdebug.dynamics(rows), "non-finite", "error").step == 121


def test_an_evaluation_that_goes_blank(judge):
    rows = [f"{step},{loss},{loss if step < 150 else ''}" for step, loss in enumerate(LOSS, 1)]
    assert only(judge(rows, "epoch,loss,val_loss\n"), "non-finite", "error").facts.metric == "val_loss"


def test_a_log_that_shrinks_while_it_is_read(judge, monkeypatch):
    read_text = load.read_text

    def shrinking(file, *arguments):
        os.truncate(file.name, len("step,loss,note\n" + "\n".join(ROWS[:100])) + 1)
        return read_text(file, *arguments)

    monkeypatch.setattr(load, "read_text", shrinking)
    assert gap(judge(ROWS)) == "log shrank while it was read"


@pytest.mark.parametrize("start", ["step,loss\n1,2\n2,", '{"loss": 1}\n{"loss": "', "x"])
def test_a_line_past_the_limit_is_refused(judge, monkeypatch, start):
    monkeypatch.setattr(lines, "MAX_ROW_LENGTH", 1000)
    with pytest.raises(tfdebug.TfdebugError, match="a line is past the limit of 1,000"):
        judge(["1" * 2**20], start)


def with_column(**columns):
    return tfdebug.dynamics(rows_of(**{"loss": LOSS} | columns))


ONES = np.ones(200)
EVERY_TENTH = np.where(np.arange(1, 201) % 10, nan, LOSS)


@pytest.mark.parametrize(
    ("columns", "severity", "step"),
    [
        ({"loss_perceptual": from_step(60, ONES, nan)}, "error", 60),
        ({"aux_loss": np.where(np.arange(200) == 59, inf, 1)}, "error", 60),
        ({"accuracy": from_step(60, ONES, nan)}, "error", 60),
        ({"val_loss": from_step(65, EVERY_TENTH, nan)}, "error", 70),
        ({"best_loss": from_step(60, ONES, nan)}, "error", 60),
        ({"grad_norm/layer_1": from_step(60, ONES, inf)}, "error", 60),
        ({"accuracy": np.where(np.arange(200) == 59, nan, 1)}, "warning", 60),
        ({"accuracy": from_step(200, ONES, nan)}, "warning", 200),
    ],
)
def test_every_column_is_checked(columns, severity, step):
    found = only(with_column(**columns), "non-finite", severity)
    assert (found.step, found.facts.metric) == (step, *columns)


@pytest.mark.parametrize(
    "columns",
    [
        {"best_val_loss": from_step(50, ONES * inf, 2)},
        {"best_score": -inf * ONES},
        {"perplexity": from_step(3, ONES * inf, 9)},
        {"episode_reward": from_step(9, ONES * nan, 1)},
        {"val_loss": EVERY_TENTH},
        {"val_loss": from_step(50, ONES * inf, 2)},
        {"gn": np.where(np.arange(200) == 70, inf, 1)},
        {
            "grad_norm": np.where(np.arange(200) % 70 < 2, inf, norms(200)),
            "grad_max": np.where(np.arange(200) < 9, inf, 1),
        },
    ],
)
def test_what_starts_undefined_or_overflows_briefly_is_healthy(columns):
    assert "non-finite" not in [finding.rule for finding in with_column(**columns).findings]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("iou_unlabeled", ONES * nan),
        ("iou_unlabeled", np.where(np.arange(200) % 7 == 3, nan, 1)),
        ("mask_loss", np.where(np.arange(200) % 7 == 3, nan, 1)),
        ("val_loss", from_step(50, ONES * nan, 2)),
        ("min_val_loss", ONES * nan),
        ("max_grad_norm", ONES * inf),
        ("max_logit", ONES * inf),
        ("weight_norm", ONES * nan),
    ],
)
def test_a_metric_that_is_often_or_always_undefined_gets_a_note(name, values):
    report = with_column(**{name: values})
    assert (problems(report), note(report, "non-finite").facts.metric) == ([], name)


def test_the_first_in_time_is_named_and_a_run_resumes_from_before_the_one_that_lasts(tmp_path):
    brief = np.where(np.arange(1, 401) == 30, nan, 1)
    rows = rows_of(loss=from_step(250, falling(), nan), eval_loss=brief)
    found = only(tfdebug.dynamics(rows), "non-finite", "error")
    assert (found.step, "first bad value is in eval_loss, at step 30" in found.message) == (30, True)
    assert states(tfdebug.run(trainer_run(tmp_path, rows), cache=False)) == ["good", "good", *["after-fault"] * 2]


def test_nan_in_a_side_metric_spoils_no_checkpoint(tmp_path):
    report = tfdebug.run(
        trainer_run(tmp_path, rows_of(loss=falling(), mfu=from_step(150, np.ones(400), nan))), cache=False
    )
    assert (report.verdict, report.last_good_checkpoint) == ("fail", "checkpoint-400")
    assert report.summary.headline.startswith("mfu went NaN at step 150.")
