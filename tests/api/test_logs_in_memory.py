"""The forms in which `dynamics` takes a log from Python."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import tfdebug

from support import only

LOSSES = (1 + 3 * np.exp(-np.arange(200) / 60) + np.random.default_rng(0).normal(0, 0.01, 200)).tolist()


def history(losses):
    """Rows as the Trainer logs them: one for each loss, and one of its own for each evaluation."""
    rows = []
    for step, loss in enumerate(losses, start=1):
        rows.append({"loss": loss, "learning_rate": 1e-3, "step": step})
        if step % 20 == 0:
            rows.append({"eval_loss": LOSSES[step - 1] + 0.1, "step": step})
    return rows


FORMS = {
    "list": list,
    "iterator": iter,
    "array": np.array,
    "tensor": lambda losses: torch.tensor(losses, dtype=torch.float64),
    "0-d tensors": lambda losses: [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in losses],
    "series": pd.Series,
    "mapping": lambda losses: {"loss": losses, "lr": np.full(len(losses), 1e-3)},
    "rows": history,
    "series of rows": lambda losses: pd.Series(history(losses)),
    "frame": lambda losses: pd.DataFrame(history(losses)),
    "nullable frame": lambda losses: pd.DataFrame(history(losses)).convert_dtypes(),
    "indexed frame": lambda losses: pd.DataFrame(history(losses)).set_index("step"),
    "frame's mapping": lambda losses: pd.DataFrame(history(losses)).to_dict("list"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_healthy_log_passes_in_every_form(form):
    report = tfdebug.dynamics(FORMS[form](LOSSES))
    assert (report.verdict, report.summary.last_step, report.summary.best_loss) == ("pass", 200, min(LOSSES))


@pytest.mark.parametrize("step", [1, 2, 3, 150, 198])
@pytest.mark.parametrize("form", FORMS)
def test_a_loss_that_stays_nan_is_found_at_its_step(form, step):
    report = tfdebug.dynamics(FORMS[form](LOSSES[: step - 1] + [np.nan] * (201 - step)))
    assert (report.findings[0].rule, report.findings[0].step, report.exit_code) == ("non-finite", step, 1)


def test_an_infinite_last_loss_fails():
    only(tfdebug.dynamics({"loss": [*LOSSES, np.inf]}), "non-finite", "error")


def test_a_loss_that_is_logged_less_often_than_the_rows_is_no_fault():
    frame = pd.DataFrame({"step": range(200), "loss": LOSSES, "lr": 1e-3, "time": pd.date_range("2026", periods=200)})
    frame.loc[frame.step % 5 > 0, "loss"] = np.nan
    report = tfdebug.dynamics(frame)
    assert (report.verdict, report.summary.points) == ("pass", 40)


def test_the_other_run_takes_the_same_forms():
    only(tfdebug.dynamics(np.array(LOSSES) * 1.5, against=pd.Series(LOSSES)), "regression", "error")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.ones((3, 2)), r"a list of losses.*got ndarray of shape \(3, 2\)"),
        ([(1, 2.0)], "got list that holds tuple"),
        (["a.csv"], "got list that holds str"),
        ([{"loss": 1}, 2], "both dicts and int"),
        ({"loss": 2.0}, "whose 'loss' is float"),
        ({"loss": [1, 2, 3], "val_loss": [1]}, "'loss' has 3 and 'val_loss' has 1"),
        (pd.DataFrame([[1, 2]], columns=["loss", "loss"]), "several columns named 'loss'"),
        ([], "empty"),
        ({}, "empty"),
        (pd.DataFrame(), "empty"),
    ],
)
def test_anything_else_is_an_error_that_says_why(source, message):
    with pytest.raises(tfdebug.TfdebugError, match=message):
        tfdebug.dynamics(source)


NAN = np.nan
STEPS = np.arange(1, 201)


def outcome(source, **options):
    report = tfdebug.dynamics(source, **options)
    found = [(each.facts.metric, each.step) for each in report.findings if each.rule == "non-finite"]
    return report.verdict, found


def frame_outcome(frame, **options):
    """Returns the outcome on which a frame and all that is made from it agree."""
    forms = [frame, dict(frame), frame.to_dict("list"), frame.to_dict("records"), dict(frame.convert_dtypes())]
    first, *others = (outcome(form, **options) for form in forms)
    assert others == [first] * len(others)
    return first


def wide(**columns):
    return pd.DataFrame({"step": STEPS, "loss": LOSSES} | columns)


def where(is_logged, values=LOSSES):
    return np.where(is_logged, values, NAN)


def trainer_rows():
    rows = []
    for step, loss in zip(STEPS * 10, LOSSES, strict=True):
        rows.append({"loss": loss, "grad_norm": 1 + step % 7 / 50, "learning_rate": 1e-3, "step": step})
        if step % 250 == 0:
            rows.append({"eval_loss": loss + 0.1, "eval_runtime": 2.0, "step": step})
    closing = {"eval_loss": LOSSES[-1] + 0.1, "eval_runtime": 2.0, "step": 2007}
    return [*rows, closing, {"train_runtime": 9.0, "train_loss": 1.8, "step": 2007}]


def lightning_rows():
    rows = []
    for step, loss in enumerate(LOSSES):
        at = {"epoch": step // 20, "step": step}
        rows += [{"lr-Adam": 1e-3, "step": step}, at | {"train_loss_step": loss, "aux_loss": loss / 2}]
        if step % 20 == 19:
            rows += [at | {"val_loss": loss + 0.1}, at | {"train_loss_epoch": loss}]
    return [*rows, {"epoch": 10, "step": 200, "test_loss": 1.2}]


def phase_rows():
    rows = []
    for step, loss in enumerate(LOSSES):
        rows.append({"step": step, "split": "train", "loss": loss, "aux_loss": loss / 2})
        if step % 20 == 19:
            rows.append({"step": step, "split": "val", "loss": loss + 0.1, "accuracy": step / 250})
    return rows


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(trainer_rows()),
        pd.DataFrame(trainer_rows()).dropna(subset="loss"),
        pd.DataFrame(trainer_rows()[:150] + trainer_rows()[104:]),
        pd.DataFrame(lightning_rows()),
        pd.DataFrame(phase_rows()),
        pd.read_csv(Path(__file__).parents[2] / "fixtures/logs/lightning/csv/version_0/metrics.csv"),
        wide(eval_loss=where(STEPS % 2 == 0)),
        wide(eval_loss=where((STEPS % 30 == 0) | np.isin(STEPS, [1, 200]))),
        wide(eval_loss=where(np.isin(STEPS, (np.arange(1, 17) * 12.2).astype(int)))),
        wide(eval_loss=where(np.where(STEPS <= 50, STEPS % 10, STEPS % 50) == 0)),
        wide(eval_loss=where((STEPS <= 20) | (STEPS % 20 == 0))),
        wide(eval_loss=where(STEPS == 1)),
        wide(eval_loss=where(STEPS == 200)),
        wide(mlm_loss=where(STEPS <= 100), cls_loss=where(STEPS > 100)),
        wide(note=np.where(STEPS % 50, None, "saved")).fillna(NAN),
        wide(eval_loss=where(STEPS % 10 == 0)).melt("step", var_name="tag"),
        pd.DataFrame({"Step": STEPS, "a - loss": where(STEPS <= 100), "b - loss": LOSSES}),
    ],
)
def test_padding_is_no_fault(frame):
    assert frame_outcome(frame) == ("pass", [])


@pytest.mark.parametrize(
    ("rows", "metric", "step"),
    [
        (trainer_rows, "loss", 2000),
        (trainer_rows, "grad_norm", 1000),
        (trainer_rows, "eval_loss", 1000),
        (trainer_rows, "eval_loss", 500),
        (trainer_rows, "eval_loss", 250),
        (lightning_rows, "aux_loss", 100),
        (lightning_rows, "aux_loss", 1),
        (lightning_rows, "aux_loss", 0),
        (lightning_rows, "val_loss", 99),
        (lightning_rows, "val_loss", 199),
        (lightning_rows, "train_loss_step", 199),
        (phase_rows, "aux_loss", 100),
    ],
)
def test_a_frame_agrees_with_its_file_on_a_column_that_goes_nan(tmp_path, rows, metric, step):
    rows = [row | {metric: "nan"} if metric in row and row["step"] >= step else row for row in rows()]
    pd.DataFrame(rows).to_csv(path := tmp_path / "metrics.csv", index=False)
    assert frame_outcome(pd.read_csv(path)) == outcome(path) == ("fail", [(metric, step)])


@pytest.mark.parametrize(
    ("frame", "metric", "step"),
    [
        (wide(loss=where(STEPS != 70)), "loss", 70),
        (wide(loss=where(STEPS < 200)), "loss", 200),
        (wide(loss=where((STEPS < 40) | (STEPS == 90) | (STEPS > 160))), "loss", 40),
        (wide(loss=where((STEPS % 5 == 0) & (STEPS != 70)), lr=1e-3), "loss", 70),
        (wide(loss=where(STEPS != 70), val_loss=where(STEPS % 10 == 0)), "loss", 70),
        (wide(loss=where(STEPS < 200), val_loss=where(STEPS == 200)).drop(columns="step"), "loss", 200),
        (wide(loss=where(STEPS < 198), val_loss=where(STEPS == 200)).drop(columns="step"), "loss", 198),
        (wide(grad_norm=where(STEPS < 100, 1.0)), "grad_norm", 100),
        (wide(eval_loss=where((STEPS % 10 == 0) & (STEPS < 100))), "eval_loss", 100),
        (wide(loss=NAN, val_accuracy=0.1), "loss", 1),
    ],
)
def test_a_nan_where_a_value_was_due_fails(frame, metric, step):
    assert frame_outcome(frame) == ("fail", [(metric, step)])


def test_several_runs_in_one_table_need_a_choice(tmp_path):
    frame = pd.concat([wide(loss=where(STEPS < 150), run="a"), wide(run="b")])
    for form in (frame, frame.to_dict("list"), frame.to_dict("records")):
        with pytest.raises(tfdebug.TfdebugError, match="column 'run' names 2 runs; choose 'a' or 'b' with run="):
            tfdebug.dynamics(form)
    with pytest.raises(tfdebug.TfdebugError, match="no run is named 'c'"):
        tfdebug.dynamics(frame, run="c")
    frame.to_csv(path := tmp_path / "runs.csv", index=False)
    assert frame_outcome(frame, run="a") == outcome(path, run="a") == ("fail", [("loss", 150)])
    assert frame_outcome(frame, run="b") == outcome(path, run="b") == ("pass", [])
    assert "names 2 runs" in " ".join(str(tfdebug.dynamics(path)).split())


def test_cells_that_are_no_plain_numbers():
    losses = [*LOSSES[:69], pd.NA, *LOSSES[70:]]
    assert outcome({"loss": losses}) == outcome(losses) == ("fail", [("loss", 70)])
    frame = wide(histogram=[np.ones(3)] * 200)
    assert outcome(frame) == outcome(frame.to_dict("records")) == ("pass", [])
    assert outcome({"loss": [np.ones(2), *LOSSES], "step": range(201)})[0] == "incomplete"


def test_a_metric_that_starts_late_or_stops_early_was_merely_not_logged():
    frame = pd.DataFrame({"step": range(200), "loss": 3 * 0.99 ** np.arange(200)})
    frame["loss_smoothed"] = frame.loss.rolling(20).mean()
    frame["accuracy"] = (1 - frame.loss / 4).where(frame.step < 100)
    report = tfdebug.dynamics(frame)
    assert (report.verdict, report.complete) == ("pass", True)
