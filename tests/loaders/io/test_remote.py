import os
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec.config
import numpy as np
import pytest
import torch
from every_command import READING_VALUES, report_of, write_inputs
from servers import Reply, s3_environment, serve_s3, serve_web
from training_runs import poisoned_from, trainer_run

import tfdebug
from tfdebug.analyzers.commands.run.options import RunOptions
from tfdebug.analyzers.commands.run.watch import Watch
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.command_names import COMMAND_NAMES
from tfdebug.analyzers.core.gate import Gate
from tfdebug.loaders.io import fs, urls
from tfdebug.loaders.io.remote import rate_limits, remote_file, retries
from tfdebug.loaders.io.sources import read_bytes

from support import FIXTURES, cli, decoder, json_at, normal, save

SECRET = "s3cr3t"
DATA_START = 2**15
"""Past the header of the `model` fixture, and what is fetched with it."""


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def web(tmp_path):
    with serve_web(tmp_path) as server:
        yield server


@pytest.fixture(scope="module")
def s3():
    with serve_s3() as server:
        yield server


@pytest.fixture
def model(tmp_path):
    return save(tmp_path / "model", decoder(), config={"model_type": "llama"})


def assert_same(command, local, url, *options):
    here, there = (cli(command, path, "--format", "json", *options) for path in (local, url))
    assert there.code == here.code < 2, there.err
    assert json_at(there, url, local) == json_at(here, local, local)


def assert_fault(outcome, words):
    assert (outcome.code, outcome.out) == (2, "")
    assert words in outcome.err
    assert len(outcome.err.splitlines()) == 1


def in_data(fault):
    return lambda request: fault if (request.stop or 0) > DATA_START else None


@pytest.mark.parametrize(
    ("command", "path"),
    [
        *(
            ("inspect", path)
            for path in (
                *("demo", "safetensors/sharded", "safetensors/pipeline", "safetensors/dtypes.safetensors"),
                *("torch/lightning.ckpt", "torch/legacy.pth", "keras3/model.keras", "keras2/full.h5"),
                *("numpy/compressed.npz", "numpy/arrays", "gguf/split", "onnx/external", "jax/state.msgpack"),
                *("dcp/grid", "deepspeed/stage3", "quantized/gptq-4", "quantized/fp8-block"),
            )
        ),
        ("optimizer", "deepspeed/stage2"),
        *(("dynamics", f"logs/{path}") for path in ("trainer", "torch", "keras/logs", "keras/training.csv")),
    ],
)
def test_a_url_gives_the_report_that_the_disk_gives(command, path):
    with serve_web(FIXTURES) as web:
        assert_same(command, FIXTURES / path, f"{web.url}/{path}")


def test_s3_gives_the_report_that_the_disk_gives(s3, model):
    assert_same("inspect", model, url := s3.upload(model, "same"))
    assert_same("inspect", model / "model.safetensors", f"{url}/model.safetensors")
    assert_same("inspect", sharded := FIXTURES / "safetensors/sharded", s3.upload(sharded, "sharded"))
    assert tfdebug.compare(model, f"{url}/", expect_equal=True).exit_code == 0


def test_a_run_is_read_where_it_lies_and_only_once(s3, web, tmp_path):
    run = trainer_run(tmp_path / "run", change=poisoned_from(300))
    assert_same("run", run, s3.upload(run, "run"))
    assert_same("run", run, f"{web.url}/run")
    web.requests.clear()
    assert cli("run", f"{web.url}/run", "--print-last-good").out == f"{web.url}/run/checkpoint-200\n"
    assert web.bytes_sent("model.safetensors") <= 4  # a byte of each, with its version


def test_every_other_command_gives_the_report_that_the_disk_gives(s3, web, tmp_path):
    write_inputs(root := tmp_path / "every")
    cli("inspect", FIXTURES / "demo", "-o", root / "saved.json")
    places = f"{web.url}/every", s3.upload(root, "every")
    for line in (
        *READING_VALUES,
        "architecture @/demo",
        "dynamics @/debug",
        "graph @/model.onnx",
        "report @/saved.json",
    ):
        here = report_of(line, root)
        assert [report_of(line, url) for url in places] == [here, here], line


def test_watching_sees_a_new_checkpoint_and_outlasts_a_changing_one(web, tmp_path):
    run = trainer_run(tmp_path / "run")
    (run / "checkpoint-400").rename(tmp_path / "later")
    watch = Watch(RunOptions(path=f"{web.url}/run", cache=False), Gate())
    with Pool() as pool:
        assert [len(watch.poll(pool).checkpoints) for _ in range(2)] == [0, 3]
        (tmp_path / "later").rename(run / "checkpoint-400")
        watch.poll(pool)
        web.fault = in_data("change")
        assert watch.poll(pool) is None
        web.fault = in_data(None)
        assert [row.name for row in watch.poll(pool).checkpoints] == ["checkpoint-400"]


@pytest.mark.parametrize("status_if_absent", [404, 403])
def test_usual_names_are_tried_where_folders_are_not_listed(status_if_absent):
    with serve_web(FIXTURES, lists_folders=False, status_if_absent=status_if_absent) as web:
        for path in ("demo", "demo/model.safetensors", "safetensors/sharded"):
            assert_same("inspect", FIXTURES / path, f"{web.url}/{path}")
        assert_fault(cli("run", f"{web.url}/demo"), "does not list this folder")


def test_a_file_on_s3_needs_no_right_to_list_its_folder(web, model, monkeypatch):
    for name, value in s3_environment(web.url).items():
        monkeypatch.setenv(name, value)
    web.status_if_absent, web.fault = 403, lambda request: 403 if "list-type" in request.query else None
    here, there = (tfdebug.inspect(f"{folder}/model.safetensors") for folder in (model, "s3://model"))
    assert [each.message for each in there.findings] == [each.message for each in here.findings]
    assert there.skipped == here.skipped
    assert web.bytes_sent("config.json")
    assert_fault(cli("inspect", "s3://model/pytorch_model.bin"), "access is denied (403)")


@pytest.mark.parametrize(("setting", "pays"), [("true", True), ("True", True), ("False", False), (None, False)])
def test_a_requester_pays_only_when_asked_to(web, model, monkeypatch, setting, pays):
    for name, value in s3_environment(web.url).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(fsspec.config, "conf", {})
    fsspec.config.set_conf_env(fsspec.config.conf, {"FSSPEC_S3_REQUESTER_PAYS": setting} if setting else {})
    web.status_if_absent = 403
    web.fault = lambda each: (
        Reply(403) if "list-type" in each.query or "x-amz-request-payer" not in each.headers else None
    )
    outcome = cli("inspect", "s3://model/model.safetensors", "--fail-on", "never")
    assert {each.headers.get("x-amz-request-payer") for each in web.requests} == {"requester" if pays else None}
    assert (outcome.code, "FSSPEC_S3_REQUESTER_PAYS=true" in outcome.err) == ((0, False) if pays else (2, True))


@pytest.mark.parametrize(
    ("headers", "waits", "code"),
    [
        ({"RateLimit": '"resolvers";r=0;t=55', "Retry-After": "7"}, [55], 0),
        ({"RateLimit": '"resolvers";r=10;t=55', "Retry-After": "7"}, [7], 0),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, [], 0),
        ({"Retry-After": "86400"}, [], 2),
    ],
)
def test_a_429_is_waited_out_for_as_long_as_it_asks(web, model, monkeypatch, headers, waits, code):
    replies, waited = [Reply(429, headers)], []
    monkeypatch.setattr(rate_limits, "wait_out", lambda limit, is_abandoned: waited.append(limit.seconds))
    web.fault = lambda _: replies.pop() if replies else None
    assert (cli("inspect", f"{web.url}/model", "--fail-on", "never").code, waited) == (code, waits)


def test_a_missing_shard_and_a_cut_file_are_findings_as_on_disk(web, tmp_path):
    folder = shutil.copytree(FIXTURES / "safetensors/sharded", tmp_path / "sharded")
    (folder / "model-00002-of-00003.safetensors").unlink()
    os.truncate(folder / "model-00003-of-00003.safetensors", 0)
    assert_same("inspect", folder, f"{web.url}/sharded")


@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
def test_only_what_is_asked_for_is_fetched(web, tmp_path, suffix):
    tensors = {f"layers.{index}.weight": normal(512, 512, seed=index) for index in range(12)}
    save(tmp_path / "m.safetensors", tensors)
    torch.save({name: torch.from_numpy(value) for name, value in tensors.items()}, tmp_path / "m.pt")
    for options, wanted in ((["--headers-only"], 0), (["--include", "layers.5.*"], 2**20), ([], 12 * 2**20)):
        web.requests.clear()
        assert cli("inspect", f"{web.url}/m.{suffix}", *options).code == 0
        assert wanted <= web.bytes_sent() < wanted + 2**16
    assert len([request for request in web.requests if request.sent > 2**15]) <= 4  # neighbours share a request


def test_architecture_fetches_only_headers(web, model):
    assert_same("architecture", model, f"{web.url}/model")
    assert web.bytes_sent("model.safetensors") < DATA_START


def test_a_plan_has_more_requests_in_flight_than_readers_and_holds_a_bounded_amount(web, tmp_path, monkeypatch):
    monkeypatch.setattr(remote_file, "REQUEST_BYTES", size := 2**18)
    monkeypatch.setattr(remote_file, "MAX_PLANNED_BYTES", 8 * size)
    (tmp_path / "data").write_bytes(data := np.random.default_rng(0).bytes(24 * size))
    with urls.redact_secrets([f"{web.url}/data"]) as (path,):
        file, together = fs.file(path), threading.Barrier(8, timeout=20)
        web.requests.clear()
        web.fault = lambda request: together.wait() * 0 or None if request.start < 8 * size else None
        with remote_file.Plan([[(file, 0, len(data))]]):
            for done, at in enumerate(range(0, len(data), size), 1):
                assert read_bytes(file, at, size) == data[at : at + size]
                assert len(web.requests) <= done + 8
    assert web.bytes_sent() == len(data)


def test_a_wrong_plan_changes_no_byte(web, tmp_path, monkeypatch):
    monkeypatch.setattr(remote_file, "REQUEST_BYTES", 2**13)
    rng = np.random.default_rng(1)
    (tmp_path / "data").write_bytes(data := rng.bytes(2**18))
    with urls.redact_secrets([f"{web.url}/data"]) as (path,):
        file = fs.file(path)
        with remote_file.Plan([[(file, at, at + 9000)] for at in rng.integers(0, len(data), 40).tolist()]) as plan:
            for at, size in rng.integers(0, (len(data) - 20_000, 20_000), (40, 2)).tolist():
                assert read_bytes(file, at, size) == data[at : at + size]
                plan.finish_step()


def test_a_read_outlasts_the_plan_of_another_thread(web, tmp_path, monkeypatch):
    monkeypatch.setattr(remote_file, "REQUEST_BYTES", size := 2**13)
    monkeypatch.setattr(remote_file, "REQUESTS_AT_ONCE", 1)
    (tmp_path / "data").write_bytes(data := np.random.default_rng(2).bytes(2 * size))
    with urls.redact_secrets([f"{web.url}/data"]) as (path,), ThreadPoolExecutor(1) as other:
        file, ended, waiting = fs.file(path), threading.Event(), threading.Event()
        web.fault = lambda _: ended.wait(60) and None
        with remote_file.Plan([[(file, 0, len(data))]]) as plan:
            (queued,) = (request.answer for request in plan._begun if request.start)
            monkeypatch.setattr(queued, "result", lambda result=queued.result: waiting.set() or result())
            read = other.submit(read_bytes, file, size, size)
            assert waiting.wait(60)
        ended.set()
        assert read.result() == data[size:]


def test_a_worker_answers_no_command_from_what_it_kept_of_an_earlier_one(web, model):
    files = []
    for _ in range(2):
        with urls.redact_secrets([f"{web.url}/model/config.json"]) as (path,):
            files.append(fs.file(path))
    assert read_bytes(files[0], 0, 1) == b"{"
    web.fault = lambda _: 403
    with pytest.raises(retries.RefusedError):
        read_bytes(files[1], 0, 1)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (403, "access is denied (403)"),
        (404, "deleted while it was read"),
        (503, "status 503 (5 tries)"),
        ("change", "changed while it was read"),
        ("ignore-range", "ignores Range"),
        ("drop", "connection was dropped"),
        ("stall", "no answer came within 0.2 s"),
    ],
)
@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_each_fault_has_its_own_message(web, model, monkeypatch, scheme, fault, words):
    for name, value in s3_environment(web.url).items():
        monkeypatch.setenv(name, value)
    (model / "model.safetensors").rename(model / "m.safetensors")
    url = f"{web.url}/model/m.safetensors?token={SECRET}" if scheme == "http" else "s3://model/m.safetensors"
    if fault == "stall":  # on a busy machine an earlier request may time out, and the message is the same
        monkeypatch.setenv("TFDEBUG_TIMEOUT", "0.2")
        monkeypatch.setattr(retries, "ATTEMPTS", 2)
    web.fault = lambda request: 403 if "list-type" in request.query else in_data(fault)(request)
    outcome = cli("inspect", url, "--allow-incomplete")
    assert_fault(outcome, words)
    assert SECRET not in outcome.err


def test_a_server_that_drips_meets_a_deadline(web, model, monkeypatch):
    monkeypatch.setenv("TFDEBUG_TIMEOUT", "1")
    monkeypatch.setattr(retries, "DEADLINE_TIMEOUTS", 2)
    monkeypatch.setattr(retries, "MIN_DEADLINE_SECONDS", 0)
    web.fault = in_data("drip")
    assert_fault(cli("inspect", f"{web.url}/model/model.safetensors"), "the answer was not whole within 2 s")
    web.fault = lambda _: None


def test_what_is_absent_refused_or_unknown_is_named(web, s3, model):
    assert_fault(cli("inspect", f"{web.url}/absent.safetensors"), "not found (404)")
    assert_fault(cli("inspect", f"{s3.url}/absent"), "not found (404)")
    assert_fault(cli("inspect", web.url.replace("http", "ftp")), "reads URLs that start with s3://")
    web.fault = lambda _: 403
    assert_fault(cli("inspect", f"{web.url}/model"), "access is denied (403)")
    with serve_web(FIXTURES) as other:
        assert_fault(cli("inspect", f"{other.url}/jax/ocdbt-zarr3"), "Orbax checkpoint is not read from a URL")


def test_an_s3_object_that_is_replaced_is_not_mixed_with_its_successor(s3, model):
    url = s3.upload(model / "model.safetensors", "replaced.safetensors")
    save(model, decoder(seed=1))

    def read_after_replacing():
        with urls.redact_secrets([url]):
            file = fs.file(url)
            s3.upload(model / "model.safetensors", "replaced.safetensors")
            read_bytes(file, DATA_START, 8)

    with pytest.raises(tfdebug.TfdebugError, match="changed while it was read"):
        read_after_replacing()


def test_passing_faults_cost_only_time(web, model):
    seen = []

    def fail_twice(request):
        seen.append(key := (request.path, request.start, request.stop))
        return {1: 503, 2: "drop"}.get(seen.count(key))

    web.fault = fail_twice
    assert_same("inspect", model, f"{web.url}/model")


@pytest.mark.parametrize("path", ["safetensors/sharded", "dcp/fsdp", "onnx/external", "keras2/full.h5"])
def test_no_refused_file_becomes_a_finding_or_a_pass(path):
    with serve_web(FIXTURES) as web:
        assert cli("inspect", f"{web.url}/{path}").code == 0
    last_reads = {each.path: each.start for each in web.requests if each.sent > 1}
    assert last_reads
    for chosen in last_reads.items():

        def refuse(request, chosen=chosen):
            return 403 if (request.path, request.start) == chosen and request.stop > 1 else None

        with serve_web(FIXTURES, fault=refuse) as fresh:
            assert_fault(cli("inspect", f"{fresh.url}/{path}"), "access is denied")


@pytest.mark.parametrize("name", ["300/model.safetensors", "200/optimizer.pt", "400/trainer_state.json"])
def test_a_fault_in_a_run_is_neither_judged_nor_cached(web, tmp_path, name):
    run = trainer_run(tmp_path / "run")
    web.fault = lambda request: "drop" if request.path.endswith(name) and request.stop > 1 else None
    assert_fault(cli("run", f"{web.url}/run"), "connection was dropped")
    web.fault = lambda _: None
    assert_same("run", run, f"{web.url}/run")


def test_secrets_reach_the_server_and_nothing_else(web, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDEBUG_CACHE_DIR", str(cache := tmp_path / "cache"))
    trainer_run(tmp_path / "run", change=poisoned_from(300))
    url = f"{web.url}/run".replace("://", f"://me:{SECRET}@") + f"?sig={SECRET}%2F"
    outcomes = [cli("run", url, "--format", format) for format in ("json", "html", "table")]
    assert outcomes[0].json["inputs"] == [f"{web.url}/run"]
    assert {(each.query, each.headers["Authorization"]) for each in web.requests} == {
        (f"sig={SECRET}%2F", "Basic bWU6czNjcjN0")
    }
    outcomes += [cli("run", url, url), cli("inspect", url, url, "--format", "json"), cli("run", url, f"--log={url}")]
    monkeypatch.delenv("TFDEBUG_TRACEBACK")
    monkeypatch.setattr(fs, "is_folder", lambda _: 1 / 0)
    outcomes.append(cli("inspect", url))
    assert "a bug in tfdebug" in outcomes[-1].err
    assert not any(SECRET in each.out + each.err for each in outcomes)
    entries = [file.read_bytes() for file in (cache / "runs").iterdir()]
    assert entries
    assert not any(SECRET.encode() in entry for entry in entries)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("https://me:p%40ss@host:8443/a@b/m.pt?x=1#y", "https://host:8443/a@b/m.pt"),
        ("https://host:8443/a@b/m.pt", "https://host:8443/a@b/m.pt"),
        ("s3://KEY:se/cret@bucket/m.pt", "s3://bucket/m.pt"),
        ("hf://org/model@refs/pr/1", "hf://org/model@refs/pr/1"),
        ("--log=https://host/log?sig=1", "--log=https://host/log"),
        ("what?/a@b", "what?/a@b"),
    ],
)
def test_what_is_shown_of_a_url(given, shown):
    with urls.redact_secrets([given]) as arguments:
        assert arguments == [shown]


def test_urls_that_differ_only_in_their_queries_stay_apart(web, model):
    url = f"{web.url}/model/model.safetensors"
    web.fault = lambda request: 403 if request.query == "version=2" else None
    with pytest.raises(tfdebug.TfdebugError, match=r"#2/model/model\.safetensors: access is denied"):
        tfdebug.compare(f"{url}?version=1", b=f"{url}?version=2")


def test_a_file_travels_to_another_process_and_shows_no_secret(web, model):
    web.fault = lambda request: None if request.query == SECRET else 403
    with urls.redact_secrets([f"{web.url}/model/config.json?{SECRET}"]) as (path,):
        file = fs.file(path)
    assert SECRET not in repr(file)
    code = "import pickle, sys; from tfdebug.loaders.io.sources import read_bytes as r; "
    code += "f = pickle.load(sys.stdin.buffer); sys.stdout.buffer.write(r(f, 0, f.size))"
    read = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(file), capture_output=True, check=True)
    assert read.stdout == Path(model, "config.json").read_bytes()


def test_a_local_path_imports_nothing_remote_and_no_dask(model):
    code = f"import sys, tfdebug; tfdebug.inspect({str(model)!r}); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"fsspec", "requests", "dask", "distributed", "tfdebug.loaders.io.remote"} & set(loaded)


@pytest.mark.parametrize("name", [*COMMAND_NAMES, "load_report"])
def test_no_function_shows_the_secret_of_a_url(name, web):
    url = f"{web.url}/absent?signature=hunter2"
    arguments = {"compare": [url, url], "fix": [url, "out"], "export": [url, "out"]}.get(name, [url])
    try:
        shown = repr(getattr(tfdebug, name)(*arguments, **({"first": "nan > 0"} if name == "browse" else {})))
    except tfdebug.TfdebugError as error:
        shown = str(error)
    assert "absent" in shown
    assert "hunter2" not in shown
    assert "only the commands" not in shown


def test_a_missing_library_names_the_extra(web, monkeypatch):
    monkeypatch.setitem(sys.modules, "requests", None)
    assert_fault(cli("inspect", f"{web.url}/model"), "its extra `remote`")
