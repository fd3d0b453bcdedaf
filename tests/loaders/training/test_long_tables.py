"""Tables with one row a metric, and tables of several runs."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs import long_table
from tfdebug.loaders.training.logs.load import load_log, log_from_rows
from tfdebug.loaders.training.logs.log import LogChoice
from tfdebug.loaders.training.logs.run_choice import UnknownRunError


@pytest.fixture
def load(tmp_path):
    def load(text, **choice):
        (tmp_path / "table").write_text(text)
        return load_log(tmp_path / "table", LogChoice(**choice))

    return load


def metrics(log):
    """NaN is text, so that two results compare."""
    return {
        series.name: {
            step: "nan" if math.isnan(value) else value
            for step, value in zip(series.steps.tolist(), series.values.tolist(), strict=True)
        }
        for series in log.metrics
    }


def csv(header, rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in [header.split(","), *rows])


ROWS = [(1, "loss", 2.5), (1, "lr", 0.5), (2, "loss", math.nan), (2, "lr", 0.25), (2, "val/loss", 3.5)]
WIDE = {"loss": {1: 2.5, 2: "nan"}, "lr": {1: 0.5, 2: 0.25}, "val/loss": {2: 3.5}}
DICTS = [dict(zip(("step", "key", "value"), row, strict=True)) for row in ROWS]


@pytest.mark.parametrize(
    "text",
    [
        csv("step,key,value", ROWS),
        csv("Step,Metric Name,Value", ROWS, ";").replace(".", ","),
        csv("global_step,tag,value", sorted(ROWS, key=lambda row: row[1]), "\t"),
        csv("epoch,variable,value", ROWS),
        csv("step,name,value,seed", [(*row, 7) for row in ROWS]),
        csv("step,key,value", ROWS[:2]) + csv("step,key,value", ROWS[2:]),
        json.dumps(DICTS),
        "\n".join(map(json.dumps, [{"note": "start"}, *DICTS])),
        json.dumps({key: [row[key] for row in DICTS] for key in DICTS[0]}),
    ],
)
def test_each_format_is_pivoted(load, text):
    log = load(text)
    assert {name: points for name, points in metrics(log).items() if name != "epoch"} == WIDE
    assert (log.loss.name, log.unread, log.run) == ("loss", [], None)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(7, 12)), min_size=1, max_size=3), st.booleans())
def test_a_long_table_reads_as_its_wide_twin_does(attempts, is_sorted_by_metric):
    wide = [
        {"step": step, "acc": step / 16 + attempt, "loss": step / 4 + attempt}
        for attempt, (start, stop) in enumerate(attempts)
        for step in range(start, stop)
    ]
    long = [{"step": row["step"], "key": key, "value": row[key]} for row in wide for key in ("acc", "loss")]
    long.sort(key=lambda row: row["key"] if is_sorted_by_metric else "")
    log, twin = log_from_rows(long), log_from_rows(wide)
    assert (metrics(log), log.resumed_at) == (metrics(twin), twin.resumed_at)


def test_a_dump_of_mlflows_table(load):
    rows = [("loss", 2, 1700000000000, 1, 0), ("loss", 1.7976931348623157e308, 1700000001000, 2, 0)]
    log = load(csv("key,value,timestamp,step,is_nan", [*rows, ("loss", 0, 1700000002000, 3, 1)]))
    assert metrics(log) == {"loss": {1: 2, 2: math.inf, 3: "nan"}}
    assert log.clock.seconds.tolist() == [1700000000, 1700000001, 1700000002]


@pytest.mark.parametrize("column", ["split", "run"])
def test_a_phase_tells_two_losses_apart(load, column):
    log = load(csv(f"{column},tag,step,value", [("train", "loss", 1, 2), ("validation", "loss", 1, 3)]))
    assert metrics(log) == {"loss": {1: 2}, "validation/loss": {1: 3}}


def test_steps_that_start_again_in_each_epoch(load):
    rows = [(epoch, step, "loss", 9 - epoch) for epoch in range(3) for step in (1, 2)]
    found = metrics(load(csv("epoch,step,key,value", [*rows, *((epoch, 2, "val_loss", epoch) for epoch in range(3))])))
    assert (list(found["loss"]), found["val_loss"]) == ([1, 2, 3, 4, 5, 6], {2: 0, 4: 1, 6: 2})


def test_steps_that_are_all_zero_are_counted(load):
    assert metrics(load(csv("step,key,value", [(0, "loss", "nan"), (0, "loss", 1)]))) == {"loss": {1: "nan", 2: 1}}


def test_blank_values_are_nan_only_where_a_loss_was_due(load):
    losses = [(step, "loss", 1 if step < 5 else "") for step in range(1, 9)]
    melted = [(step, "val_loss", "" if step % 4 else 2) for step in range(1, 9)]
    found = metrics(load(csv("step,key,value", losses + melted + [(step, "lr", 1) for step in range(1, 9)])))
    assert (found["loss"][7], found["val_loss"]) == ("nan", {4: 2, 8: 2})


@pytest.mark.parametrize(
    ("row", "unread"),
    [
        ((3, "loss", "oops"), "'loss' is not a number in 1 row"),
        (("", "loss", "nan"), "'loss' has no step in 1 row"),
        ((3, "", 1), "1 row has a value and no name"),
        (("", "test_loss", 1), None),
        ((3, "note", "saved"), None),
    ],
)
def test_lost_rows(load, row, unread):
    assert load(csv("step,key,value", [*ROWS, row])).unread == ([f"in table, {unread}"] if unread else [])


def test_a_wide_table_with_a_name_and_a_value_is_not_pivoted(load):
    log = load(csv("step,name,value,reward", [(1, "ppo", 0.5, 0.25), (2, "ppo", 0.5, 0.75)]), loss="value")
    assert list(metrics(log)) == ["value", "reward"]


def test_the_limit_on_metrics(load, monkeypatch):
    monkeypatch.setattr(long_table, "MAX_SERIES", 2)
    with pytest.raises(TfdebugError, match="table: past the limit of 2 metrics"):
        load(csv("step,key,value", ROWS))


def test_the_runs_of_a_long_table(load):
    rows = [("new", "n1", 1, "loss", 1, 1800000000), ("old", "o1", 1, "loss", 2, 1700000000)]
    text = csv("Run,Run ID,step,metric,value,timestamp", rows)
    log = load(text)
    assert (log.run, log.remarks) == ("new", ["Of 2 runs, the newest was read: 'new'. Use --run to read 'old'."])
    assert metrics(load(text, run="old")) == metrics(load(text, run="o1")) == {"loss": {1: 2}}
    assert load(csv("run,id,step,metric,value", [row[:5] for row in rows])).run == "old"
    with pytest.raises(UnknownRunError, match="table: no run is named 'x'; choose 'new' or 'old' with --run"):
        load(text, run="x")


@pytest.mark.parametrize("text", [csv("step,key,value", ROWS), "step,loss\n1,2\n"])
def test_a_table_without_runs_has_none_to_choose(load, text):
    with pytest.raises(TfdebugError, match=r"table: .* has no named runs"):
        load(text, run="x")


def test_the_runs_of_a_chart_export(load):
    text = csv("Step,a - loss,b - loss", [(step, 1 if step < 4 else "", 2) for step in range(1, 9)])
    log = load(text)
    assert (log.run, metrics(log), log.unread) == ("a", {"a - loss": {1: 1, 2: 1, 3: 1}}, [])
    assert load(text, run="b").loss.name == load(text, loss="B - Loss").loss.name == "b - loss"
    with pytest.raises(UnknownRunError, match="choose 'a' or 'b' with --run"):
        load(text, run="c")


CELLS = st.sampled_from([None, "", "nan", "x", "loss", "val", "a/train", 0, 1, 2, -1, 0.5, 1e308, math.inf, True, [1]])
KEYS = ("epoch", "timestamp", "run", "split", "is_nan", "loss")


@settings(max_examples=300)
@given(
    st.lists(
        st.fixed_dictionaries(
            {"step": st.integers(0, 4) | CELLS, "key": st.just("loss") | CELLS, "value": st.floats() | CELLS},
            optional=dict.fromkeys(KEYS, CELLS),
        ),
        min_size=1,
    )
)
def test_any_long_rows_are_read_or_refused(rows):
    try:
        log = log_from_rows(rows)
    except TfdebugError as error:
        refusal = str(error)
    else:
        assert all((np.diff(each.steps) > 0).all() and len(each.steps) == len(each.values) for each in log.metrics)
        return
    assert refusal.startswith("the rows: ")
