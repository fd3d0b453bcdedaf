"""`hf://` against a mock. Each command is a process, since huggingface_hub reads its endpoint on import."""

import json
import signal
import subprocess
import sys

import pytest
from mock_hub import SIGNATURE, TOKEN, serve_hub, too_many_requests
from servers import Reply

from tfdebug.loaders.io.remote import rate_limits

from support import cli, decoder, save

MODEL, BUCKET = "hf://org/model", "hf://buckets/org/bucket"
WEIGHTS = "model.safetensors"
SMALL_REQUESTS = """
from tfdebug.loaders.io.remote import rate_limits, remote_file
remote_file.REQUEST_BYTES, rate_limits.MARGIN_SECONDS = 2**12, 0
"""
MAIN = "from tfdebug.cli.main import main; main()"


@pytest.fixture
def hub(tmp_path):
    with serve_hub(save(tmp_path / "model", decoder(), config={"model_type": "made-up"})) as mock:
        yield mock


def start(hub, *arguments, code=MAIN):
    line = [sys.executable, "-c", SMALL_REQUESTS + code, *arguments]
    environment = hub.environment(hub.web.root.parent / "home")
    return subprocess.Popen(line, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def inspect(hub, url, code=MAIN):
    """Returns the exit code and stderr, and checks that a report is the one that the disk gives."""
    with start(hub, "inspect", url, "--format", "json", code=code) as process:
        out, err = process.communicate()
    if process.returncode < 2:
        root = MODEL if url.startswith(MODEL) else BUCKET
        here = cli("inspect", url.replace(root, str(hub.web.root)), "--format", "json")
        assert json.loads(out.replace(root, str(hub.web.root))) == here.json
    assert SIGNATURE not in out + err
    assert TOKEN not in out + err
    return process.returncode, err


@pytest.mark.parametrize("url", [MODEL, BUCKET])
def test_a_scan_longer_than_the_window_resolves_once_and_keeps_the_token_on_the_hub(hub, url):
    hub.window = 10
    assert inspect(hub, url) == (0, "")
    assert (hub.resolved[WEIGHTS], hub.refusals, len(hub.storage.requests) > 2 * hub.window) == (1, 0, True)
    assert {each.headers.get("authorization") for each in hub.web.requests} == {f"Bearer {TOKEN}"}
    assert not [each for each in hub.storage.requests if TOKEN in str(each)]


def test_an_expired_address_is_renewed_and_a_used_up_window_waited_out(hub):
    hub.window, hub.lifetime = 2, 40
    code, err = inspect(hub, MODEL, "import logging; logging.basicConfig(level='INFO')\n" + MAIN)
    assert (code, hub.refusals > 0, "rate limit is used up (429); waiting" in err) == (0, True, True), err
    assert 1 < hub.resolved[WEIGHTS] <= len(hub.storage.requests) / hub.lifetime + 1


def test_a_limit_on_the_api_is_waited_out(hub):
    replies = [too_many_requests(0)] * rate_limits.MAX_WAITS
    hub.fault = lambda _: replies and replies.pop()
    code, err = inspect(hub, MODEL)
    assert (code, set(err.splitlines())) == (0, {"tfdebug: the server's rate limit is used up (429); waiting 0 s"})


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (too_many_requests(0), "the Hub allows more with a token (HF_TOKEN) (6 tries)"),
        (Reply(403), "access is denied (403)"),
        (Reply(307, {"Location": "?again"}), "redirects it more than 10 times"),
    ],
)
def test_a_hub_that_keeps_refusing_ends_the_command(hub, reply, words):
    hub.fault = lambda request: "/resolve/" in request.path and reply
    code, err = inspect(hub, MODEL)
    assert (code, words in err.splitlines()[-1]) == (2, True)


def test_an_address_that_never_works_is_a_refusal(hub):
    hub.lifetime = 0
    code, err = inspect(hub, MODEL)
    assert (code, "access is denied (403)" in err, hub.resolved[WEIGHTS]) == (2, True, 3)


@pytest.mark.parametrize(
    ("code", "status"),
    [(MAIN, 130), (f"import tfdebug; tfdebug.inspect({MODEL!r})", -signal.SIGINT)],
    ids=["command", "function"],
)
def test_ctrl_c_ends_a_wait_in_the_middle_of_a_scan(hub, code, status):
    hub.lifetime = 20
    hub.fault = lambda request: request.path.endswith(WEIGHTS) and hub.resolved[WEIGHTS] and too_many_requests(590)
    with start(hub, "inspect", MODEL, code=code) as process:
        try:
            assert "waiting 590 s" in process.stderr.readline()
            process.send_signal(signal.SIGINT)
            assert "(429)" not in process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode == status


def test_a_file_in_a_folder_of_a_bucket_is_read(hub):
    save(hub.web.root / "run 1" / "step-5", decoder(seed=1), config={"model_type": "made-up"})
    assert inspect(hub, f"{BUCKET}/run 1/step-5/{WEIGHTS}") == (0, "")


def test_a_file_that_is_replaced_in_a_bucket_is_not_mixed_with_its_successor(hub):
    def replace_once_resolved(request):
        if request.path.endswith(WEIGHTS) and hub.resolved[WEIGHTS] == 1:
            save(hub.web.root.parent / "next", decoder(seed=1)).joinpath(WEIGHTS).replace(hub.web.root / WEIGHTS)

    hub.lifetime, hub.fault = 20, replace_once_resolved
    code, err = inspect(hub, BUCKET)
    assert (code, "changed while it was read" in err) == (2, True), err


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("hf://buckets/org", "name a bucket as"),
        ("hf://buckets/org/absent", "not found"),
        ("hf://org/absent", "not found"),
    ],
)
def test_what_is_no_bucket_or_repository_is_named(hub, url, words):
    code, err = inspect(hub, url)
    assert (code, words in err) == (2, True), err
