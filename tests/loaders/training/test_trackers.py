"""The stores that W&B, MLflow and trackio wrote, held against what each reads back."""

import json
import math
import os
import shutil
import sqlite3
import struct
import subprocess
import sys
import tempfile
import threading
import zlib
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mutation import damaged
from servers import serve_web

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.training.logs.log import EmptyLogError, LogChoice
from tfdebug.loaders.training.logs.run_choice import UnknownRunError
from tfdebug.loaders.training.logs.tensorboard import load_events
from tfdebug.loaders.training.logs.trackers import sqlite, wandb_records
from tfdebug.loaders.training.logs.trackers.stores import find_stores, is_store, load_stores, names_a_store

from support import FIXTURES

TRACKERS = FIXTURES / "trackers"
EXPECTED = json.loads((TRACKERS / "expected.json").read_text())
STORES = {"wandb": "wandb", "mlflow_database": "mlflow.db", "mlflow_files": "mlruns", "trackio": "trackio/demo.db"}
FIRST, SECOND, RESUMED, IDLE = sorted(TRACKERS.glob("wandb/*/*.wandb"))


def load(path, **choice):
    path = str(path)
    return load_stores(path, find_stores(path) if fs.is_folder(path) else [path], LogChoice(**choice))


def points(series):
    return dict(zip(series.steps.tolist(), series.values.tolist(), strict=True))


def metrics(log):
    return {series.name: points(series) for series in log.metrics}


def exactly(values):
    return pytest.approx(values, rel=0, abs=0, nan_ok=True)


def copied(tmp_path, store):
    source = TRACKERS / STORES[store]
    return (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp_path / source.name)


def execute(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


@pytest.mark.parametrize("run", ["first", "second"])
@pytest.mark.parametrize("store", STORES)
def test_every_value_is_what_the_trackers_own_reader_gives(store, run, monkeypatch):
    monkeypatch.setattr(sqlite, "PAGE_ROWS", 4)
    log = load(TRACKERS / STORES[store], run=run)
    expected = {key: dict(values) for key, values in EXPECTED[store][run].items() if not key.startswith("system/")}
    if run == "second":  # Of two evaluations at one step both are equal, and of two losses the resumed one counts.
        assert expected["train/loss"][60] == 2.125 / math.sqrt(60)
        assert math.isnan(expected["train/loss"][120])
    if store == "mlflow_database" and run == "second":  # MLflow gives back the largest double.
        expected["train/grad_norm"][110] *= math.inf
        expected["train/margin"][110] *= math.inf
    assert metrics(log).keys() == expected.keys()
    for name, values in metrics(log).items():
        assert values == exactly(expected[name])
    assert (log.run, log.loss.name, log.learning_rate.name) == (run, "train/loss", "train/learning_rate")
    assert (log.resumed_at, log.unread, log.clock.is_dated) == ([60] if run == "second" else [], [], True)


@pytest.mark.parametrize("store", STORES)
def test_the_newest_run_with_metrics_is_read_and_named(store):
    log = load(TRACKERS / STORES[store])
    assert log.run == "second"
    assert "the newest with metrics was read: 'second'. Use --run to read " in log.remarks[0]
    with pytest.raises(UnknownRunError, match=r"no run is named 'third'; choose .*'second' or 'first' with --run"):
        load(TRACKERS / STORES[store], run="third")


@pytest.mark.parametrize("name", ["idfirst", "FIRST", FIRST.parent.name])
def test_a_run_is_chosen_by_its_id_or_its_folder(name):
    assert load(TRACKERS / "wandb", run=name).run == "first"


@pytest.mark.parametrize("store", ["wandb", "mlflow_database", "mlflow_files"])
def test_a_run_without_metrics_is_empty(store):
    with pytest.raises(EmptyLogError, match="the run 'idle' has logged no metrics"):
        load(TRACKERS / STORES[store], run="idle")


@pytest.mark.parametrize("store", ["mlflow_database", "mlflow_files"])
def test_a_deleted_run_is_read_only_by_name(store):
    assert load(TRACKERS / STORES[store], run="deleted").remarks[0] == "The run 'deleted' is marked as deleted."


def test_of_runs_that_share_a_name_the_newest_is_read(tmp_path):
    path = copied(tmp_path, "mlflow_database")
    execute(path, "UPDATE runs SET name = 'same' WHERE name IN ('first', 'second')")
    log = load(path, run="same")
    assert log.loss.steps[-1] == 120
    assert log.remarks[0].startswith("Of 2 runs named 'same', the newest with metrics was read: ")


def test_stores_are_found_from_any_folder_above_them(tmp_path):
    project = shutil.copytree(TRACKERS, tmp_path / "project")
    (project / "wandb/latest-run").symlink_to(RESUMED.parent.name)
    shutil.move(project / "trackio", project / "elsewhere")
    execute(project / "cache.db", "CREATE TABLE metrics (name, size)")
    assert len(find_stores(str(project))) == 4 + 1 + 4 + 1
    assert len(load(project / "wandb").files) == 2
    assert load(project / "wandb/latest-run").loss.steps[0] == 60
    links = [str(path) for path in project.glob("wandb/*/*.wandb")]
    assert len(load_stores("project", links, LogChoice()).files) == 2
    assert load(project).files[0].format == "trackio"
    [experiment] = (project / "mlruns").glob("[0-9]*")
    assert load(experiment).run == "second"
    [run] = (tag.parent.parent for tag in experiment.glob("*/tags/mlflow.runName") if tag.read_text() == "first")
    os.chdir(run)
    assert load(".").run == load("meta.yaml").run == "first"


def test_names_and_first_bytes():
    run = "mlruns/1/" + "a" * 32
    for path in ("x/run-1.wandb", "mlflow.db", "cache/trackio/demo.db", f"{run}/meta.yaml"):
        assert names_a_store(path)
    for path in ("data.db", "mlruns/1/meta.yaml", f"{run}/inputs/{'b' * 32}/meta.yaml", "trackio/demo.db-wal"):
        assert not names_a_store(path)
    assert all(is_store(path.read_bytes()) for path in (FIRST, TRACKERS / "mlflow.db"))
    assert not is_store(b"step,loss\n")


def test_finding_stores_imports_no_reader():
    code = "import sys, tfdebug.loaders.training.logs.trackers.stores; assert 'sqlite3' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", [str(FIRST.relative_to(TRACKERS)), "mlflow.db", "trackio/demo.db", "mlruns"])
def test_a_store_at_a_url(name):
    with serve_web(TRACKERS) as web:
        assert metrics(load(f"{web.url}/{name}", run="first")) == metrics(load(TRACKERS / name, run="first"))


def test_a_tensorboard_run_is_chosen_by_its_folder(tmp_path):
    for name in ("a/version_0", "b/version_0"):
        shutil.copytree(FIXTURES / "logs/trainer/runs/first", tmp_path / name)
    files = [fs.file(path) for path in sorted(tmp_path.glob("*/*/*"))]
    for wanted, name in {None: "b/version_0", "a": "a/version_0", "a/version_0/": "a/version_0"}.items():
        log = load_events(str(tmp_path), files, LogChoice(run=wanted))
        assert (log.run, len(log.files)) == (name, 1)
    with pytest.raises(UnknownRunError, match="choose 'b/version_0' or 'a/version_0' with --run"):
        load_events(str(tmp_path), files, LogChoice(run="c"))


# W&B's file


def field(number, content):
    def varint(value):
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)

    return varint(number << 3 | 2) + varint(len(content)) + content


def history(**row):
    """As W&B's Python writer had it: a `key`, and a dict as one value."""
    items = (field(1, key.encode()) + field(16, json.dumps(value).encode()) for key, value in row.items())
    return field(2, b"".join(field(1, item) for item in items))


def wandb_file(path, *records):
    chunks = (struct.pack("<IHB", zlib.crc32(b"\1" + record), len(record), 1) + record for record in records)
    path.write_bytes(b":W&B\xe1\xbe\0" + b"".join(chunks))
    return path


def test_dicts_media_and_text_as_values(tmp_path):
    extra = {"val": {"loss": 5}, "picture": {"_type": "image-file", "width": 8}, "list": [1], "on": True}
    losses = [2, "NaN", "oops", 1]
    rows = (history(_step=step, loss=loss, **extra) for step, loss in enumerate(losses))
    log = load(wandb_file(tmp_path / "run-a.wandb", *rows))
    assert (log.run, list(metrics(log))) == ("a", ["loss", "val/loss"])
    assert points(log.loss) == exactly({0: 2, 1: math.nan, 3: 1})
    assert log.unread == ["in run-a.wandb, 'loss' is not a number in 1 row"]


def test_a_file_cut_anywhere_keeps_its_whole_records(tmp_path):
    content, whole = FIRST.read_bytes(), points(load(FIRST).loss)
    blocks = range(wandb_records.BLOCK, len(content), wandb_records.BLOCK)
    ends = [*range(12), *range(12, len(content), 997), *(end + near for end in blocks for near in range(-8, 9))]
    cut = 0
    for end in ends:
        (tmp_path / "run.wandb").write_bytes(content[:end])
        try:
            log = load(tmp_path / "run.wandb")
        except EmptyLogError:
            continue
        assert not log.unread
        assert points(log.loss).items() <= whole.items()
        cut += "The last record of run.wandb is cut off, and was skipped." in log.remarks
    assert cut > len(ends) / 2


@settings(max_examples=200)
@given(st.sampled_from([FIRST, RESUMED]), st.floats(0, 1, exclude_max=True), st.integers(0, 7))
def test_a_flipped_bit_is_never_a_silent_pass(tmp_path, path, place, bit):
    content = bytearray(path.read_bytes())
    content[int(place * len(content))] ^= 1 << bit
    (tmp_path / "run.wandb").write_bytes(content)
    log = read_or_refused(tmp_path / "run.wandb")
    assert log is None or "were lost to failed checksums" in log.unread[0]


def test_a_length_that_points_past_the_end_is_no_cut(tmp_path):
    records = [history(_step=step, loss=1) for step in range(3)]
    for damaged_record in (1, 2):
        content = bytearray(wandb_file(tmp_path / "run.wandb", *records).read_bytes())
        content[7 + damaged_record * (7 + len(records[0])) + 5] = 16
        (tmp_path / "run.wandb").write_bytes(content)
        assert load(tmp_path / "run.wandb").unread


def test_reading_goes_on_after_a_zeroed_block(tmp_path):
    content = bytearray(FIRST.read_bytes())
    content[3 * wandb_records.BLOCK : 4 * wandb_records.BLOCK] = bytes(wandb_records.BLOCK)  # within step 20
    (tmp_path / "run.wandb").write_bytes(content)
    log = load(tmp_path / "run.wandb")
    assert (log.loss.steps.tolist(), len(log.unread)) == ([10, 30, 40, 50, 60], 1)


def test_a_record_past_the_limit_is_unread(monkeypatch):
    monkeypatch.setattr(wandb_records, "MAX_RECORD_BYTES", 40_000)
    assert "past the limit of 40,000 bytes" in load(FIRST).unread[0]


def test_a_damaged_file_costs_only_its_own_run(tmp_path):
    folder = copied(tmp_path, "wandb")
    (folder / RESUMED.relative_to(TRACKERS / "wandb")).write_bytes(bytes(100))
    assert not load(folder, run="first").unread
    with pytest.raises(TfdebugError, match=r"run-idsecond\.wandb is damaged: it does not start with W&B's header"):
        load(folder)


# MLflow's files


def mlflow_run(tmp_path, **files):
    (tmp_path / "metrics").mkdir(exist_ok=True)
    (tmp_path / "meta.yaml").write_text("run_id: abc\nrun_name: '7'\nstart_time: 1700000000000\n")
    for name, text in files.items():
        (tmp_path / "metrics" / name).write_text(text)
    return tmp_path


@pytest.mark.parametrize(
    ("text", "expected", "remark"),
    [
        ("1 3.0 5 data 0a1b\r\n2 nan 6 data 0a1b\r\n", {5: 3, 6: math.nan}, None),
        ("2 2.0 6\n1 3.0 5\n3 1.0 7\n", {5: 3, 6: 2, 7: 1}, None),
        ("1 3.0\n2 2.0\n", {1: 3, 2: 2}, "No step was logged with 'loss'"),
        ("1 nan 0\n1 2.0 0\n", {1: math.nan, 2: 2}, "No step was logged with 'loss'"),
        ("1 3.0 10\n2 2.0 2", {10: 3}, "The last line of metrics/loss is cut off"),
    ],
)
def test_the_lines_of_a_metric(tmp_path, text, expected, remark):
    log = load(mlflow_run(tmp_path, loss=text))
    assert (log.run, log.unread, points(log.loss)) == ("7", [], exactly(expected))
    assert log.remarks[0].startswith(remark) if remark else not log.remarks


@pytest.mark.parametrize(
    "line", ["2 2.0", "2 2.3 1.0 4", "17001700000000002 1.0 4", "2 x 2", "\0" * 20, f"2 1 {2**70}"]
)
def test_a_lost_line_is_unread(tmp_path, line):
    log = load(mlflow_run(tmp_path, loss=f"1 3.0 1\n{line}\n3 1.0 3\n"))
    assert (points(log.loss), len(log.unread)) == ({1: 3, 3: 1}, 1)
    assert log.unread[0].startswith("in metrics/loss, ")


def test_a_run_whose_only_metric_is_lost_is_not_empty(tmp_path):
    with pytest.raises(TfdebugError, match="its metrics cannot be read: in metrics/loss, 1 line is cut off"):
        load(mlflow_run(tmp_path, loss="garbage\n"))


# SQLite

NEXT_STEP = {
    "mlflow_database": "INSERT INTO metrics (key, value, timestamp, step, is_nan, run_uuid) "
    "SELECT key, 1, max(timestamp) + 1, max(step) + 1, 0, run_uuid FROM metrics WHERE key = 'train/loss'",
    "trackio": "INSERT INTO metrics (run_id, run_name, timestamp, step, metrics) "
    """SELECT run_id, run_name, timestamp, step + 1, '{"train/loss": 1}' FROM metrics ORDER BY id DESC LIMIT 1""",
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def temporary(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.mark.parametrize("store", NEXT_STEP)
def test_reading_leaves_no_trace(tmp_path, temporary, store):
    folder = tmp_path / "odd ?#% name"
    folder.mkdir()
    path = copied(folder, store)
    before = contents(folder), folder.stat().st_mtime_ns
    folder.chmod(0o555)
    assert load(folder).run == load(path).run == "second"
    folder.chmod(0o755)
    assert (contents(folder), folder.stat().st_mtime_ns) == before
    assert not contents(temporary)


def test_rows_that_are_only_in_the_wal_are_read(tmp_path):
    path = copied(tmp_path, "trackio")
    with closing(sqlite3.connect(path)) as job:
        job.executescript(NEXT_STEP["trackio"])
        job.execute(NEXT_STEP["trackio"])  # This one is not committed.
        before = contents(tmp_path)
        assert load(path).loss.steps[-1] == 121
        assert contents(tmp_path) == before


def test_a_commit_in_which_the_job_died_is_undone_in_a_copy(tmp_path):
    path, dead = copied(tmp_path, "mlflow_database"), tmp_path / "dead"
    with closing(sqlite3.connect(path)) as job:
        job.execute("PRAGMA cache_size = 1")
        job.execute("DELETE FROM metrics")
        job.execute("CREATE TABLE spill AS SELECT zeroblob(200000)")
        dead.mkdir()
        for name in ("mlflow.db", "mlflow.db-journal"):
            shutil.copy(tmp_path / name, dead)
    before = contents(dead)
    assert load(dead).loss.steps[-1] == 120
    assert contents(dead) == before


@pytest.mark.parametrize("store", NEXT_STEP)
def test_a_store_is_read_while_a_job_writes_to_it(tmp_path, store):
    path, stop = copied(tmp_path, store), threading.Event()
    if store == "mlflow_database":
        execute(path, "DELETE FROM metrics WHERE run_uuid IN (SELECT run_uuid FROM runs WHERE name != 'second')")

    def write():
        while not stop.wait(0.002):
            execute(path, NEXT_STEP[store])

    job = threading.Thread(target=write)
    job.start()
    code = (
        "import sys; from tfdebug.loaders.training.logs.trackers.stores import *\n"
        "for _ in range(20):\n"
        "    log = load_stores('', sys.argv[1:], LogChoice())\n"
        "    assert not log.unread and len(log.loss.steps) == log.loss.steps[-1] - 108"
    )
    try:  # SQLite's locks only hold between processes.
        subprocess.run([sys.executable, "-c", code, path], check=True)
    finally:
        stop.set()
        job.join()


def test_a_locked_database_is_not_called_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_SECONDS", 0.01)
    path = copied(tmp_path, "mlflow_database")
    with closing(sqlite3.connect(path)) as job:
        job.execute("BEGIN EXCLUSIVE")
        with pytest.raises(TfdebugError, match=r"mlflow\.db: another program kept it locked"):
            load(path)


@pytest.mark.parametrize(
    "script",
    [
        "CREATE TABLE metrics (name, size)",
        "CREATE VIEW metrics (timestamp, run_name, step, metrics) AS SELECT 1, 2, 3, 4",
    ],
)
def test_another_programs_database(tmp_path, script):
    execute(tmp_path / "other.db", script)
    with pytest.raises(TfdebugError, match=r"other\.db: a SQLite database, but without the tables of MLflow or"):
        load(tmp_path / "other.db")


@pytest.mark.parametrize("missing", [1, 512, 20_000])
@pytest.mark.parametrize("store", NEXT_STEP)
def test_a_cut_database_is_damaged(tmp_path, store, missing):
    path = copied(tmp_path, store)
    os.truncate(path, path.stat().st_size - missing)
    with pytest.raises(TfdebugError, match=r"\.db is damaged: "):
        load(path)


@pytest.mark.parametrize(
    ("store", "script"),
    [
        ("mlflow_database", "UPDATE metrics SET value = 'text' WHERE step = 100 AND key = 'train/loss'"),
        ("trackio", "UPDATE metrics SET metrics = substr(metrics, 1, 20) WHERE step = 100"),
    ],
)
def test_a_malformed_row_is_unread(tmp_path, store, script):
    path = copied(tmp_path, store)
    execute(path, script)
    assert load(path).unread == [f"in {path.name}, rows are malformed: 1"]


@pytest.mark.parametrize("store", NEXT_STEP)
def test_rows_that_the_index_has_lost_are_still_read(tmp_path, store):
    path = copied(tmp_path, store)
    run, schema = "run_id" if store == "trackio" else "run_uuid", "PRAGMA writable_schema = ON; UPDATE sqlite_master"
    with closing(sqlite3.connect(path)) as database:
        names = database.execute("SELECT name FROM sqlite_master WHERE tbl_name = 'metrics' AND sql LIKE '%INDEX%'")
        database.executescript("".join(f"DROP INDEX {name};" for (name,) in names.fetchall()))
    whole = f"CREATE INDEX short ON metrics ({run})"
    execute(path, f"{whole} WHERE step < 100; {schema} SET sql = '{whole}' WHERE name = 'short'")
    assert load(path).loss.steps[-1] == 120


def test_trackio_before_it_had_run_ids(tmp_path):
    rows = """('2025-07-01T10:00:00', 'a', 0, '{"loss": 2}'), ('2025-07-01T10:00:01', 'a', 1, '{"loss": NaN}')"""
    table = "CREATE TABLE metrics (timestamp, run_name, step, metrics)"
    execute(tmp_path / "old.db", f"{table}; INSERT INTO metrics VALUES {rows}")
    assert points(load(tmp_path).loss) == exactly({0: 2, 1: math.nan})


# Fuzzing


def read_or_refused(path):
    try:
        log = load(path)
    except TfdebugError as error:
        refusal = str(error)
    else:
        assert all((np.diff(each.steps) > 0).all() and len(each.steps) == len(each.values) for each in log.metrics)
        return log
    assert refusal.startswith(str(path))
    return None


@settings(max_examples=150)
@pytest.mark.parametrize(
    "source", [RESUMED, TRACKERS / "mlflow.db", TRACKERS / "trackio/demo.db"], ids=lambda p: p.name
)
@given(st.data())
def test_a_damaged_store_is_read_or_refused(tmp_path, source, data):
    (tmp_path / source.name).write_bytes(data.draw(damaged(source.read_bytes())))
    read_or_refused(tmp_path / source.name)


@settings(max_examples=200)
@given(st.data())
def test_damaged_records_with_sound_checksums_are_read_or_refused(tmp_path, data):
    records = list(wandb_records.Records(fs.file(RESUMED)))
    for place in data.draw(st.sets(st.integers(0, len(records) - 1), min_size=1, max_size=8)):
        records[place] = data.draw(damaged(records[place]))
    read_or_refused(wandb_file(tmp_path / "run.wandb", *records))


@settings(max_examples=150)
@given(damaged(b"".join(b"%d %f %d\n" % (1700000000000 + step, 1 / step, step) for step in range(1, 9))), st.binary())
def test_a_damaged_file_store_is_read_or_refused(tmp_path, lines, meta):
    mlflow_run(tmp_path)
    (tmp_path / "metrics/loss").write_bytes(lines)
    (tmp_path / "meta.yaml").write_bytes(b"start_time: " + meta)
    read_or_refused(tmp_path)
