import errno
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

import tfdebug
from tfdebug.analyzers.common.export import target
from tfdebug.loaders.io import posix

from support import cli, decoder, normal, only, save

pytestmark = pytest.mark.parametrize("command", ["export", "fix"])


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "model", decoder(layers=2), config={"model_type": "own"})


def assert_refused(outcome, words, source):
    assert (outcome.code, len(outcome.err.splitlines())) == (2, 1)
    assert words in outcome.err
    assert os.listdir(source.parent) == ["model"]


def after_writing(monkeypatch, action):
    write_files = target.write_files
    monkeypatch.setattr(target, "write_files", lambda *arguments: (write_files(*arguments), action()))


@pytest.mark.parametrize(
    ("place", "words"),
    [
        ("{}/model", "exists already"),
        ("{}", "exists already"),
        ("{}/model/new", "lies inside"),
        ("link/deep/new", "lies inside"),
        ("dangling", "exists already"),
        ("s3://bucket/new", "on this machine"),
        ("", "on this machine"),
    ],
)
def test_a_target_must_be_new_and_outside_the_source(command, place, words, source):
    os.symlink(source, "link")
    os.symlink("nowhere", "dangling")
    assert_refused(cli(command, source, place.format(source.parent)), words, source)
    assert sorted(os.listdir(source)) == ["config.json", "model.safetensors"]


def test_free_space_is_checked_first(command, source, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr(target, "write_files", None)
    assert_refused(cli(command, source, source.parent / "out"), "its disk has 1 kB free", source)


def test_a_disk_that_fills_up_leaves_nothing(command, source, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(posix, "start_writing_out", fail)
    assert_refused(cli(command, source, source.parent / "new/out"), "no space left", source)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_source_that_changes_meanwhile_is_an_error(command, name, source, monkeypatch):
    after_writing(monkeypatch, lambda: os.utime(source / name, (1, 1)))
    assert_refused(cli(command, source, source.parent / "out"), f"{name}: the file changed", source)


def test_a_target_that_appears_meanwhile_is_left_alone(command, source, monkeypatch):
    after_writing(monkeypatch, lambda: os.mkdir("out"))
    assert cli(command, source, "out").code == 2
    assert (os.listdir(), os.listdir("out")) == (["out"], [])


def signalled_while_writing(command, source, number):
    code = (
        "import os, time; from tfdebug.loaders.io import posix; from tfdebug.cli.main import main\n"
        f"def stop(*_): time.sleep(0.3); os.kill(os.getpid(), {int(number)}); time.sleep(60)\n"
        "posix.start_writing_out = stop; main()"
    )
    return subprocess.run([sys.executable, "-c", code, command, source, "out", "--threads", "1"], capture_output=True)


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM), (signal.SIGHUP, -signal.SIGHUP)]
)
def test_an_interrupt_leaves_nothing(command, number, status, source):
    done = signalled_while_writing(command, source, number)
    assert (done.returncode, done.stderr, os.listdir()) == (status, b"", [])


def test_what_a_kill_leaves_is_hidden_and_the_next_run_removes_it(command, source):
    assert signalled_while_writing(command, source, signal.SIGKILL).returncode == -signal.SIGKILL
    assert [name[0] for name in os.listdir()] == ["."]
    assert cli(command, source, "other").code == 0
    assert os.listdir() == ["other"]


def test_the_draft_of_a_run_that_is_alive_is_not_removed(command, source):
    with pytest.raises(FileExistsError), target.atomic_folder("out") as other:  # noqa: PT012 - it raises on leaving
        assert cli(command, source, "out").code == 0
        assert other.is_dir()


def test_a_name_never_becomes_a_path(command, tmp_path):
    tensors = {name: normal(8, 8, seed=i) for i, name in enumerate(["../up", "/etc/x", "a/b", "line\nbreak", 'q"'])}
    assert getattr(tfdebug, command)(tensors, tmp_path / "out", max_shard_size=1).written
    written = {name: t for file in (tmp_path / "out").glob("model-*") for name, t in load_file(file).items()}
    np.testing.assert_equal(written, tensors)
    assert len(list(tmp_path.rglob("*"))) == 1 + len(tensors) + 1


def test_a_cut_file_is_written_only_on_request_and_never_passes(command, source):
    os.truncate(source / "model.safetensors", (source / "model.safetensors").stat().st_size - 8)
    function = getattr(tfdebug, command)
    (lost,) = only(refused := function(source, "out"), "damaged-file", "error").tensors
    assert (refused.exit_code, refused.written, os.listdir()) == (1, False, [])
    assert (function(source, "out", ignore="damaged-file").exit_code, os.listdir()) == (2, [])
    forced = function(source, "out", allow_errors=True)
    assert (forced.exit_code, forced.written, forced.complete) == (1, True, False)
    assert load_file("out/model.safetensors").keys() == decoder(layers=2).keys() - {lost}


@pytest.mark.parametrize("format", ["table", "markdown", "html", "junit", "github"])
def test_every_reporter_shows_the_report_and_its_saved_copy(command, format, source):
    assert cli(command, source, "out", "--rename", "^model=<b>", "-o", "saved.json").code == 0
    shown = cli("report", "saved.json", "--format", format)
    assert shown.code == 0
    assert "20 tensors" in shown.out or format in ("junit", "github")
    assert "is now <b>" not in shown.out or format == "table"
