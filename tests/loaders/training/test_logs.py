"""Logs that each library wrote, held against one another."""

import csv
import json
import shutil
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs import json_rows, lines, tensorboard_events
from tfdebug.loaders.training.logs.load import load_log, log_from_rows

from support import FIXTURES

LOGS = FIXTURES / "logs"
HISTORY = json.loads((LOGS / "trainer/trainer_state.json").read_text())["log_history"]


def points(series):
    return dict(zip(series.steps.tolist(), series.values.tolist(), strict=True))


def logged(key, rows=HISTORY, step="step"):
    return {int(row[step]): float(row[key]) for row in rows if row.get(key, "") != ""}


def csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize(
    ("name", "format", "precision", "resumed_at"),
    [
        ("", "trainer_state.json", 0, []),
        ("trainer_state.json", "trainer_state.json", 0, []),
        ("checkpoint-24", "trainer_state.json", 0, []),
        ("runs", "TensorBoard", 1e-7, [12]),
        ("console.txt", "console output", 1e-3, [12]),
    ],
)
@pytest.mark.parametrize("block", [None, 1000])
def test_each_log_of_a_resumed_trainer_run_agrees(name, format, precision, resumed_at, block, monkeypatch):
    if block:
        for module in (lines, tensorboard_events, json_rows):
            monkeypatch.setattr(module, "BLOCK", block)
    log = load_log(LOGS / "trainer" / name)
    found = [log.loss, log.learning_rate, log.grad_norm, *sorted(log.eval_losses, key=lambda series: series.name)]
    for series, key in zip(
        found, ("loss", "learning_rate", "grad_norm", "eval_code_loss", "eval_news_loss"), strict=True
    ):
        assert points(series) == pytest.approx(logged(key), rel=precision, abs=0)
    assert (log.files[0].format, log.resumed_at) == (format, resumed_at)
    assert not [series.name for series in log.metrics if series.name.endswith(("train_loss", "total_flos"))]


def test_rows_in_memory():
    assert points(log_from_rows(iter(HISTORY)).loss) == logged("loss")
    assert points(log_from_rows([{"step": np.int64(3), "loss": np.float32(0.5), "note": [1]}]).loss) == {3: 0.5}
    assert log_from_rows([]).loss is None


@pytest.mark.parametrize("own_state", [None, "checkpoint-10"])
def test_the_newest_state_counts(tmp_path, own_state):
    shutil.copytree(LOGS / "trainer/checkpoint-24", tmp_path / "checkpoint-24")
    shutil.copytree(LOGS / "trainer/checkpoint-10", tmp_path / "checkpoint-9")
    if own_state:
        shutil.copy(LOGS / "trainer" / own_state / "trainer_state.json", tmp_path)
    assert load_log(tmp_path).loss.steps[-1] == 24


@pytest.mark.parametrize("name", ["csv", "csv/version_0/metrics.csv", "lightning_logs"])
def test_lightning(name):
    log, rows = load_log(LOGS / "lightning" / name), csv_rows(LOGS / "lightning/csv/version_0/metrics.csv")
    found = [log.loss, log.learning_rate, *log.eval_losses]
    for series, key in zip(found, ("train_loss_step", "lr-AdamW", "val_loss"), strict=True):
        assert points(series) == pytest.approx(logged(key, rows), rel=1e-7)
    assert not log.resumed_at


@pytest.mark.parametrize(("name", "first_step"), [("training.csv", 0), ("logs", 0), ("history.json", 1)])
def test_keras(name, first_step):
    log, history = load_log(LOGS / "keras" / name), json.loads((LOGS / "keras/history.json").read_text())
    for series, key in zip([log.loss, *log.eval_losses], ("loss", "val_loss"), strict=True):
        assert points(series) == pytest.approx(dict(enumerate(history[key], first_step)))


def test_each_kind_of_scalar_event():
    log, steps = load_log(LOGS / "torch"), (0, 1, 127, 128, 20_000, 2**40)
    metrics = {series.name: points(series) for series in log.metrics}
    assert set(metrics) == {"simple", "tensor", "double", "Loss_train", "Loss_val"}
    assert metrics["simple"] == metrics["tensor"] == {step: step / 4 for step in steps}
    assert metrics["double"] == {step: step / 3 for step in steps}
    assert (log.loss.name, [series.name for series in log.eval_losses]) == ("Loss_train", ["Loss_val"])


def event_bytes():
    return next((LOGS / "trainer/runs/first").iterdir()).read_bytes()


def test_a_cut_last_record_costs_only_itself(tmp_path):
    whole = load_log(LOGS / "trainer/runs/first")
    (tmp_path / "renamed").write_bytes(event_bytes()[:-3])
    log = load_log(tmp_path / "renamed")
    assert sum(len(s.steps) for s in log.metrics) == sum(len(s.steps) for s in whole.metrics) - 1
    assert "cut off" in log.remarks[0]


def test_a_flipped_bit_in_a_loss_is_damage(tmp_path):
    data = bytearray(event_bytes())
    data[data.index(struct.pack("<f", logged("loss")[4])) + 3] ^= 1
    (tmp_path / "events").write_bytes(data)
    with pytest.raises(TfdebugError, match=r"events is damaged: the record at byte .* fails its checksum"):
        load_log(tmp_path / "events")


def test_of_several_runs_the_newest_is_read_and_named(tmp_path):
    for name in ("a", "b"):
        shutil.copytree(LOGS / "trainer/runs/first", tmp_path / name)
    log = load_log(tmp_path)
    assert (log.resumed_at, len(log.files)) == ([], 1)
    assert log.remarks == ["The folder holds several runs. The newest was read, from b."]


def test_folders_without_one_log(tmp_path):
    with pytest.raises(TfdebugError, match="holds no trainer_state"):
        load_log(tmp_path)
    for name in ("a.csv", "b.jsonl"):
        (tmp_path / name).touch()
    with pytest.raises(TfdebugError, match=r"holds 2 logs \(a.csv, b.jsonl\)"):
        load_log(tmp_path)


SAMPLES = [path.read_bytes() for path in sorted(LOGS.rglob("*")) if path.is_file()]
SAMPLES += [json.dumps(HISTORY).encode(), "\n".join(map(json.dumps, HISTORY)).encode()]
PIECES = st.binary(max_size=3) | st.sampled_from([b"NaN", b"-1", b"1e999", b"9" * 30, b"{}", b"[", b'"', b"\n", b","])


@settings(max_examples=500)
@given(
    st.sampled_from(SAMPLES), st.lists(st.tuples(st.floats(0, 1), st.integers(0, 20), PIECES), max_size=4), st.data()
)
def test_a_mutated_log_is_read_or_refused(tmp_path, sample, edits, data):
    content = bytearray(sample)
    for place, length, piece in edits:
        start = int(place * len(content))
        content[start : start + length] = piece
    (tmp_path / "log").write_bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])
    try:
        log = load_log(tmp_path / "log")
    except TfdebugError as error:
        refusal = str(error)
    else:
        assert len(log.loss.steps)
        assert all(
            (np.diff(series.steps) > 0).all() and len(series.steps) == len(series.values) for series in log.metrics
        )
        return
    assert refusal.startswith(str(tmp_path))
