"""The terminal report."""

import os
import subprocess

import numpy as np
import pytest

from tfdebug.cli.reporters import glyphs

from support import COMMAND, FIXTURES, cli, decoder, normal, save

DEMO = FIXTURES / "demo"
VIEWS = [[], ["--all"], ["--tensor", "layers.4.mlp.up_proj.weight"], ["--tensor", "model.norm.weight"]]


def listed_names(outcome):
    return [line.split()[0] for line in outcome.out.splitlines() if line.startswith(("model.", "lm_head"))]


def test_the_verdict_comes_first_then_findings_then_roles():
    out = cli("inspect", DEMO).out
    assert out.startswith("FAIL  1 error in 57 tensors.")
    assert out.index("error non-finite") < out.index("→ ") < out.index("model.layers.*.mlp.up_proj.weight")


@pytest.mark.parametrize("width", [80, 160])
@pytest.mark.parametrize("view", VIEWS)
def test_lines_fit(monkeypatch, width, view):
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.chdir(FIXTURES)
    assert max(map(len, cli("inspect", "demo", *view).out.splitlines())) <= width


def test_long_names_stay_whole_and_sort_naturally(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    names = [f"model.diffusion_model.input_blocks.{index}.transformer.attention.to_out.weight" for index in (2, 10)]
    assert listed_names(cli("inspect", save(tmp_path, {n: normal(4, 4, seed=len(n)) for n in names}), "--all")) == names


def test_a_model_with_many_roles_still_fits_two_screens(tmp_path):
    tensors = {f"{a}{b}.weight": normal(4, 4, seed=ord(a) * ord(b)) for a in "abcdefghij" for b in "klmnopqrst"}
    out = cli("inspect", save(tmp_path, tensors)).out
    assert len(out.splitlines()) < 48
    assert "76 smaller roles" in out


def test_sort_and_top(tmp_path):
    tensors = decoder()
    by_std = sorted(tensors, key=lambda name: tensors[name].std())
    save(tmp_path, tensors)
    assert listed_names(cli("inspect", tmp_path, "--sort", "std", "--top", 3)) == by_std[:-4:-1]
    assert listed_names(cli("inspect", tmp_path, "--sort=-std")) == by_std
    assert listed_names(cli("inspect", tmp_path, "--top", 1)) == [max(tensors, key=lambda n: np.abs(tensors[n]).max())]


def test_quiet_shows_only_problems():
    assert cli("inspect", FIXTURES / "safetensors/sharded", "-q").out == ""
    out = cli("inspect", DEMO, "-q").out
    assert "non-finite" in out
    assert "RMS" not in out


def run_with(view, **environment):
    command = [*COMMAND, "inspect", DEMO, *view]
    return subprocess.run(command, env=os.environ | environment, capture_output=True).stdout


def test_colour_follows_the_environment():
    assert b"\x1b[" in run_with([], FORCE_COLOR="1", TERM="xterm")
    assert b"\x1b" not in run_with([], FORCE_COLOR="1", NO_COLOR="1", TERM="xterm")
    assert b"\x1b" not in run_with([])


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("setting", [{"PYTHONIOENCODING": "ascii"}, {"LC_ALL": "C"}, {"LANG": "C"}])
def test_a_terminal_without_utf8_gets_plain_ascii(view, setting):
    out = run_with(view, **setting)
    assert b"model." in out
    assert out.isascii()
    assert b"\\" not in out


def test_thinning_a_series_keeps_its_spikes():
    series = [1.0] * 1000
    series[123], series[777] = 50.0, 0.001
    assert sorted(set(glyphs.downsample(series, 10))) == [0.001, 1.0, 50.0]


def test_a_long_name_runs_on_into_empty_cells(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    (line,) = [line for line in cli("inspect", DEMO).out.splitlines() if "post_attention_layernorm" in line]
    assert "1.01" in line
