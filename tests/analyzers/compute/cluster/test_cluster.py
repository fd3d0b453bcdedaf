import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
from dask_cluster import running_cluster, wait_until
from every_command import READING_VALUES, report_of, write_inputs
from servers import serve_s3, serve_web
from training_runs import trainer_run

import tfdebug
from tfdebug.analyzers.compute.cluster import connection, executor, worker
from tfdebug.analyzers.compute.measure.scan import measure
from tfdebug.analyzers.compute.measure.tasks import PIECE
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.io.remote.remote_file import RemoteFile

from support import COMMAND, FIXTURES, cli, decoder, json_at, normal, save

DEMO = FIXTURES / "demo"


@pytest.fixture(scope="module")
def s3():
    with serve_s3() as server:
        yield server


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, s3):
    """Its workers inherit the S3 server's address."""
    with running_cluster(tmp_path_factory.mktemp("workers")) as running:
        yield running


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serve_web(tmp_path) as server:
        yield server


@pytest.fixture
def small_bundles(monkeypatch):
    monkeypatch.setattr(executor, "_MIN_BUNDLE_BYTES", 1)


@pytest.fixture
def impatient():
    with dask.config.set({"distributed.comm.timeouts.connect": "1s"}):
        yield


@pytest.fixture
def replies(monkeypatch):
    """The size of each reply from a worker."""
    sizes, wait_for = [], connection.Connection._wait_for

    def noted(self, future):
        sizes.append(len((reply := wait_for(self, future))[2]))
        return reply

    monkeypatch.setattr(connection.Connection, "_wait_for", noted)
    return sizes


def assert_same_report(address, *arguments):
    here, there = (cli(*arguments, "--format", "json", *more) for more in ([], ["--cluster", address]))
    assert here.out
    assert there == here
    return there


def error_of(*arguments):
    outcome = cli(*arguments)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    return outcome.err


def test_every_format_gives_the_same_report_by_relative_paths(cluster, replies):
    os.symlink(FIXTURES, "here")
    names = "demo dcp/grid deepspeed/stage3 gguf/split jax/ocdbt-zarr3 jax/chunked.msgpack keras3/model.keras"
    names += " keras2/full.h5 megatron/torch_dist numpy/compressed.npz onnx/external quantized/awq quantized/bnb-nf4"
    names += " torch/legacy.pth torch/lightning.ckpt"
    paths = [f"here/{name}" for name in names.split()]
    assert_same_report(cluster.address, "inspect", *paths, "--verify")
    assert len(replies) >= len(paths)


def test_every_command_gives_the_same_report(cluster, replies, small_bundles, tmp_path):
    write_inputs(tmp_path)
    for line in READING_VALUES:
        replies.clear()
        assert report_of(line, tmp_path, "--cluster", cluster.address) == report_of(line, tmp_path), line
        assert replies, line


def test_figures_are_the_same_to_the_bit_whole_or_in_pieces(cluster, replies, monkeypatch, tmp_path):
    path = save(tmp_path / "w.safetensors", {"w": normal(PIECE // 1000 + 50, 1000), "v": normal(300, 300).round(2)})
    tensors, returned = load_checkpoint(path, None, None).tensors, []
    with Pool() as pool:
        expected = measure(tensors, pool).stats
    for bundle_bytes in (1, 2**28):
        monkeypatch.setattr(executor, "_MIN_BUNDLE_BYTES", bundle_bytes)
        with Pool(cluster=cluster.address) as pool:
            assert measure(tensors, pool).stats.tobytes() == expected.tobytes()
        returned.append(sum(replies))
        replies.clear()
    assert returned[1] < 10_000 < returned[0] < path.stat().st_size / 100


def test_damage_that_a_worker_meets_is_the_same_finding(cluster):
    np.savez_compressed("w.npz", good=normal(8, 8), bad=normal(300, 300))
    with open("w.npz", "r+b") as file:
        file.seek(200_000)
        file.write(bytes(64))
    assert assert_same_report(cluster.address, "inspect", "w.npz").json["findings"][0]["rule"] == "damaged-file"


def test_arrays_in_memory_are_measured_here(cluster, replies):
    weights = decoder()
    assert tfdebug.inspect(weights, cluster=cluster.address) == tfdebug.inspect(weights)
    assert not replies


def test_progress_reaches_the_total_and_workers_close_their_files(cluster, small_bundles, tmp_path):
    tensors, steps = load_checkpoint(save(tmp_path, decoder(width=192)), None, None).tensors, []
    with Pool(None, lambda *step: steps.append(step), cluster.address) as pool:
        measure(tensors, pool)
    assert steps == sorted(steps)
    assert steps[0][0] < steps[-1][0] == steps[-1][1] == sum(tensor.nbytes for tensor in tensors)
    held = [file.path for each in cluster.workers.values() for file in psutil.Process(each.pid).open_files()]
    assert not [path for path in held if path.startswith(str(tmp_path))]


def test_one_model_from_disk_http_s3_and_a_cluster_that_loses_a_worker(cluster, web, s3, small_bundles, tmp_path):
    weights = decoder(width=128)
    weights["model.layers.3.mlp.up_proj.weight"][5, 7] = np.nan
    weights["model.layers.1.mlp.down_proj.weight"] = weights["model.layers.0.mlp.down_proj.weight"]
    folder = str(save(tmp_path / "model", weights))

    def report(place, *options):
        outcome = cli("inspect", place, "--format", "json", *options)
        assert outcome.code == 1, outcome.err
        return json_at(outcome, place, "MODEL")

    expected, places = report(folder), [folder, f"{web.url}/model", s3.upload(folder, "model")]
    assert [finding["rule"] for finding in expected["findings"]] == ["non-finite", "duplicate-tensor"]
    for place in places:
        assert report(place) == expected
        assert report(place, "--cluster", cluster.address) == expected
    with cluster.losing_a_worker():
        assert report(places[-1], "--cluster", cluster.address) == expected


def test_only_workers_fetch_the_values_and_they_have_the_signature(cluster, web, tmp_path, monkeypatch):
    path = save(tmp_path / "w.safetensors", decoder(width=128))
    web.fault = lambda request: None if request.query == "signature=s3cr3t" else 403
    fetched, fetch = [], RemoteFile.fetch
    monkeypatch.setattr(RemoteFile, "fetch", lambda file, a, b: fetched.append(b - a) or fetch(file, a, b))
    arguments = ["inspect", f"{web.url}/w.safetensors?signature=s3cr3t", "--cluster", cluster.address]
    assert cli(*arguments).code == 0
    assert sum(fetched) < 2**16 < path.stat().st_size <= web.bytes_sent()

    web.fault = lambda request: 403 if (request.stop or 0) > 2**16 else None
    error = error_of(*arguments)
    assert "access is denied (403)" in error
    assert "on the worker tcp://127.0.0.1:" in error
    assert "s3cr3t" not in error


@pytest.mark.skipif(sys.platform != "linux", reason="/proc/self/cwd is another folder for each process")
def test_workers_that_cannot_see_the_path(cluster):
    shutil.copytree(DEMO, "demo")
    shutil.copytree(FIXTURES / "jax" / "ocdbt-zarr3", "orbax")
    trainer_run(Path("run"))
    for command, name in (("inspect", "demo"), ("inspect", "orbax"), ("run", "run")):
        error = error_of(command, f"/proc/self/cwd/{name}", "--cluster", cluster.address)
        assert "the worker tcp://127.0.0.1:" in error
        assert f"cannot see /proc/self/cwd/{name}" in error

    shutil.copytree("demo", cluster.folder / "demo")
    os.utime(cluster.folder / "demo" / "model.safetensors", (1, 1))
    assert "sees another file" in error_of("inspect", "/proc/self/cwd/demo", "--cluster", cluster.address)


def test_a_file_that_changes_is_not_blamed_on_the_cluster(cluster, tmp_path):
    path = save(tmp_path / "w.safetensors", decoder())
    tensors = load_checkpoint(path, None, None).tensors
    os.truncate(path, 100)
    with pytest.raises(tfdebug.TfdebugError, match="shrank"), Pool(cluster=cluster.address) as pool:
        measure(tensors, pool)


def test_workers_of_another_version(cluster, monkeypatch):
    theirs = worker.build()
    monkeypatch.setattr(worker, "build", lambda: "9.9")
    assert f"runs tfdebug {theirs}, and this is 9.9" in error_of("inspect", DEMO, "--cluster", cluster.address)


def test_workers_without_tfdebug(cluster):
    def swap(name=worker.__name__):
        sys.modules[name], sys.hidden = getattr(sys, "hidden", None), sys.modules.get(name)

    cluster.run(__import__, worker.__name__)
    cluster.run(swap)
    try:
        assert "a worker lacks tfdebug" in error_of("inspect", DEMO, "--cluster", cluster.address)
    finally:
        cluster.run(swap)


def test_a_scheduler_that_does_not_answer(impatient):
    with socket.socket() as unanswering:
        unanswering.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unanswering.getsockname()[1]}"
        assert f"{address}: no Dask scheduler answered in 1 s" in error_of("inspect", DEMO, "--cluster", address)


def test_a_scheduler_without_workers_and_then_one_that_dies(tmp_path):
    with running_cluster(tmp_path, workers=0) as empty:
        with connection.connect(empty.address, None) as connected:
            connected._patience = 0.3
            with pytest.raises(tfdebug.TfdebugError, match="no worker for"), Pool(cluster=connected) as pool:
                measure(load_checkpoint(DEMO, None, None).tensors, pool)
        with connection.connect(empty.address, None) as connected:
            connected._threads, connected._counted_at = 1, float("inf")  # so that a task waits on the scheduler
            threading.Timer(0.3, empty.scheduler.kill).start()
            with pytest.raises(tfdebug.TfdebugError, match="was lost"), Pool(cluster=connected) as pool:
                measure(load_checkpoint(DEMO, None, None).tensors, pool)


@pytest.mark.parametrize("address", ["", "locale", "inproc://x:1", "http://127.0.0.1:8787", "127.0.0.1:99999"])
def test_what_is_no_address(address):
    assert "must be `local` or an address" in error_of("inspect", DEMO, "--cluster", address)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "extra `cluster`" in error_of("inspect", DEMO, "--cluster", "local")


def test_ctrl_c_does_not_wait_for_the_workers(cluster):
    workers = [psutil.Process(each.pid) for each in cluster.workers.values() if each.poll() is None]
    command = [*COMMAND, "inspect", DEMO, "--cluster", cluster.address]
    with cluster.client() as client:
        wait_until(lambda: not any(client.processing().values()))
        try:
            for each in workers:
                each.suspend()
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
                wait_until(lambda: any(client.processing().values()))
                process.send_signal(signal.SIGINT)
                assert (process.wait(60), process.stderr.read()) == (130, "")
        finally:
            for each in workers:
                each.resume()


def test_a_watch_has_one_local_cluster_on_loopback_and_ends_it(tmp_path, monkeypatch):
    monkeypatch.delenv("TFDEBUG_TRACEBACK")
    monkeypatch.setenv("TMPDIR", os.getcwd())
    run = trainer_run(tmp_path / "run")
    command = [*COMMAND, "run", run, "--watch", "--interval", "0.05", "--no-cache", "--cluster", "local", "--threads=1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("checkpoint-400" in line for line in process.stderr)
            started = psutil.Process(process.pid).children(recursive=True)
            listening = [c.laddr.ip for each in started for c in each.net_connections() if c.status == "LISTEN"]
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (130, "")
    assert set(listening) == {"127.0.0.1"}
    wait_until(lambda: not any(map(is_alive, started)))
    assert not os.listdir()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
