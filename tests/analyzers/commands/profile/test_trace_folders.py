import gzip
import json
from pathlib import Path

import pytest
from profiler_files import steps_of, write_trace
from servers import serve_web

from tfdebug import memory, profile
from tfdebug.loaders import limits

from support import cli, decoder, only, save

EVENTS = steps_of(10, 20, 30)
TRACE = json.dumps({"schemaVersion": 1, "traceEvents": EVENTS}).encode()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "rank-0.json").write_bytes(TRACE)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rank-1.json.gz", gzip.compress(TRACE)),
        ("NO_SUFFIX", TRACE),
        ("bare.txt", json.dumps(EVENTS).encode()),
        ("wide.json", TRACE.decode().encode("utf-16")),
        ("marked.json", TRACE.decode().encode("utf-8-sig")),
        ("long.json", json.dumps({"distributedInfo": list(range(10**5)), "traceEvents": EVENTS}).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_trace_is_known_under_any_name(folder, name, content):
    (folder / name).write_bytes(content)
    with serve_web(folder) as web:
        for report in (profile(folder), profile(web.url)):
            assert (report.verdict, len(report.sources), len(report.steps)) == ("pass", 2, 6)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("execution_trace.json", b'{"schema": "1.1.1-chakra.0.0.4", "nodes": []}'),
        ("large_trace.json", json.dumps({"nodes": list(range(10**5))}).encode()),
        ("memory_trace.json.gz", gzip.compress(b"[[1, 2], [3, 4]]")),
        ("manifest.json", b'{"schemaVersion": 2}'),
        ("metrics.json", b'{"loss": 1}\n{"loss": 2}\n'),
        ("history.json", b'[{"loss": 1}]'),
        ("notes.json", b"not JSON"),
        ("idle.pt.trace.json", b'{"traceEvents": []}'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_named_and_stops_nothing(folder, name, content):
    (folder / name).write_bytes(content)
    (folder / "model.bin").write_bytes(bytes(range(256)))
    report = profile(folder)
    assert (report.verdict, len(report.steps)) == ("pass", 3)
    assert [each.reason.endswith(f" in {name}") for each in report.skipped if each.check == "other-files"] == [True]
    assert "Not checked: other files" in cli("profile", folder).out


@pytest.mark.parametrize("name", ["rank-1.json", "rank-12.json.tmp", "other.json.gz", "b.pt.trace.json"])
@pytest.mark.parametrize(
    "content",
    [b"", bytes(99), TRACE[:5], TRACE[:20], TRACE[:-40], b"x" + TRACE, gzip.compress(TRACE)[:12], b"\x1f\x8b" + TRACE],
    ids=["empty", "zeros", "cut in a key", "cut in the header", "cut", "bad start", "cut gzip", "bad gzip"],
)
def test_a_damaged_trace_is_never_passed_over(folder, name, content):
    (folder / name).write_bytes(content)
    report = profile(folder)
    assert (report.complete, report.exit_code > 0, len(report.steps)) == (False, True, 3)
    assert name in report.unread[0]


def test_a_link_to_a_lost_trace_is_damage(folder):
    (folder / "rank-1.json").symlink_to("lost")
    assert "rank-1.json" in only(profile(folder), "damaged-file", "error").message


def test_a_trace_past_a_limit_is_unread_and_the_rest_are_timed(folder, monkeypatch):
    write_trace(folder / "rank-1.json", EVENTS * 2)
    monkeypatch.setattr(limits, "MAX_EVENTS", len(EVENTS))
    report = profile(folder, against=folder / "rank-0.json")
    assert (report.verdict, len(report.steps), report.against) == ("incomplete", 3, None)
    assert "rank-1.json: it is past the limit" in report.unread[0]


def test_a_models_files_are_no_traces():
    save(model := Path("model"), decoder(), config={"model_type": "llama"})
    vocabulary = {"ph": 0, "traceEvents": 1, "schemaVersion": 2} | {f"token{n}": n for n in range(30_000)}
    (model / "words.json").write_text(json.dumps(vocabulary))
    assert memory(model).estimate
