"""Text logs as people save them, and how their columns are found."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs.load import load_log, log_from_rows
from tfdebug.loaders.training.logs.log import LogChoice

LOSS = {500: 2.5, 1000: 1.25, 1500: 0.75}
CLEAN = "step,loss,lr\n500,2.5,1e-05\n1000,1.25,2e-05\n1500,0.75,3e-05\n"
ROWS = [{"step": step, "loss": loss, "lr": step / 5e7} for step, loss in LOSS.items()]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def load(tmp_path):
    def load(content, loss=None):
        (tmp_path / "run.log").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_log(tmp_path / "run.log", LogChoice(loss))

    return load


def points(series):
    return dict(zip(series.steps.tolist(), series.values.tolist(), strict=True))


SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "markdown": "| step | loss | lr |\n|---|---|---|\n| 500 | 2.5 | 1e-5 |\n|1000|1.25|2e-5|\n|1500|.75|3e-5|\n",
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "german": "Step;Loss;LR\n500;2,5;1E-05\n1.000;1,25;2E-05\n1.500;0,75;3E-05\n",
    "thousands": CLEAN.replace("1000", '"1,000"').replace("1500", '"1,500"'),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": LINES.encode("utf-16-be"),
    "cp1252": ("Übung\n" + CLEAN).encode("cp1252"),
    "upper case": CLEAN.upper(),
    "title": "Training loss, by step\nExported,2024\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "no last line break": CLEAN.strip(),
    "columns change places": CLEAN.replace(
        "1000,1.25,2e-05\n1500,0.75,3e-05", "lr,step,loss\n2e-5,1000,1.25\n3e-5,1500,.75"
    ),
    "a column is added": CLEAN.replace("1500,0.75,3e-05", "acc,step,loss,lr\n0.9,1500,0.75,3e-05"),
    "cut row": CLEAN + "2000,0.",
    "cut exponent": CLEAN + "2000,0.5,4e-0",
    "totals": CLEAN + "Total,4.5,6e-05\n",
    "sparse": "step,train_loss,lr\n" + "".join(f"{r['step']},{r['loss']},\n{r['step']},,{r['lr']}\n" for r in ROWS),
    "reversed": "step,loss,lr\n" + "\n".join(CLEAN.split()[:0:-1]),
    "resumed": "step,loss,lr\n500,2.5,1e-05\n1000,9,9\n1500,9,9\n2000,9,9\n" + CLEAN.replace("500,2.5,1e-05\n", ""),
    "list": json.dumps(ROWS, indent=1),
    "state with a title": "My run\n" + json.dumps({"log_history": ROWS}),
    "lines": LINES,
    "lines with a title": "My run\n\n" + LINES,
    "cut line": LINES + '{"step": 2000, "lo',
    "line cut and written on": LINES.replace("\n", '\n{"step": 7, "lo', 1),
    "strings": "".join(json.dumps({key: str(value) for key, value in row.items()}) + "\n" for row in ROWS),
    "nested": json.dumps([{"_step": r["step"], "train": {"loss": r["loss"], "lr": r["lr"]}} for r in ROWS]),
}


@pytest.mark.parametrize("name", SAME)
def test_a_log_as_people_save_it(load, name):
    log = load(SAME[name])
    assert points(log.loss) == LOSS
    assert points(log.learning_rate) == {500: 1e-5, 1000: 2e-5, 1500: 3e-5}


@pytest.mark.parametrize(
    "text",
    ["step,loss\n1,nan\n2,\n3,inf\n", '[{"step":1,"loss":NaN},{"step":2,"loss":null},{"step":3,"loss":Infinity}]'],
)
def test_nan_is_a_value_and_an_empty_cell_is_none(load, text):
    assert points(load(text).loss) == pytest.approx({1: math.nan, 3: math.inf}, nan_ok=True)


def test_a_wandb_export_of_two_runs(load):
    twins = [f'"{run} - train/loss{twin}"' for run in "ab" for twin in ("", "__MIN", "__MAX")]
    text = f'"Step",{",".join(twins)}\n"1","3","3","3","","",""\n"2","2","2","2","5","5","5"\n'
    assert (load(text).run, points(load(text).loss)) == ("a", {1: 3, 2: 2})
    log = load(text, "B - Train/Loss")
    assert (points(log.loss), len(log.metrics)) == ({2: 5}, 1)


@pytest.mark.parametrize(
    ("columns", "loss"),
    [
        ("loss aux_loss val_loss loss_scale", "loss"),
        ("Loss/train Loss/val", "Loss/train"),
        ("trainLoss valLoss", "trainLoss"),
        ("box_loss total_loss", "total_loss"),
        ("ce_loss accuracy", "ce_loss"),
        ("train_loss train_runtime", "train_loss"),
    ],
)
def test_the_loss_is_found_by_its_name(columns, loss):
    assert log_from_rows([dict.fromkeys(columns.split(), 1.0)] * 2).loss.name == loss


def test_the_other_roles():
    roles = {"learning_rate": "lr-Adam/pg1", "grad_norm": "grad_2.0_norm_total", "batch_size": "Batch Size"}
    row = dict.fromkeys(
        ["loss", "lr-Adam/pg1-momentum", "grad_2.0_norm/fc", *roles.values(), "loss_scale", "_runtime"], 1
    )
    log = log_from_rows([row])
    assert {role: getattr(log, role).name for role in roles} == roles
    assert (log.loss_scale.name, len(log.metrics)) == ("loss_scale", 7)


def test_a_resume_drops_evaluations_that_it_went_back_over(load):
    log = load("step,loss,val_loss\n1,5,6\n2,4,\n3,9,9\n2,4,\n3,3,\n")
    assert (points(log.loss), points(log.eval_losses[0]), log.resumed_at) == ({1: 5, 2: 4, 3: 3}, {1: 6}, [2])


def test_a_step_within_the_epoch_is_no_resume(load):
    log = load("epoch,step,loss\n0,0,4\n0,1,3\n1,0,2\n1,1,1\n")
    assert (points(log.loss), log.resumed_at) == ({0: 4, 1: 3, 2: 2, 3: 1}, [])


def test_a_column_may_name_the_phase(load):
    log = load("step,split,loss\n1,train,3\n1,val,4\n2,train,2\n")
    assert (points(log.loss), points(log.eval_losses[0])) == ({1: 3, 2: 2}, {1: 4})


def test_console_rows_without_bars_are_counted_and_never_evaluated(load):
    rows = [("3.0", 0.1), ("9", 0.2), ("9", 0.3), ("'2.0'", 0.2), ("nan", 0.3), ("abs(-1)", 0.4)]
    log = load("{'lr': 5}\n" + "".join(f"[INFO] {{'loss': {loss}, 'epoch': {epoch}}}\n" for loss, epoch in rows))
    assert points(log.loss) == pytest.approx({1: 3, 2: 2, 3: math.nan}, nan_ok=True)
    assert (log.resumed_at, log.learning_rate) == ([2], None)


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 99)), min_size=1))
def test_later_steps_replace_earlier_ones(rows):
    rows, expected = [rows[0], *rows], {}
    for step, loss in rows:
        expected = {earlier: value for earlier, value in expected.items() if earlier < step} | {step: loss}
    assert points(log_from_rows({"step": step, "loss": loss} for step, loss in rows).loss) == expected


@pytest.mark.parametrize("format", ["csv", "lines", "list", "console"])
def test_a_long_log_keeps_every_point(load, format):
    rows = [{"step": step, "loss": 1 / step} for step in range(1, 20_000)]
    write = {
        "csv": lambda: "step,loss\n" + "".join(f"{row['step']},{row['loss']}\n" for row in rows),
        "lines": lambda: "\n".join(map(json.dumps, rows)),
        "list": lambda: json.dumps(rows),
        "console": lambda: "\n".join(map(repr, rows)),
    }
    assert points(load(write[format]()).loss) == {row["step"]: row["loss"] for row in rows}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("step,loss\n", "a header, but no rows"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a training log"),
        ("Dear reader,\nthis is no log.\n", "not a training log"),
        ('{"log_history": [{"loss": 1}, {"lo', "cut off or malformed at row 2"),
        ('{"log_history": [{"loss": 1}], "max', "cut off"),
        ('{"log_history": []}', "no logged metrics"),
        ('{"log_history": [{"train_loss": 1, "train_runtime": 2, "step": 3}]}', "only the Trainer's closing summary"),
        (LINES.replace("1.25", "1..25"), "line 2 is not valid JSON"),
        (CLEAN + "2000,0,5,4e-05\n", "row 5 has 4 cells"),
        ("step,Value,reward_std,a_reward\n1,2,3,4\n", "choose 'Value' or 'reward_std' with --loss"),
        ("step,a_loss,b_loss\n1,2,\n2,,3\n", "could be 'a_loss' or 'b_loss'"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_cause(load, content, cause):
    with pytest.raises(TfdebugError, match=rf"run\.log.*{cause}"):
        load(content)


def test_an_unknown_loss_column_lists_the_others(load):
    with pytest.raises(TfdebugError, match="no numeric column is named 'cost'; choose 'loss' or 'lr'"):
        load(CLEAN, "cost")
