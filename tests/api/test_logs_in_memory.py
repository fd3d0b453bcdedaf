"""The forms in which `dynamics` takes a log from Python."""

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


def test_a_frames_last_loss_alone_being_nan_is_no_pass():
    assert tfdebug.dynamics(pd.DataFrame({"loss": [*LOSSES, np.nan]})).verdict == "incomplete"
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
        ([], "empty"),
        ({}, "empty"),
        (pd.DataFrame(), "empty"),
    ],
)
def test_anything_else_is_an_error_that_says_why(source, message):
    with pytest.raises(tfdebug.TfdebugError, match=message):
        tfdebug.dynamics(source)
