import struct
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from mutation import damaged
from power_logs import FIELDS, START, draws, kwh, smi_lines, write
from pytest import approx  # noqa: PT013

from tfdebug import DebugSession, TfdebugError, energy, load_report

from support import FIXTURES, cli, note, only

WATTS = draws()


@pytest.fixture
def log(tmp_path):
    return tmp_path / "power.csv"


def total(path, **options):
    return energy(path, **options).summary.total


def test_the_integral_is_exact_for_a_ramp_and_agrees_with_numpy(log):
    assert total(write(log, smi_lines([[100 + s / 10] for s in range(3601)]))).kwh == approx(0.28, rel=1e-9)
    seconds = np.cumsum(np.random.default_rng(1).uniform(0.5, 2, len(WATTS))).round(3)
    report = energy(write(log, smi_lines(WATTS, seconds)))
    assert [gpu.kwh for gpu in report.gpus] == approx([kwh(own, seconds) for own in WATTS.T], rel=1e-6)
    assert [gpu.peak_watts for gpu in report.gpus] == WATTS.max(axis=0).tolist()
    assert report.summary.total.seconds == approx(seconds[-1] - seconds[0] + 0.004)
    assert (report.findings, report.verdict, report.summary.total.basis) == ([], "pass", "measured")


def test_nothing_is_derived_from_a_factor_that_was_not_given(log):
    bare, base = total(write(log, smi_lines(WATTS))), kwh(WATTS)
    assert (bare.facility_kwh, bare.co2e_kg, bare.cost) == (None, None, None)
    full = total(log, pue=1.5, grid_intensity=400, price=0.2)
    assert (full.kwh, full.facility_kwh, full.co2e_kg, full.cost) == approx((base, 1.5 * base, 0.6 * base, 0.3 * base))
    assert total(log, price=0.2).cost == approx(0.2 * base)


@pytest.mark.parametrize("units", [True, False])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    "fields",
    [
        "timestamp,index,power.draw",
        "timestamp,power.draw",
        "name,power.limit,power.draw,uuid,timestamp",
        "index,timestamp,utilization.gpu,power.draw,power.limit",
    ],
)
@pytest.mark.parametrize("gpus", [1, 8])
def test_any_query_gives_the_same_figures(log, fields, header, units, gpus):
    watts = draws(30, gpus)
    report = energy(write(log, smi_lines(watts, fields=fields, header=header, units=units)))
    assert [gpu.kwh for gpu in report.gpus] == approx([kwh(own) for own in watts.T])


SPELLINGS = {
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "no last line break": lambda text: text.rstrip().encode(),
    "decimal commas": lambda text: text.replace(", ", ";").replace(".", ",").encode(),
    "a title": lambda text: f"Job 17 on node-3\n\n{text}".encode(),
    "a header each round": lambda text: text.replace(
        "\n2025/03/01 12:01", f"\n{text.splitlines()[0]}\n2025/03/01 12:01"
    ).encode(),
    "reversed": lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]).encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_log_saved_another_way_gives_the_same_figure(log, spelling):
    log.write_bytes(SPELLINGS[spelling](write(log, smi_lines(WATTS)).read_text()))
    report = energy(log)
    assert (report.summary.total.kwh, report.findings) == (approx(kwh(WATTS)), [])


def test_a_last_line_cut_anywhere_adds_no_false_reading(log):
    *whole, last = smi_lines([*[[100.0]] * 10, [345.67]], units=False)
    for length in range(1, len(last)):
        log.write_text("\n".join([*whole, last[:length]]))
        assert total(log).kwh == approx(900 / 3.6e6), last[:length]
        assert "cut off" in energy(log).summary.remarks[0]


def test_a_logger_that_is_killed_and_started_with_other_columns(log):
    later = smi_lines(WATTS[60:], range(60, 120), "timestamp,power.draw,index")
    write(log, [*smi_lines(WATTS[:60]), f"2025/03/01 12:0{later[0]}", *later[1:]])
    assert total(log).kwh == approx(kwh(WATTS))


@pytest.mark.parametrize("absent", ["[N/A]", "[Not Supported]", "[GPU is lost]", "4294967.29 W"])
def test_one_lost_reading_is_bridged_and_many_are_a_gap(log, absent):
    watts = [[absent if s == 5 or 40 <= s < 60 else 200.0, 100.0] for s in range(101)]
    report = energy(write(log, smi_lines(watts)))
    assert [gpu.kwh * 3.6e6 for gpu in report.gpus] == approx([200 * 79, 100 * 100])
    assert report.summary.missing_kwh * 3.6e6 == approx(200 * 21)
    finding = only(report, "power-gap", "warning")
    assert "GPU 0 are missing for 21 s, first at 2025-03-01 12:00:39" in finding.message


def test_a_gap_is_no_part_of_the_total_and_a_short_one_is_a_note(log):
    seconds = [*range(500), *range(510, 1000)]
    report = energy(write(log, smi_lines([[300.0]] * len(seconds), seconds)))
    assert (report.summary.total.seconds, report.summary.total.kwh * 3.6e6) == approx((988, 300 * 988))
    assert note(report, "power-gap").evidence["share"] == approx(11 / 999)


def test_a_slower_pace_is_no_gap_and_a_gpu_that_vanishes_is_one(log):
    seconds = [*range(100), *range(100, 1300, 60)]
    assert energy(write(log, smi_lines([[300.0]] * len(seconds), seconds))).findings == []
    report = energy(write(log, smi_lines([[100.0, 100.0][: 1 + (s < 50)] for s in range(100)])))
    assert only(report, "power-gap", "warning").evidence["gpus"] == ["1"]


@pytest.mark.parametrize("fields", ["timestamp,index,power.draw", "timestamp,power.draw"])
def test_the_end_of_summer_time_leaves_the_total_right(log, fields):
    report = energy(write(log, smi_lines(WATTS, [s - 3600 * (s >= 70) for s in range(120)], fields)))
    assert report.summary.total.kwh == approx(kwh(WATTS))
    assert only(report, "clock-step", "warning").evidence == {"count": 1, "seconds": 3599}


@pytest.mark.parametrize(("taken", "put"), [(41, 200), (200, 41)])
def test_a_stray_line_is_put_in_its_place(log, taken, put):
    lines = smi_lines(WATTS)
    lines.insert(put, lines.pop(taken))
    report = energy(write(log, lines))
    assert (report.summary.total.kwh, report.findings) == (approx(kwh(WATTS)), [])


def test_an_index_is_known_without_a_header_though_the_log_starts_in_mid_round(log):
    report = energy(write(log, smi_lines(WATTS, header=False)[1:]))
    assert {gpu.name: gpu.kwh for gpu in report.gpus} == approx({"0": kwh(WATTS[1:, 0]), "1": kwh(WATTS[:, 1])})


def test_gpus_without_a_serial_are_not_taken_for_one(log):
    header, *lines = smi_lines(WATTS, fields="timestamp,power.draw")
    assert total(write(log, [f"serial, {header}", *(f"[N/A], {line}" for line in lines)])).kwh == approx(kwh(WATTS))


def test_a_count_of_gpus_that_the_log_contradicts_is_remarked_on(log):
    summary = energy(write(log, smi_lines(WATTS)), gpus=8).summary
    assert (summary.total.kwh, "--gpus was not used" in summary.remarks[0]) == (approx(kwh(WATTS)), True)


def test_a_gpu_without_a_sensor_makes_the_report_incomplete(log):
    outcome = cli("energy", write(log, smi_lines([[100.0, "[N/A]"]] * 10)), "--format", "json")
    assert (outcome.code, outcome.json["complete"], outcome.json["gpus"][1]["kwh"]) == (2, False, None)
    assert outcome.json["summary"]["headline"].startswith("1 of 2 GPUs")


def test_gpus_that_the_times_cannot_tell_apart_must_be_counted(log):
    watts = np.array([300, 80]) + draws(50) / 100
    write(log, smi_lines(watts.round(2), fields="timestamp,power.draw", lag=0.5))
    with pytest.raises(TfdebugError, match="1 or of 2; give gpus="):
        energy(log)
    assert total(log, gpus=2).kwh == approx(kwh(watts.round(2)))


def test_a_log_without_times_or_names_takes_them_from_the_options(log):
    write(log, smi_lines(WATTS, fields="index,power.draw"))
    assert total(log, sample_interval=5).kwh == approx(5 * kwh(WATTS))
    write(log, [f"{1_700_000_000 + s}, {limit}, {s}" for s, limit in enumerate(range(300, 311))])
    assert total(log, columns="timestamp,power.limit,power.draw").kwh == approx(50 / 3.6e6)


def test_the_logs_of_a_folder_add_up_and_other_tables_are_left_alone(tmp_path):
    write(tmp_path / "node-1.csv", smi_lines(WATTS))
    write(tmp_path / "gpu.log", smi_lines(WATTS, header=False, start=START + timedelta(seconds=60)))
    write(tmp_path / "prices.csv", ["timestamp,watts", "2025-01-01 00:00:00,5", "2025-01-01 00:00:01,5"])
    (tmp_path / "latest.csv").symlink_to("node-1.csv")
    assert (total(tmp_path).kwh, total(tmp_path).seconds) == approx((2 * kwh(WATTS), 179.004))


@pytest.mark.parametrize(("fields", "other"), [("timestamp,uuid,power.draw", draws(seed=1)), (FIELDS, WATTS)])
def test_a_gpu_that_two_logs_hold_is_not_counted_twice(tmp_path, fields, other):
    write(tmp_path / "rank-0.csv", smi_lines(WATTS, fields=fields))
    write(tmp_path / "rank-1.csv", smi_lines(other, fields=fields))
    with pytest.raises(TfdebugError, match="over the same time"):
        energy(tmp_path)
    write(tmp_path / "rank-1.csv", smi_lines(other, range(200, 320), fields))
    assert total(tmp_path).kwh == approx(kwh(WATTS) + kwh(other))


def test_stated_watts_give_an_estimate(tmp_path):
    stated = energy(watts=350, gpus=8, hours=10, pue=1.2).summary.total
    assert (stated.basis, stated.kwh, stated.facility_kwh) == ("estimated", approx(28), approx(33.6))
    rows = [
        "step,loss,timestamp",
        *(f"{s},{1 / s},{1_700_000_000 + 10 * s + 90_000 * (s > 50)}" for s in range(1, 102)),
    ]
    assert total(write(tmp_path / "log.csv", rows), watts=100).seconds == 990  # less the night in the queue
    assert total(FIXTURES / "logs/trainer/trainer_state.json", watts=100).seconds == 4.0272


def test_a_resumed_trainer_run_takes_its_duration_from_the_events_of_each_start():
    def loss_times(path):
        content = path.read_bytes()
        while content:
            (size,) = struct.unpack_from("<Q", content)
            event, content = content[12 : 12 + size], content[16 + size :]
            yield from struct.unpack_from("<d", event, 1) * (b"\x0atrain/loss" in event)

    starts = [list(loss_times(path)) for path in FIXTURES.glob("logs/trainer/runs/*/events*")]
    assert total(FIXTURES / "logs/trainer", watts=100).seconds == approx(sum(each[-1] - each[0] for each in starts))


@pytest.mark.parametrize(
    ("lines", "options", "cause"),
    [
        ([], [], "empty"),
        (smi_lines([]), [], "no readings"),
        (smi_lines([[100.0]]), [], "no two readings"),
        (smi_lines([["[N/A]"]] * 5), [], "no GPU reports its power"),
        (smi_lines(WATTS, fields="timestamp,power.limit"), [], "no power.draw"),
        (smi_lines(WATTS, fields="index,power.draw"), [], "--sample-interval"),
        (["step,loss", "1,2.50", "2,2.25"], [], "no column is named"),
        (["timestamp, power.draw [W]", *["01/02/2025 10:00, 5"] * 4], [], "is not a time"),
        ([f"2025/01/01 00:00:0{s}.000, 1{s}.00 W, 2{s}.00 W" for s in range(5)], [], "column 2 or 3"),
        (["time,power_kw", *smi_lines(WATTS, None, "timestamp,power.draw", False, False)], [], "no column is named"),
        (smi_lines(WATTS, fields="timestamp,index,power.limit", header=False), [], "looks like a power limit"),
        (np.random.default_rng(0).permutation(smi_lines(WATTS, header=False)), [], "out of order"),
        ([*smi_lines(WATTS), "x" * 2**17], [], "past the limit"),
        (smi_lines(WATTS), ["--watts", "5"], "is a power log"),
        (["step,loss", "1,2.5", "2,2.25"], ["--watts", "5"], "give --hours"),
    ],
)
def test_what_cannot_be_used_is_one_plain_error(log, lines, options, cause):
    outcome = cli("energy", write(log, lines), *options)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert cause in outcome.err
    assert str(log) in outcome.err


@pytest.mark.parametrize(
    "options", ["", "--watts 5", "--hours 1", "--watts nan --hours 1", "--watts 5 --hours 1 --pue 0.5", "."]
)
def test_options_that_give_no_figure_are_refused(options):
    outcome = cli("energy", *options.split())
    assert (outcome.code, "--" in outcome.err) == (2, True)


SAMPLES = [
    "\n".join(smi_lines(draws(12), fields=fields, header=header)).encode()
    for fields, header in (("timestamp,index,power.draw", True), ("timestamp,power.draw", False))
]


@settings(max_examples=300)
@given(damaged(SAMPLES[0]) | damaged(SAMPLES[1]))
def test_a_damaged_log_gives_a_report_or_a_plain_error(log, content):
    log.write_bytes(content)
    try:
        outcome = total(log).kwh
    except TfdebugError as error:
        outcome = str(error)
    assert str(log) in outcome if isinstance(outcome, str) else 0 <= outcome < 1


def test_the_session_has_it_and_every_format_shows_it(log):
    session = DebugSession()
    report = session.environmental_monitor.analyze(write(log, smi_lines(WATTS, [*range(60), *range(99, 159)])), pue=2)
    session.export("session.json")
    assert only(load_report("session.json"), "power-gap", "warning") == report.findings[0]
    for format in ("table", "markdown", "html"):
        shown = cli("energy", log, "--price", 1, "--format", format).out
        assert ("Wh measured" in shown, "estimated" in shown) == (True, True)
