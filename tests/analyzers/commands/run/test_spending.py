import os
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from power_logs import smi_lines, write
from pytest import approx  # noqa: PT013
from training_logs import falling
from training_runs import from_step, healthy_rows, trainer_run, trajectory, write_jsonl

import tfdebug

from support import cli

BEGAN = datetime(2025, 3, 1, 12, tzinfo=UTC)
LOSS = from_step(300, falling(), np.nan)


def seconds_at(step):
    """The run slows down, so that a share of the steps is not a share of the time."""
    return step + 2 * max(step - 200, 0)


def failed_run(folder, **clock):
    rows = [row | {name: at(row["step"]) for name, at in clock.items()} for row in healthy_rows(loss=LOSS)]
    write_jsonl(folder / "log.jsonl", rows)
    return folder


def dated(step):
    return BEGAN.timestamp() + seconds_at(step)


def log_power(folder, hours_east=0, keeps_date=True):
    """Two GPUs, at 300 W each until step 300 and at 100 W from then on. The logger outlives the job."""
    start = BEGAN.replace(tzinfo=None) + timedelta(hours=hours_east)
    path = write(
        folder / "node.csv", smi_lines([[300.0 if s < 500 else 100.0] * 2 for s in range(1001)], start=start, lag=0)
    )
    if keeps_date:
        os.utime(path, (BEGAN.timestamp() + 1000,) * 2)
    return path


def joules(consumption):
    return consumption.basis, consumption.seconds, consumption.kwh * 3.6e6


@pytest.mark.parametrize("hours_east", [0, 5.5, -8])
def test_a_power_log_in_the_folder_measures_what_followed_the_fault(tmp_path, hours_east):
    log_power(failed_run(tmp_path, timestamp=dated), hours_east)
    report = tfdebug.run(tmp_path, price=3600)
    assert joules(report.spending.total) == ("measured", 1000, approx(2 * (499 * 300 + 200 + 500 * 100)))
    assert joules(report.spending.after_fault) == ("measured", 300, approx(300 * 200))
    assert report.spending.after_fault.cost == approx(60)
    assert report.summary.headline.endswith("After step 300 the run spent 16.7 Wh in 5 min (measured).")


def test_a_copied_log_of_another_zone_gives_an_estimate_until_the_zone_is_given(tmp_path):
    log_power(failed_run(tmp_path, timestamp=dated), hours_east=-11.5, keeps_date=False)
    spending = tfdebug.run(tmp_path).spending
    assert joules(spending.after_fault) == ("estimated", 300, approx(0.3 * spending.total.kwh * 3.6e6))
    assert joules(tfdebug.run(tmp_path, utc_offset=-11.5).spending.after_fault) == ("measured", 300, approx(60_000))


def test_without_times_the_part_is_the_share_of_the_steps(tmp_path):
    log_power(failed_run(tmp_path))
    spending = tfdebug.run(tmp_path).spending
    assert (spending.after_fault.basis, spending.after_fault.kwh) == ("estimated", approx(spending.total.kwh / 4))
    assert joules(tfdebug.run(tmp_path, watts=100, hours=4).spending.after_fault) == ("estimated", 3600, approx(36e4))


def test_stated_watts_go_by_the_log_s_clock(tmp_path):
    spending = tfdebug.run(failed_run(tmp_path, _runtime=seconds_at), watts=100, gpus=4).spending
    assert joules(spending.total) == ("estimated", 800, approx(400 * 800))
    assert joules(spending.after_fault) == ("estimated", 300, approx(400 * 300))
    shown = cli("run", tmp_path, "--watts", 100, "--pue", 2).out
    assert "After the fault" in shown
    assert "16.7 Wh estimated" in shown


def test_a_healthy_run_has_a_total_and_its_power_log_is_not_taken_for_its_training_log(tmp_path):
    trainer_run(tmp_path / "out", course=trajectory((100,)))
    (tmp_path / "out/checkpoint-100/trainer_state.json").unlink()
    assert tfdebug.run(tmp_path / "out").spending is None
    assert tfdebug.run(tmp_path / "out", power_log=log_power(tmp_path)).spending.after_fault is None
    log_power(tmp_path / "out")
    assert "no log was found" in str(tfdebug.run(tmp_path / "out").skipped)


def test_a_useless_power_log_fails_only_a_run_that_asked_for_energy(tmp_path):
    assert cli("run", failed_run(tmp_path), "--price", 1).code == 2
    write(tmp_path / "power.csv", smi_lines([["[N/A]"]] * 5))
    report = tfdebug.run(tmp_path)
    assert (report.exit_code, [each.check for each in report.skipped if "power" in each.reason]) == (1, ["energy"])
    assert cli("run", tmp_path, "--price", 1).code == 2
    assert "no energy options" in cli("run", tmp_path, "--watch", "--price", 1).err
