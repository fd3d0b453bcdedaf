"""The notes and legends that the reporters share."""

import io

import numpy as np
import pytest

import tfdebug
from tfdebug.analyzers.core.report import Skipped, SourceFile
from tfdebug.cli.reporters import phrases
from tfdebug.cli.reporters.terminal import Terminal

from support import FIXTURES, cli, decoder, entry, raw_safetensors, save

FORMATS = ["table", "markdown", "html"]


@pytest.mark.parametrize("format", [*FORMATS, "junit", "github"])
def test_unread_input_is_not_called_values(tmp_path, format):
    path = tmp_path / "model.safetensors"
    path.write_bytes(raw_safetensors({"w": entry("Q9", [4], 0, 4)}, bytes(4)))
    out = cli("inspect", path, "--format", format).out
    assert "1 tensor not read" in out
    assert "Not checked: values" not in out
    assert "values (not checked)" not in out
    assert tfdebug.inspect(path).skipped[0].check == "values"


def test_a_skipped_check_that_is_no_rule_is_named_in_words():
    report = tfdebug.inspect(decoder())
    report.skipped = [Skipped("dynamics", "no log was found")]
    assert phrases.footnotes(report) == ["Not checked: the loss curve (no log was found)."]


@pytest.mark.parametrize(
    ("others", "named"),
    [
        (["out/a/checkpoint-200", "out/b/checkpoint-200"], "a/checkpoint-200 and b/checkpoint-200"),
        (["out/ema.pt", "out/ema.pt"], "ema.pt"),
        (["out/critic/checkpoint-300"], "critic/checkpoint-300"),
    ],
)
def test_other_weights_are_told_apart_from_each_other_and_from_those_judged(others, named):
    report = tfdebug.inspect(decoder())
    report.sources = [SourceFile("out/actor/checkpoint-300/model.safetensors", "safetensors", 1)]
    report.summary.other_weights = others
    assert f"not checked: {named}. " in phrases.footnotes(report)[-1]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("value", "legend"), [(0, "every value is zero"), (3, "every value is 3")])
def test_a_heat_map_of_one_value_has_no_scale(tmp_path, format, value, legend):
    path = save(tmp_path / "model.safetensors", {"w": np.full((64, 64), value, np.float32)})
    out = cli("inspect", path, "--tensor", "w", "--format", format).out
    assert legend in out
    assert "░░▒▒" not in out
    assert "░ is" not in out
    assert "linear-gradient" not in out


def test_a_subtitle_breaks_between_its_phrases(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    lines = Terminal(io.StringIO()).phrases(["1 checkpoint", "log metrics.jsonl", "3 gradient dumps"], "", ("  ", ""))
    assert [line[-1][0] for line in lines][1:] == ["3 gradient dumps"]


def test_a_command_to_copy_is_shown_as_code(monkeypatch):
    monkeypatch.chdir(FIXTURES)
    command = "tfdebug fix demo demo-fixed --from CHECKPOINT"
    assert f"<code>{command}</code>" in cli("inspect", "demo", "--format", "html").out
    assert f" `{command}`" in cli("inspect", "demo", "--format", "markdown").out
