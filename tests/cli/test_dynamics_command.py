import json
import re
from pathlib import Path

import numpy as np
import pytest
from training_logs import cosine, falling, norms, rows_of, warmed

from support import cli


def write(name, **columns):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows_of(**columns)))
    return name


@pytest.fixture
def spiked():
    loss = falling(4000)
    loss[2999] = 12
    return write("log.jsonl", loss=loss, learning_rate=warmed(cosine, 4000), grad_norm=norms(4000))


@pytest.mark.parametrize("locale", ["C", "en_US.UTF-8"])
def test_the_chart_fits_and_shows_a_spike_above_its_mark(spiked, monkeypatch, locale):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("LC_ALL", locale)
    text = cli("dynamics", spiked).out
    lines = text.splitlines()
    top, axis = lines[lines.index("Loss") + 1], lines[lines.index("Loss") + 12]
    assert max(map(len, lines)) <= 80
    assert text.isascii() == (locale == "C")
    assert top.split()[0] == "12.5"
    assert len(top) - 1 == pytest.approx(axis.index("1"), abs=1)
    assert "1 loss-spike at 3,000" in text


@pytest.mark.parametrize("format", ["table", "markdown", "html"])
def test_a_saved_report_is_drawn_the_same(spiked, format):
    cli("dynamics", spiked, "-o", "saved.json")
    drawn = cli("dynamics", spiked, "--format", format).out
    assert "loss-spike at 3,000" in drawn
    assert cli("report", "saved.json", "--format", format).out == drawn


def test_the_svg_draws_the_spike_at_its_height(spiked):
    path = re.search(r'<path class="trace-0" d="([^"]+)"', cli("dynamics", spiked, "--format", "html").out)[1]
    assert " 749.9,40.0 " in path  # 12, on an axis from 0 to 12.5


@pytest.mark.parametrize("format", ["table", "markdown", "html", "json", "junit", "github"])
@pytest.mark.parametrize("loss", [[1.0], [0.0] * 30, [np.nan] * 30, [1e308, -1e308] * 15, [1e-320, 1e308] * 15])
def test_odd_curves_are_drawn(loss, format):
    outcome = cli("dynamics", write("log.jsonl", loss=loss), "--format", format, "--allow-incomplete")
    assert (outcome.code in (0, 1), outcome.err) == (True, "")


@pytest.mark.parametrize("format", ["table", "markdown", "html"])
def test_a_metrics_name_stays_text(format):
    name = "eval_<b>\x1b[31m_loss"
    text = cli("dynamics", write("log.jsonl", loss=falling(), **{name: falling()}), "--format", format).out
    assert "31m" in text
    assert "\x1b" not in text
    assert format == "table" or "<b>" not in text


def test_loss_picks_the_column_and_against_fails_the_gate():
    write("old.jsonl", objective=falling())
    write("new.jsonl", objective=1.2 * falling(seed=1))
    outcome = cli("dynamics", "new.jsonl", "--loss", "objective", "--against", "old.jsonl")
    assert outcome.code == 1
    assert "error regression" in outcome.out
    assert cli("dynamics", "old.jsonl", "--loss", "objective", "--against", "new.jsonl").code == 0


def test_a_policy_sets_the_thresholds(spiked):
    assert cli("dynamics", spiked, "--fail-on", "warning").code == 1
    Path("policy.toml").write_text("[rules.loss-spike]\nratio = 10\n")
    assert cli("dynamics", spiked, "--fail-on", "warning", "--config", "policy.toml").code == 0
