import contextlib
import json
import os
import pickle
import pickletools
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mutation import damaged
from profiler_files import (
    MIB,
    Allocator,
    export_to,
    frames,
    profile_training,
    steps_of,
    training_allocator,
    write_trace,
)
from servers import serve_web
from torch.cuda import _memory_viz

from tfdebug import DebugSession, TfdebugError, memory
from tfdebug.analyzers.commands.memory.analyze import analyze
from tfdebug.analyzers.commands.memory.options import MemoryOptions
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate
from tfdebug.loaders import limits

from support import cli, note, only, problems


def holders_of(holders):
    return {holder.site: holder.bytes for holder in holders}


def saved(snapshot):
    Path("snapshot.pickle").write_bytes(pickle.dumps(snapshot))
    return "snapshot.pickle"


def test_the_blocks_agree_with_torchs_own_summary(monkeypatch):
    allocator = training_allocator()
    monkeypatch.setattr(_memory_viz, "Bytes", int)
    monkeypatch.setattr(_memory_viz, "_report_free", lambda external, internal: f"{external} {internal}")
    totals = re.search(r"reserved: (\d+)\n.*: (\d+)\n.*: (\d+) (\d+)", _memory_viz.segsum(allocator.snapshot()))
    (device,) = memory(allocator.save()).devices
    ours = device.reserved_bytes, device.allocated_bytes, device.blocks.free_bytes, device.blocks.rounding_bytes
    assert ours == tuple(map(int, totals.groups()))
    assert device.blocks.largest_free_bytes == 29 * MIB
    assert device.blocks.split_bytes == (39 + 77) * MIB - 40_000_512 - 80_000_000


def test_the_peak_and_its_holders_in_a_healthy_snapshot():
    report = memory(training_allocator().save())
    (device,) = report.devices
    assert (report.verdict, report.findings, report.skipped) == ("pass", [], [])
    assert (device.peak_bytes, device.growth.bytes_per_step, len(device.steps)) == (155_000_001, 0, 6)
    sizes = {30: 80_000_000, 10: 40_000_001, 20: 35_000_000}
    assert holders_of(device.holders) == {f"job/train.py:{line} in step": size for line, size in sizes.items()}
    assert max(point.allocated_bytes for point in device.curve) == device.peak_bytes


@given(st.lists(st.integers(-5, 5).filter(bool), min_size=1, max_size=30), st.integers(0, 40))
def test_a_history_that_lost_its_start_gives_the_peak_of_what_is_left(moves, lost):
    allocator, levels = Allocator(), {0: 0}
    for move in [1, *moves]:
        if move > 0:
            allocator.allocate(move * 700_001, line=move)
        elif allocator.live:
            allocator.free(sorted(allocator.live)[move % len(allocator.live)])
        levels[len(allocator.entries)] = sum(size for size, _ in allocator.live.values())
    lost = min(lost, len(allocator.entries) - 1)
    del allocator.entries[:lost]
    since = max(place for place in levels if place <= lost)
    (device,) = memory(allocator.save()).devices
    assert device.peak_bytes == max(level for place, level in levels.items() if place >= since)
    assert sum(holder.bytes for holder in device.holders) == device.peak_bytes
    assert device.peak_reserved_bytes == sum(allocator.segments.values())


def test_a_leak_is_traced_to_its_line_and_reaches_the_session():
    with DebugSession() as session:
        report = session.memory_profiler.analyze(training_allocator(leak=2_000_000).save())
    assert "2 MB per step over 4 steps, mostly from job/train.py:40" in (
        only(session.report, "memory-growth", "warning").message
    )
    assert holders_of(report.devices[0].growth.holders) == {"job/train.py:40 in step": 8_000_000}
    assert problems(memory(training_allocator(leak=512).save())) == []
    assert [each.check for each in memory(training_allocator(4, 2_000_000).save()).skipped] == ["memory-growth"]


@pytest.mark.parametrize(
    ("size", "goes_on", "severity", "remedy"),
    [(10**9, False, "error", "smaller batch"), (32 * MIB, False, "error", "expandable"), (10**9, True, "warning", "")],
)
def test_out_of_memory(size, goes_on, severity, remedy):
    allocator = training_allocator()
    allocator.note("oom", size, frames(("C:\\job\\model.py", 7, "attend")), device_free=1000)
    if goes_on:
        allocator.allocate(5)
    report = memory(allocator.save())
    finding = only(report, "out-of-memory", severity)
    assert "job/model.py:7 in attend (120 MB allocated" in finding.message
    assert remedy in finding.advice
    for format in ("table", "markdown", "html", "junit", "github"):
        assert "7 in attend" in cli("memory", "snapshot.pickle", "--format", format, "--all").out


@pytest.mark.parametrize(
    ("stack", "site"),
    [
        ([("/env/site-packages/peft/tuners/lora.py", 3, "forward")], "peft/tuners/lora.py:3 in forward"),
        ([("/env/site-packages/torch/optim/adam.py", 4, "step"), ("t.py", 1, "main")], "torch/optim/adam.py:4 in step"),
        ([("??", 0, "torch::autograd::generated::MmBackward0::apply(x)")], "(backward pass: MmBackward0)"),
        ([], "(no stack)"),
    ],
)
def test_sites(stack, site):
    allocator = Allocator()
    allocator.allocate(8)
    snapshot = allocator.snapshot()
    snapshot["device_traces"][0][-1]["frames"] = frames(*stack)
    assert holders_of(memory(saved(snapshot)).devices[0].holders) == {site: 8}


def test_fragmentation_is_noted_unless_segments_are_expandable():
    allocator = Allocator()
    allocator.allocate(MIB, room=200 * MIB)
    assert note(memory(allocator.save()), "fragmentation").evidence["share"] == 199 / 200
    snapshot = allocator.snapshot()
    snapshot["segments"][0]["is_expandable"] = True
    assert memory(saved(snapshot)).findings == []


def test_without_a_history_the_peak_is_unknown_and_said_to_be():
    report = memory(saved(training_allocator().snapshot()["segments"]))
    assert (report.devices[0].peak_bytes, sum(holders_of(report.devices[0].holders).values())) == (None, 120_000_001)
    assert [each.check for each in report.skipped] == ["peak", "out-of-memory", "memory-growth"]


def test_a_history_that_contradicts_the_blocks_is_incomplete():
    allocator = training_allocator()
    allocator.entries = [entry for entry in allocator.entries if entry["action"] != "free_completed"]
    report = memory(allocator.save())
    assert (report.exit_code, report.devices[0].peak_bytes) == (2, None)


def test_a_snapshot_is_never_run():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    only(memory(saved(training_allocator().snapshot() | {"more": Trap()})), "unsafe-pickle", "error")
    assert not Path("sprung").exists()


def test_a_list_that_is_named_many_times_counts_each_time(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 1000)
    with pytest.raises(TfdebugError, match="past the limit"):
        memory(saved({"segments": [], "device_traces": [training_allocator().entries] * 100}))


def test_a_snapshot_has_its_own_limit_which_leaves_out_references(monkeypatch):
    path = training_allocator().save()
    names = [opcode.name for opcode, _, _ in pickletools.genops(Path(path).read_bytes())]
    making = sum(not name.endswith("GET") for name in names)
    assert making < len(names)
    monkeypatch.setattr(limits, "MAX_OPCODES", 10)
    monkeypatch.setattr(limits, "MAX_SNAPSHOT_OPCODES", making)
    assert memory(path).devices[0].peak_bytes == 155_000_001
    monkeypatch.setattr(limits, "MAX_SNAPSHOT_OPCODES", making - 1)
    with pytest.raises(TfdebugError, match="past the limit"):
        memory(path)


def test_a_long_snapshot_shows_progress():
    size, told = Path(training_allocator(steps=2500).save()).stat().st_size, []
    with Pool(1, lambda *progress: told.append(progress)) as pool:
        analyze(MemoryOptions(source="snapshot.pickle"), Gate(), pool)
    assert {planned for _, planned in told} == {size}
    assert size / 2 < told[-1][0] <= size


def test_a_trace_without_a_schedule_has_the_steps_of_its_optimizer():
    weight, kept = torch.nn.Parameter(torch.ones(4)), []
    optimizer = torch.optim.SGD([weight])
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profiler:
        for _ in range(6):
            weight.sum().backward()
            kept.append(torch.ones(250_000))
            optimizer.step()
    profiler.export_chrome_trace("trace.json")
    report = memory("trace.json")
    assert [step.step for step in report.devices[0].steps] == [1, 2, 3, 4, 5, 6]
    assert note(report, "memory-growth").evidence["bytes_per_step"] == 1_000_000


def test_a_snapshot_behind_a_url(tmp_path):
    training_allocator().save(tmp_path / "snapshot.pickle")
    with serve_web(tmp_path) as web:
        assert memory(f"{web.url}/snapshot.pickle").devices[0].peak_bytes == 155_000_001


@pytest.mark.parametrize("leaks", [False, True])
def test_a_real_trace(leaks):
    kept = []
    profile_training(
        export_to("trace.json"), after_step=lambda: kept.append(torch.ones(250_000 * leaks)), profile_memory=True
    )
    events = [e["args"] for e in json.loads(Path("trace.json").read_text())["traceEvents"] if e["name"] == "[memory]"]
    report = memory("trace.json")
    (device,) = report.devices
    assert device.peak_bytes == max(e["Total Allocated"] for e in events) == sum(holders_of(device.holders).values())
    assert (device.events, len(device.steps), device.growth.bytes_per_step) == (len(events), 6, 1e6 * leaks)
    assert holders_of(device.growth.holders) == ({"aten::ones": 4_000_000} if leaks else {})
    assert [(f.rule, f.severity) for f in report.findings] == [("memory-growth", "info")] * leaks


def test_a_real_failure_in_a_trace():
    def fail():
        with contextlib.suppress(RuntimeError):
            torch.zeros(2**60, dtype=torch.uint8)

    profile_training(export_to("trace.json"), steps=2, after_step=fail, profile_memory=True)
    report = memory("trace.json")
    assert "for aten::zeros" in only(report, "out-of-memory", "error").message
    assert [(each.requested_bytes, each.is_last) for each in report.devices[0].out_of_memory] == [
        (2**60, False),
        (2**60, True),
    ]


def test_input_that_cannot_be_used_says_what_to_do():
    write_trace("trace.json", steps_of(5))
    for arguments, cause in (
        (["trace.json"], "profile_memory=True"),
        (["trace.json", "--shards", "2"], "only to a checkpoint"),
        ([Allocator().save()], "is empty"),
        (["absent.pickle"], "no such file"),
    ):
        outcome = cli("memory", *arguments)
        assert (outcome.code, arguments[0] in outcome.err, cause in outcome.err) == (2, True, True)


@pytest.mark.parametrize("length", [0, 500])
def test_a_truncated_snapshot_is_a_finding(length):
    Path("cut.pickle").write_bytes(pickle.dumps(training_allocator().snapshot())[:length])
    assert "is truncated" in only(memory("cut.pickle"), "damaged-file", "error").message


def allocation(time, size, total):
    stats = {"Bytes": size, "Addr": abs(size), "Total Allocated": total, "Device Type": 1, "Device Id": 0}
    return {"ph": "i", "name": "[memory]", "pid": 100, "tid": 1, "ts": time, "args": stats}


TRACE = [*steps_of(10, 10, 10), allocation(1, 8, 108), allocation(12, 4, 112), allocation(27, -8, 104)]


def test_a_trace_counts_what_it_did_not_see_allocated():
    (device,) = memory(write_trace("trace.json", TRACE)).devices
    assert (device.device, device.allocated_bytes) == ("cuda:0", 104)
    assert holders_of(device.holders) == {"(allocated before the recording)": 100, "aten::mm": 12}


def test_no_file_of_a_folder_stops_the_rest(monkeypatch):
    os.mkdir("traces")
    write_trace("traces/rank-0.json", steps_of(10))
    Path("traces/settings.json").write_text("{}")
    assert "profile_memory=True" in cli("memory", "traces").err
    write_trace("traces/rank-1.json", TRACE)
    report = memory("traces")
    named = {each.check: each.reason.split()[-1] for each in report.skipped if each.check.startswith("other-")}
    assert (report.verdict, named) == ("pass", {"other-files": "settings.json", "other-traces": "rank-0.json"})
    write_trace("traces/rank-2.json", TRACE * 2)
    monkeypatch.setattr(limits, "MAX_EVENTS", len(TRACE))
    report = memory("traces")
    assert (report.verdict, len(report.devices), "rank-2.json" in report.unread[0]) == ("incomplete", 1, True)


@settings(max_examples=300)
@given(
    st.tuples(st.just("in.pickle"), damaged(pickle.dumps(training_allocator(3, 9).snapshot())))
    | st.tuples(st.just("in.json"), damaged(json.dumps(TRACE).encode()))
)
def test_damaged_input_gives_a_report_or_a_plain_error(case):
    name, content = case
    Path(name).write_bytes(content)
    try:
        outcome = memory(name)
    except TfdebugError as error:
        outcome = str(error)
    assert name in outcome if isinstance(outcome, str) else outcome.devices or outcome.findings


def dicts_in(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] * isinstance(value, dict) + [found for each in inner for found in dicts_in(each)]


@settings(max_examples=150)
@given(st.randoms(use_true_random=True), st.sampled_from([None, -1, 0, 2**63 - 1, 2**70, "\ud800", [], [1], {}, "oom"]))
def test_any_value_anywhere_in_a_snapshot_gives_a_report(rng, value):
    snapshot = training_allocator(3, 9).snapshot()
    holder = rng.choice(dicts_in(snapshot))
    holder[rng.choice(list(holder))] = value
    report = memory(saved(snapshot))
    assert report.devices or problems(report) == [("damaged-file", "error")]
