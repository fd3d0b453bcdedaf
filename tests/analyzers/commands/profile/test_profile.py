import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mutation import damaged
from profiler_files import export_to, kernel, profile_training, span, steps_of, write_trace
from servers import serve_web

from tfdebug import DebugSession, TfdebugError, profile

from support import cli, note, only

LOADER = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def profile_of(events, **options):
    return profile(write_trace("trace.json", events), **options)


def rules_of(report):
    return [finding.rule for finding in report.findings]


def test_times_agree_with_key_averages():
    profiler = profile_training(export_to("trace.json"), record_shapes=True, profile_memory=True)
    theirs = {row.key: row for row in profiler.key_averages() if row.key != "[memory]"}
    report = profile("trace.json")
    assert {row.name for row in report.operators} == set(theirs)
    for row in report.operators:
        expected = theirs[row.name]
        assert row.calls == expected.count
        assert 1e6 * row.total_seconds == pytest.approx(expected.cpu_time_total, abs=1e-3)
        assert 1e6 * row.self_seconds == pytest.approx(expected.self_cpu_time_total, abs=1e-3)
    steps = [event.cpu_time_total / 1e6 for event in profiler.events() if event.name == "ProfilerStep*"]
    times = report.summary.step_seconds
    expected = np.percentile(steps, [0, 25, 50, 75, 90, 99, 100], method="inverted_cdf")
    assert [times.min, times.p25, times.p50, times.p75, times.p90, times.p99, times.max] == pytest.approx(expected)
    (loader,) = (row for name, row in theirs.items() if "DataLoader" in name)
    assert report.summary.data_wait_share == pytest.approx(loader.cpu_time_total / 1e6 / sum(steps))


def test_python_frames_are_no_operators():
    theirs = profile_training(export_to("trace.json"), steps=2, with_stack=True).key_averages()
    ours = {row.name: 1e6 * row.self_seconds for row in profile("trace.json").operators}
    assert not [name for name in ours if ".py(" in name]
    for row in theirs:
        assert not row.key.startswith("aten::") or ours[row.key] == pytest.approx(row.self_cpu_time_total, abs=1e-3)


def test_a_folder_from_the_handler_is_pooled_and_a_damaged_trace_adds_nothing():
    for worker, use_gzip in (("a", True), ("b", False)):
        profile_training(torch.profiler.tensorboard_trace_handler("log", worker, use_gzip), steps=3)
    report = profile("log")
    assert (report.verdict, len(report.sources), len(report.steps)) == ("pass", 2, 6)
    (plain,) = Path("log").glob("b.*")
    plain.write_bytes(plain.read_bytes()[:-5000])
    plain = plain.rename(f"{plain}.tmp")
    report = profile("log")
    assert "is truncated" in only(report, "damaged-file", "error").message
    assert (report.complete, len(report.steps)) == (False, 3)
    assert profile(plain, fail_on="never").exit_code == 2


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
def test_a_real_trace_cut_short_gives_the_steps_before_the_cut(name):
    profile_training(export_to(name))
    whole = profile(name)
    Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size * 2 // 3])
    cut = profile(name)
    assert (cut.complete, [finding.rule for finding in cut.findings]) == (False, ["damaged-file"])
    assert "in the part that was read, the median step" in cut.summary.headline
    assert 2 <= len(cut.steps) < len(whole.steps)
    for ours, theirs in zip(cut.steps, whole.steps, strict=False):
        assert (ours.seconds, ours.data_wait_seconds) == (theirs.seconds, theirs.data_wait_seconds)
    assert cut.summary.data_stall_share is None


def test_a_cut_leaves_out_open_spans_and_gpu_work():
    events = [kernel("gemm", 1, 3), span("closed", 0, 4), span("open", 5, 20), span("a", 6, 7), span("lost", 8, 19)]
    Path("trace.json").write_text(json.dumps(events)[:-30])
    report = profile("trace.json")
    assert ([row.name for row in report.operators], report.kernels, report.gpus) == (["closed"], [], [])
    assert profile("trace.json", against="trace.json").against is None


def test_every_form_gives_the_same_figures(tmp_path):
    events = steps_of(10, 20)
    expected = profile_of(events).operators
    (tmp_path / "bare.json.gz").write_bytes(gzip.compress(json.dumps(events).encode()))
    with serve_web(tmp_path) as web:
        assert profile(f"{web.url}/bare.json.gz").operators == expected == profile(tmp_path / "bare.json.gz").operators


def test_nesting_survives_timestamps_too_large_for_their_nanoseconds():
    epoch = 1_712_195_495_502_094
    outer, inner = span("outer", 0, 10.12) | {"ts": epoch + 0.1}, span("inner", 0, 10.0) | {"ts": epoch + 0.2}
    own = {row.name: row.self_seconds for row in profile_of([outer, inner]).operators}
    assert own["outer"] == pytest.approx(0.12e-6)


@given(st.lists(st.tuples(st.sampled_from("knc"), st.integers(0, 60), st.integers(1, 15)), min_size=1, max_size=12))
def test_gpu_shares_agree_with_counting_microseconds(work):
    names = {"k": ("gemm", "kernel"), "n": (NCCL, "kernel"), "c": ("Memcpy HtoD", "gpu_memcpy")}
    events = [kernel(names[k][0], at, at + n, names[k][1], stream=place) for place, (k, at, n) in enumerate(work)]
    compute, talk, copy = ({t for k, at, n in work if k == kind for t in range(at, at + n)} for kind in "knc")
    busy = compute | talk | copy
    window = 500
    gpu, other = profile_of([*events, kernel("gemm", 0, window, device=1)]).gpus
    seconds = gpu.seconds, gpu.busy_seconds, gpu.compute_seconds, gpu.communication_seconds, gpu.copy_seconds
    assert [1e6 * each for each in seconds] == pytest.approx([window, *map(len, (busy, compute, talk, copy))])
    shares = gpu.compute_share, gpu.communication_share, gpu.copy_share, gpu.idle_share
    parts = len(compute), len(talk - compute), len(copy - talk - compute), window - len(busy)
    assert shares == pytest.approx([part / window for part in parts])
    assert other.idle_share == 0


def test_gpu_time_goes_to_the_operator_that_launched_it():
    report = profile_of(
        [
            span("aten::linear", 0, 10),
            span("aten::addmm", 1, 9),
            span("cudaLaunchKernel", 2, 3, "cuda_runtime", correlation=5),
            kernel("gemm", 20, 50, correlation=5),
            kernel("gemm", 50, 57, correlation=99),
            kernel("ProfilerStep#1", 0, 99, "gpu_user_annotation"),
            span("work", 0, 1, "new_accelerator"),
        ]
    )
    assert {row.name: row.gpu_seconds for row in report.operators if row.gpu_seconds} == {"aten::addmm": 30e-6}
    assert [(row.name, row.calls, row.seconds) for row in report.kernels] == [("gemm", 2, 37e-6)]
    assert "new_accelerator" in report.skipped[0].reason
    assert report.steps == []


@pytest.mark.parametrize(
    ("thread", "gpu_until", "stall"), [(1, 10, 0.3), (1, 100, 0), (2, 10, None)], ids=["stall", "hidden", "background"]
)
def test_a_wait_for_data_counts_where_it_holds_up_the_gpu(thread, gpu_until, stall):
    report = profile_of([*steps_of(100), span(LOADER, 0, 40, "user_annotation", tid=thread), kernel("k", 0, gpu_until)])
    assert report.summary.data_stall_share == pytest.approx(stall)
    assert ("data-wait" in rules_of(report)) == bool(stall)


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        ([kernel("k", 0, 100), kernel(NCCL, 10, 90, stream=8)], []),
        ([kernel("k", 0, 40), kernel(NCCL, 10, 100, stream=8)], ["exposed-communication"]),
        ([kernel("k", 0, 20), kernel("k", 80, 100)], ["gpu-idle"]),
    ],
)
def test_notes_on_the_gpu(work, expected):
    assert rules_of(profile_of(work)) == expected


@pytest.mark.parametrize(
    ("events", "seconds", "busy"),
    [
        ([*steps_of(1000), kernel("k", 10, 12)], 1000e-6, "0.2%"),
        ([span("aten::mm", 0, 1000), kernel("k", 10, 12)], 1000e-6, "0.2%"),
        (
            [*steps_of(100, 100), span("cudaDeviceSynchronize", 900, 999, "cuda_runtime"), kernel("k", 0, 100)],
            200e-6,
            "50%",
        ),
        ([*steps_of(10, 10), kernel("k", 5, 500)], 500e-6, "99%"),
    ],
    ids=["one short kernel", "no steps", "after the steps", "behind the host"],
)
def test_busy_is_a_share_of_the_steps(events, seconds, busy):
    report = profile_of(events)
    assert report.gpus[0].seconds == pytest.approx(seconds)
    assert f"busy {busy} of" in report.summary.headline


@pytest.mark.parametrize("calls_step_first", [False, True])
@pytest.mark.parametrize("steps", [1, 3])
def test_what_a_loop_leaves_before_and_after_its_steps_is_no_step(steps, calls_step_first):
    model = torch.nn.Linear(16, 4)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(400, 16)), 40)
    with torch.profiler.profile(schedule=lambda _: torch.profiler.ProfilerAction.RECORD, acc_events=True) as profiler:
        for number, (batch,) in enumerate(loader):
            if calls_step_first:
                profiler.step()
            if number == steps:
                break
            (loss := model(batch).square().mean()).backward()
            if not calls_step_first:
                profiler.step()
        loss.item()
    profiler.export_chrome_trace("trace.json")
    assert [step.step - calls_step_first for step in profile("trace.json").steps] == list(range(steps))


def test_a_stub_that_only_synchronizes_is_no_step_but_a_light_step_is_one():
    stub = [span("ProfilerStep#2", 900, 905, "user_annotation"), span("hipDeviceSynchronize", 901, 902, "cuda_runtime")]
    assert profile_of([*steps_of(900), *stub]).summary.step_seconds.p50 == pytest.approx(900e-6)
    compiling = [span("aten::empty", at, at + 1) for at in range(900)]
    compiled = [span("triton_poi", at, at + 1) for at in range(901, 921)]
    assert len(profile_of([*steps_of(900, 30), *compiling, *compiled]).steps) == 2


@pytest.mark.parametrize("category", ["xpu_driver", "privateuse1_runtime", "privateuse1_driver", "collective_comm"])
def test_other_backends_calls_are_timed(category):
    events = [span("aten::mm", 0, 9), span("launch", 1, 2, category, correlation=4), kernel("k", 3, 9, correlation=4)]
    report = profile_of([*events, kernel("Event Record", 0, 90, "cuda_event")])
    assert {row.name: row.gpu_seconds for row in report.operators} == {"aten::mm": 6e-6, "launch": 0}
    assert (report.gpus[0].seconds, "other-spans" in str(report.skipped)) == (9e-6, False)


def test_gaudi_is_not_called_idle_while_its_matrix_engine_works():
    work = [kernel("relu", 0, 5), kernel("GEMM", 5, 100, "hpu_op", stream=8), span(LOADER, 0, 40, "user_annotation")]
    report = profile_of([*steps_of(100), *work])
    assert (report.gpus, report.findings, report.summary.data_stall_share) == ([], [], None)
    assert {each.check for each in report.skipped if "hpu_op" in each.reason} >= {"gpu-idle", "data-wait"}
    assert "GEMM" in [row.name for row in report.operators]


def test_a_slow_step_is_noted_and_the_empty_last_one_is_no_step():
    assert rules_of(profile_of(steps_of(100, 120, 90))) == []
    report = profile_of([*steps_of(100, 500, 90), span("ProfilerStep#4", 690, 691, "user_annotation")])
    assert (note(report, "slow-step").step, len(report.steps)) == (2, 3)


@pytest.mark.parametrize(
    ("lengths", "verdict"),
    [
        ((130, 128, 135, 131), "fail"),
        ((105, 106, 107, 105), "pass"),
        ((80, 150, 130, 140), "pass"),
        ((70, 71, 72, 70), "pass"),
        ((200, 200), "incomplete"),
    ],
    ids=["slower", "within the margin", "noisy", "faster", "too few steps"],
)
def test_against(lengths, verdict):
    report = profile_of(steps_of(*lengths), against=write_trace("old.json", steps_of(100, 102, 98)))
    assert report.verdict == verdict
    (change,) = (row for row in report.against.operators if row.name == "aten::mm")
    assert (change.self_seconds, change.other_self_seconds) == pytest.approx((np.mean(lengths) / 2e6, 50e-6))


def test_a_regression_reaches_the_session_and_every_format():
    write_trace("new.json", [*steps_of(200, 200, 200), kernel("<b>k</b>", 0, 9)])
    with DebugSession() as session:
        session.profiler.analyze("new.json", against=write_trace("old.json", steps_of(100, 100, 100)))
    assert "aten::mm (+50 us per step)" in only(session.report, "regression", "error").advice
    for format in ("table", "markdown", "html", "junit", "github"):
        shown = cli("profile", "new.json", "--against", "old.json", "--format", format, "--sort", "calls")
        assert (shown.code, "100% longer" in shown.out.replace("%25", "%")) == (1, True)
        assert format != "html" or "<b>k" not in shown.out


@pytest.mark.parametrize(
    ("content", "cause"),
    [('{"a": 1}', "not a Chrome trace"), ("[1]", "not a Chrome trace"), ('{"traceEvents": []}', "no operator")],
)
def test_what_is_no_trace_is_a_plain_error(content, cause):
    Path("other.json").write_text(content)
    Path("empty").mkdir()
    for path, expected in (("other.json", cause), ("empty", "holds no Chrome trace"), ("absent", "no such file")):
        outcome = cli("profile", path)
        assert (outcome.code, outcome.err.startswith(f"tfdebug: {path}: "), expected in outcome.err) == (2, True, True)
    assert cli("profile", ".").code == 2


SAMPLE = json.dumps([*steps_of(10, 20, 30), span(LOADER, 1, 2, correlation=3), kernel(NCCL, 3, 9, correlation=3)])


@settings(max_examples=200)
@given(damaged(SAMPLE.encode()) | damaged(gzip.compress(SAMPLE.encode(), mtime=0)))
def test_damaged_traces_give_a_report_or_a_plain_error(content):
    Path("trace.json").write_bytes(content)
    try:
        outcome = profile("trace.json")
    except TfdebugError as error:
        outcome = str(error)
    assert "trace.json" in outcome if isinstance(outcome, str) else outcome.operators or outcome.findings


@given(
    st.sampled_from(["ts", "dur", "pid", "name", "cat", "args"]), st.sampled_from([None, -1, 0, 1e300, 2**70, "", []])
)
def test_odd_fields_give_a_report(key, value):
    events = json.loads(SAMPLE)
    write_trace("trace.json", [event | {key: value} for event in events[:-1]] + events[-1:])
    assert cli("profile", "trace.json", "--against", "trace.json", "--all").out
