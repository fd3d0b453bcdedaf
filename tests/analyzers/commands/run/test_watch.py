import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from job_outputs import backdate, steps, traceback, write
from training_logs import falling
from training_runs import from_step, healthy_rows, poisoned_from, trainer_run, trajectory, write_checkpoint, write_jsonl

import tfdebug
from tfdebug.analyzers.commands.run.options import RunOptions
from tfdebug.analyzers.commands.run.watch import PATIENCE_SECONDS, Watch
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate
from tfdebug.loaders.io.disk_cache import DiskCache
from tfdebug.loaders.io.sources import LocalFile

from support import COMMAND, cli, save


@pytest.fixture
def opened(monkeypatch):
    """The checkpoints whose tensor files get opened."""
    names, original = set(), LocalFile.open

    def spy(file):
        names.update([Path(file.path).parent.name] * file.path.endswith((".safetensors", ".pt")))
        return original(file)

    monkeypatch.setattr(LocalFile, "open", spy)
    return names


def test_a_second_look_reads_nothing_and_a_new_checkpoint_only_its_predecessor(tmp_path, opened):
    *earlier, (step, weights) = trajectory()
    first = tfdebug.run(trainer_run(tmp_path, course=earlier, change=poisoned_from(200, "model.norm.weight")))
    listing = sorted(tmp_path.rglob("*"))
    opened.clear()
    assert (tfdebug.run(tmp_path), opened, sorted(tmp_path.rglob("*"))) == (first, set(), listing)
    shutil.rmtree(tmp_path)
    tfdebug.run(trainer_run(tmp_path, course=earlier))
    write_checkpoint(tmp_path, step, weights, healthy_rows())
    opened.clear()
    assert tfdebug.run(tmp_path).verdict == "pass"
    assert opened == {"checkpoint-300", "checkpoint-400"}
    tfdebug.run(tmp_path, cache=False)
    assert len(opened) == 4


def test_a_file_rewritten_under_its_old_size_and_date_is_read_again(tmp_path):
    path = trainer_run(tmp_path) / "checkpoint-400/model.safetensors"
    assert tfdebug.run(tmp_path).verdict == "pass"
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.float32("nan").tobytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert tfdebug.run(tmp_path).verdict == "fail"


def test_a_damaged_cache_costs_only_time_and_a_full_one_drops_the_oldest(tmp_path, monkeypatch):
    expected = tfdebug.run(trainer_run(tmp_path / "run"))  # also loads the kernels, from the usual cache
    monkeypatch.setenv("TFDEBUG_CACHE_DIR", str(tmp_path / "cache"))
    tfdebug.run(tmp_path / "run")
    entries = sorted((tmp_path / "cache/runs").iterdir())
    for age, entry in enumerate(entries):
        entry.write_bytes(entry.read_bytes()[: age * 20])
    assert (len(entries), tfdebug.run(tmp_path / "run")) == (7, expected)
    for age, entry in enumerate(entries):
        os.utime(entry, (0, 1000 - age))
    DiskCache("runs").trim(sum(max(each.stat().st_size, 512 * each.stat().st_blocks) for each in entries[:2]))
    assert sorted((tmp_path / "cache/runs").iterdir()) == entries[:2]


class Watcher:
    def __init__(self, folder):
        self.now = 0
        self._watch = Watch(RunOptions(path=folder, cache=False), Gate(), lambda: self.now)

    def news(self, wait=0):
        """Polls twice, since a checkpoint is read only once it has stood still."""
        self.now += wait
        with Pool() as pool:
            polls = [self._watch.poll(pool) for _ in range(2)]
        self.last = polls[-1]
        return [f.rule for news in polls if news for f in news.findings if f.severity != "info"]


def test_a_watch_waits_for_a_save_survives_rotation_and_tells_each_finding_once(tmp_path, opened):
    run, rows = tmp_path / "run", healthy_rows()
    watcher = Watcher(run)
    assert watcher.news() == []
    for step, weights in trajectory():
        weights = poisoned_from(300)(step, weights)
        save(run / f"checkpoint-{step}", weights)
        model = run / f"checkpoint-{step}/model.safetensors"
        model.write_bytes(model.read_bytes()[:5000])
        assert watcher.news(10) == []
        write_checkpoint(run, step, weights, rows)
        opened.clear()
        assert watcher.news(10) == ["non-finite"] * (step == 300)
        assert opened <= {f"checkpoint-{step}", f"checkpoint-{step - 100}"}
        if step > 200:
            (run / f"checkpoint-{step - 200}/model.safetensors").unlink()
            assert watcher.news(10) == []
            shutil.rmtree(run / f"checkpoint-{step - 200}")
        assert watcher.news(PATIENCE_SECONDS) == []
        assert watcher.last.report.last_good_checkpoint == (None if step == 400 else f"checkpoint-{min(step, 200)}")


def test_a_save_that_never_finishes_is_reported_in_the_end(tmp_path):
    (trainer_run(tmp_path) / "checkpoint-400/optimizer.pt").unlink()
    watcher = Watcher(tmp_path)
    assert (watcher.news(), watcher.news(PATIENCE_SECONDS), watcher.news(PATIENCE_SECONDS)) == (
        [],
        ["damaged-file"],
        [],
    )


@pytest.mark.parametrize("recovers", [True, False])
def test_a_spike_in_progress_is_not_yet_a_divergence(tmp_path, recovers):
    loss = from_step(200, falling(), 9)
    rows = healthy_rows(loss=from_step(212, loss, falling()) if recovers else loss)
    watcher, told = Watcher(tmp_path), []
    for count in range(190, 260, 3):
        write_jsonl(tmp_path / "log.jsonl", rows[:count])
        told += watcher.news(1)
    assert ("divergence" in told) != recovers
    assert len(told) == len(set(told))


def test_a_watch_tells_each_crash_once_and_waits_on_an_error_that_may_only_be_logged(tmp_path):
    watcher, text = Watcher(tmp_path), ""
    for more, wait, expected in [
        (steps(1, 50) + traceback(outermost="load"), 1, []),
        (steps(51, 90) + traceback(), 1, ["crashed"]),
        ("", 1000, []),
        (steps(81, 131) + traceback("KeyError: 1", outermost="main"), 1, []),
        ("", PATIENCE_SECONDS, ["crashed"]),
    ]:
        write(tmp_path, {"a.out": (text := text + more)})
        assert watcher.news(wait) == expected


def test_a_crash_is_told_once_the_checkpoints_have_been_read(tmp_path):
    write(trainer_run(tmp_path), {"a.err": traceback()})
    outcome = cli("run", tmp_path, "--watch", "--exit-on-fail", "--format", "json", "--interval", "0.05")
    told = json.loads(outcome.out.splitlines()[-1])
    assert (outcome.code, told["rule"], told["last_good_checkpoint"]) == (1, "crashed", "checkpoint-400")


@pytest.mark.parametrize(("pause", "last", "expected"), [(10, 131, ["unfinished"]), (200, 131, []), (10, 200, [])])
def test_a_watch_tells_of_a_run_that_goes_quiet_for_its_own_pace(tmp_path, pause, last, expected):
    watcher = Watcher(tmp_path)
    for step in range(last - 5, last + 1):
        backdate(write(tmp_path, {"a.out": steps(1, step)}), last - step)
        assert watcher.news(pause) == []
    assert (watcher.news(100), watcher.news(100), watcher.news(100)) == ([], expected, [])


def test_the_command_streams_json_and_exits_on_a_failure(tmp_path):
    trainer_run(tmp_path, course=trajectory((100, 200)))
    arguments = ["run", tmp_path, "--watch", "--exit-on-fail", "--format", "json", "--interval", "0.05"]
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watch:
        try:
            assert any("checkpoint-200: good" in line for line in watch.stderr)
            step, weights = next(trajectory((300,)))
            write_checkpoint(tmp_path, step, poisoned_from(300)(step, weights), healthy_rows())
            out, _ = watch.communicate(timeout=120)
        finally:
            watch.kill()
    (failure,) = (line for line in map(json.loads, out.splitlines()) if line["severity"] == "error")
    assert (watch.returncode, failure["rule"], failure["last_good_checkpoint"]) == (1, "non-finite", "checkpoint-200")


@pytest.mark.parametrize(("first_bad", "expected"), [(300, "checkpoint-200"), (100, None)])
def test_print_last_good(tmp_path, first_bad, expected):
    outcome = cli("run", trainer_run(tmp_path, change=poisoned_from(first_bad)), "--print-last-good")
    assert (outcome.code, outcome.out) == ((0, f"{tmp_path / expected}\n") if expected else (1, ""))


@pytest.mark.parametrize("format", ["table", "markdown", "html", "junit", "github"])
def test_every_format_shows_a_saved_run_as_it_did_the_folder(tmp_path, format):
    rows = healthy_rows(loss=from_step(251, falling(), 40), learning_rate=from_step(250, np.full(400, 1e-3), 0.5))
    run = trainer_run(tmp_path / "run", rows, change=poisoned_from(400))
    direct = cli("run", run, "--format", format)
    assert cli("run", run, "-o", "saved.json").code == direct.code == 1
    assert cli("report", "saved.json", "--format", format).out == direct.out
    assert "lr-discontinuity" in direct.out


@pytest.mark.parametrize(
    "flags",
    [
        ["--exit-on-fail"],
        ["--watch", "--format", "html"],
        ["--include", "nothing"],
        ["--loss", "x"],
        ["--log", "x.csv"],
    ],
)
def test_options_that_cannot_work_are_refused(tmp_path, flags):
    outcome = cli("run", trainer_run(tmp_path), *flags)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)


def test_a_log_that_has_only_begun_is_no_news(tmp_path):
    write_jsonl(tmp_path / "log.jsonl", healthy_rows()[:3])
    with Pool() as pool:
        news = Watch(RunOptions(path=tmp_path), Gate()).poll(pool)
    assert (news.findings, news.unread) == ([], [])
