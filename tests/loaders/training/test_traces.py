import gzip
import json
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from profiler_files import kernel, span, steps_of, write_trace

from tfdebug import TfdebugError
from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, DefectKind
from tfdebug.loaders.training.traces import events
from tfdebug.loaders.training.traces.trace import load_trace


def names_in(path):
    return [event.name for batch in events.read_events(path) for event in batch]


@given(
    st.lists(st.lists(st.sampled_from(["},{", "]", '"', "\\", "é", "a", "}]}"])).map("".join), max_size=12),
    st.integers(8, 300),
    st.sampled_from([None, 2]),
    st.booleans(),
)
def test_events_are_those_of_json_load_wherever_the_blocks_end(names, block, indent, is_bare):
    listed = [span(name, 1, 2, nested=[{"a": name}, {"name": "inner"}]) for name in names]
    document = listed if is_bare else {"before": [{}, {}], "traceEvents": listed, "after": [{"name": "x"}, {}]}
    Path("trace.json").write_text(json.dumps(document, indent=indent, ensure_ascii=False))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(events, "BLOCK_BYTES", block)
        assert names_in("trace.json") == names


@pytest.mark.parametrize("form", ["object", "bare", "gzip"])
def test_a_trace_cut_anywhere_is_never_whole(form):
    listed = steps_of(10)
    content = json.dumps(listed if form == "bare" else {"schemaVersion": 1, "traceEvents": listed, "a": {}}).encode()
    content = gzip.compress(content) if form == "gzip" else content
    for length in (0, *range(20, len(content))):
        Path("trace.json").write_bytes(content[:length])
        with pytest.raises(DamagedFileError) as caught:
            load_trace("trace.json")
        assert caught.value.kind is DefectKind.TRUNCATED


def test_what_kineto_leaves_unescaped_is_read():
    event = b'{"ph": "X", "name": "a\tb\xff", "ts": "5", "dur": 2, "args": {"alpha": NaN, "correlation": "x"}}'
    Path("trace.json").write_bytes(b'{"traceEvents": [%b, %b], "traceName": "C:\\users\\{"}' % (event, event))
    trace = load_trace("trace.json")
    assert ([label.name for label in trace.labels], len(trace.host)) == (["a\tb\\udcff"], 2)


@pytest.mark.parametrize("event", ['{"ph": "X", "name": "a", "dur": 1}', '{"ts": []}', "7", "{" * 99, "[" * 10**5])
def test_a_malformed_event_is_damage(event):
    Path("trace.json").write_text(f'{{"traceEvents": [{event}, {json.dumps(span("a", 1, 2))}]}}')
    with pytest.raises(DamagedFileError):
        load_trace("trace.json")


@pytest.mark.parametrize("limit", ["MAX_EVENTS", "MAX_TRACE_NAMES", "MAX_EVENT_BYTES"])
def test_limits(limit, monkeypatch):
    write_trace("trace.json", [kernel(f"k{n}" * 50, n, n + 1) for n in range(70)])
    monkeypatch.setattr(events, "BLOCK_BYTES", 64)
    monkeypatch.setattr(limits, limit, 65)
    with pytest.raises(TfdebugError, match=r"trace\.json: .* past the limit of 65"):
        load_trace("trace.json")


def test_a_cut_gzip_keeps_the_events_of_its_only_block():
    Path("trace.json.gz").write_bytes(gzip.compress(json.dumps(steps_of(10, 20, 30)).encode())[:-12])
    assert next(events.read_events("trace.json.gz"))


def test_memory_is_far_below_the_size_of_the_file():
    event = json.dumps(span("aten::mm", 1, 2, dims="x" * 2000))
    Path("trace.json").write_text(f"[{','.join([event] * 20_000)}]")
    tracemalloc.start()
    trace = load_trace("trace.json")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(trace.host) == 20_000
    assert peak < Path("trace.json").stat().st_size / 4


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_progress_counts_the_bytes_of_the_file(pack, monkeypatch):
    size, told = Path("trace.json").write_bytes(pack(json.dumps(steps_of(*range(1, 99))).encode())), []
    monkeypatch.setattr(events, "BLOCK_BYTES", 1000)
    load_trace("trace.json", told.append)
    assert (sum(told), len(told) > 10) == (size, True)
