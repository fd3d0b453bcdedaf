"""A report in Python: how it prints, shows in a notebook, saves itself and gives its tables."""

import builtins
import html
import pickle
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import msgspec
import numpy as np
import pandas as pd
import pytest
from IPython.core.formatters import DisplayFormatter
from IPython.lib.pretty import pretty
from training_runs import trainer_run

import tfdebug
from tfdebug.analyzers.core.command import all_commands
from tfdebug.analyzers.core.options import Format

from support import FIXTURES, cli, decoder, save

DEMO = FIXTURES / "demo"
LOSSES = [3 / step for step in range(1, 41)]


@pytest.fixture(scope="module")
def report():
    return tfdebug.inspect(DEMO)


def test_it_prints_as_the_command_does(report):
    assert f"{report}\n" == cli("inspect", DEMO).out
    assert report.render(all=True) == cli("inspect", DEMO, "--all").out
    assert repr(report) == f"<InspectReport FAIL: {report.summary.headline}>"


def test_its_text_is_the_same_within_jupyter(report, monkeypatch):
    outside = str(report)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr(builtins, "get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
    assert str(report) == outside


def test_ipython_shows_the_text_and_jupyter_the_page(report):
    shown, _ = DisplayFormatter().format(report)
    assert shown["text/plain"] == str(report)
    assert report.summary.headline in html.unescape(shown["text/html"])
    assert pretty([report]) == f"[{report!r}]"


def test_nothing_of_the_page_lies_outside_its_frame():
    name = '"></iframe><script>alert(1)</script>'
    frame = tfdebug.inspect({name: np.full(3, np.nan)})._repr_html_()
    assert re.findall(r"<[^ >]*", frame) == ["<iframe", "</iframe"]
    assert html.unescape(re.search(r'srcdoc="([^"]*)"', frame)[1]).count("<script>") == 1


@pytest.mark.parametrize("format", get_args(Format))
def test_it_saves_what_the_command_writes(report, format):
    report.save(Path("saved"), format)
    assert Path("saved").read_text() == cli("inspect", DEMO, "--format", format).out


@pytest.mark.parametrize("name", ["r.json", "r.HTML", "r.md", "r.xml", "r.txt"])
def test_the_suffix_names_the_format(report, name):
    cli("inspect", DEMO, "-o", name)
    written = Path(name).read_text()
    report.save(name)
    assert Path(name).read_text() == written


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "notes.md"])
def test_it_replaces_no_file_of_its_input(name):
    folder = save(Path("model"), decoder(layers=1), config={})
    (folder / "notes.md").write_text("mine")
    before = (folder / name).read_bytes()
    with pytest.raises(tfdebug.TfdebugError, match="will not replace"):
        tfdebug.inspect(folder).save(folder / name)
    assert (folder / name).read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("a", "pdf"), "one of table, json"), ((3,), "got int"), (("no/a.json",), "cannot write")],
)
def test_a_bad_save_is_an_error_and_leaves_nothing(report, arguments, message):
    with pytest.raises(tfdebug.TfdebugError, match=message):
        report.save(*arguments)
    assert list(Path().iterdir()) == []


def test_a_loaded_or_pickled_report_does_all_the_same(report):
    report.save("report.json")
    for copy in (tfdebug.load_report("report.json"), pickle.loads(pickle.dumps(report))):
        assert msgspec.json.encode(copy) == msgspec.json.encode(report)
        assert (str(copy), copy.rows("tensors")) == (str(report), report.rows("tensors"))


def test_pandas_takes_the_records_and_the_rows(report):
    records, rows = pd.DataFrame(report.tensors), pd.DataFrame(report.rows("tensors"))
    assert list(records.nan) == list(rows.nan) == [each.nan for each in report.tensors]
    assert rows["quantiles.p50"][0] == report.tensors[0].quantiles.p50
    assert pd.DataFrame(report.findings).rule[0] == report.rows()[0]["rule"] == "non-finite"
    assert len(report.rows("groups")) == len(report.summary.groups) > 0
    with pytest.raises(tfdebug.TfdebugError, match=r"no table 'tensor'; its tables are .*tensors"):
        report.rows("tensor")


def test_curves_have_a_row_for_each_point():
    curves = pd.DataFrame(tfdebug.dynamics(LOSSES).rows("curves"))
    assert (list(curves.step), list(curves.value)) == (list(range(1, 41)), pytest.approx(LOSSES, rel=1e-4))


@pytest.mark.parametrize("command", all_commands(), ids=lambda command: command.name)
def test_every_type_of_report_has_tables(command):
    empty = command.report_type(inputs=[])
    assert "findings" in empty.tables
    assert all(empty.rows(table) == [] for table in empty.tables)


def test_a_sessions_report_joins_the_tables_of_its_parts(tmp_path):
    with tfdebug.DebugSession() as session:
        session.debug_tensor(np.ones(3), "first")
        session.debug_tensor(np.full(3, np.nan), "second")
        session.model_diagnostics.analyze(trainer_run(tmp_path / "run"))
    report = session.report
    assert [(row["report"], row["name"]) for row in report.rows("tensors")] == [(0, "first"), (1, "second")]
    assert all(len(pd.DataFrame(report.rows(table))) == len(report.rows(table)) for table in report.tables)
    assert "name" in pd.DataFrame(report.reports[2].checkpoints)
    report.save("session.json")
    assert f"{report}\n" == cli("report", "session.json").out
    assert "second" in report._repr_html_()


def test_none_of_it_imports_torch_pandas_or_ipython():
    script = f"""
import sys, numpy, tfdebug
losses = {LOSSES}
for report in tfdebug.inspect({{"w": numpy.ones(3)}}), tfdebug.dynamics(losses), tfdebug.dynamics({{"loss": losses}}):
    str(report), repr(report), report._repr_html_(), report.rows(), report.save("report.json")
try:
    tfdebug.optimizer(object())
except tfdebug.TfdebugError:
    print(sorted({{"torch", "pandas", "IPython"}} & sys.modules.keys()))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
