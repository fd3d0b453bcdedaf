"""Exit codes, errors and outputs, as a script meets them."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tfdebug

from support import COMMAND, COMPILING_COMMAND, FIXTURES, cli, decoder, entry, normal, raw_safetensors, save

DEMO, HEALTHY = FIXTURES / "demo", FIXTURES / "safetensors/sharded"


def test_exit_codes():
    assert [cli("inspect", path).code for path in (HEALTHY, DEMO, "absent")] == [0, 1, 2]
    assert cli("inspect", DEMO, "--fail-on", "never").code == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["inspect", "absent.safetensors"], "absent.safetensors: no such file"),
        (["inspect", FIXTURES / "README.md"], "README.md: not a tensor format"),
        (["inspect", FIXTURES / "writers"], "writers: holds no weights"),
        (["inspect", DEMO, "--include", "nothing"], "select none"),
        (["inspect", DEMO, "--threads", "0"], "--threads"),
        (["inspect", DEMO, "--sort", "beauty"], "'beauty' is not one of"),
        (["inspect", DEMO, "--format", "yaml"], "--format"),
        (["inspect", DEMO, "-o", "no/folder/report.json"], "cannot write no/folder/report.json"),
        (["inspect"], "Missing argument"),
        (["insect"], "No such command"),
    ],
)
def test_what_cannot_be_judged_gets_one_line(arguments, cause):
    outcome = cli(*arguments)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert cause in outcome.err


def test_a_bug_is_exit_2_without_a_traceback(monkeypatch):
    monkeypatch.delenv("TFDEBUG_TRACEBACK")
    monkeypatch.setattr("tfdebug.analyzers.commands.inspect.analyze.measure", lambda *_, **__: 1 / 0)
    outcome = cli("inspect", DEMO)
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert "ZeroDivisionError" in outcome.err


def test_several_paths_give_a_document_each_and_the_highest_code():
    outcome = cli("inspect", HEALTHY, "absent", DEMO, "--format", "json")
    documents = [json.loads(line) for line in outcome.out.splitlines()]
    assert [(each["verdict"], each["exit_code"]) for each in documents] == [("pass", 0), ("incomplete", 2), ("fail", 1)]
    assert outcome.code == 2
    assert "absent" in documents[1]["error"]


def test_headers_only_reads_no_values_and_never_says_pass():
    outcome = cli("inspect", DEMO, "--headers-only", "--format", "json")
    assert (outcome.code, outcome.json["verdict"], outcome.json["complete"]) == (0, "incomplete", False)
    assert {row["nan"] for row in outcome.json["tensors"]} == {None}


def test_include_and_exclude():
    outcome = cli("inspect", DEMO, "--include", "*.mlp.up*", "--exclude", "*.4.*", "--format", "json")
    assert [row["block"] for row in outcome.json["tensors"]] == [0, 1, 2, 3, 5]
    assert outcome.code == 0


def test_output_goes_to_a_file_in_the_format_of_its_suffix(tmp_path):
    outcome = cli("inspect", DEMO, "-o", tmp_path / "report.json")
    assert (outcome.code, outcome.out) == (1, "")
    assert tfdebug.load_report(tmp_path / "report.json") == tfdebug.inspect(str(DEMO))


def test_a_full_disk_keeps_the_old_report(tmp_path, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "report.json").write_text("old")
    monkeypatch.setattr(os, "fsync", no_space)
    outcome = cli("inspect", HEALTHY, "-o", tmp_path / "report.json")
    assert outcome.code == 2
    assert "report.json: no space left" in outcome.err
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("report.json", "old")]


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "other.safetensors"])
def test_a_report_never_replaces_an_input(tmp_path, name):
    save(tmp_path / "other.safetensors", {"w": normal(4, 4)})
    save(tmp_path, {"w": normal(4, 4)}, config={})
    before = (tmp_path / name).read_bytes()
    assert cli("inspect", tmp_path, "-o", tmp_path / name).code == 2
    assert (tmp_path / name).read_bytes() == before


def test_a_path_that_is_not_unicode(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.safetensors")
    path.write_bytes(raw_safetensors({"w": entry("F32", [1], 0, 4)}, np.float32("nan").tobytes()))
    assert cli("inspect", path, "--format", "json").json["findings"][0]["files"][0].endswith("caf\\udce9.safetensors")


@pytest.mark.parametrize("format", ["table", "json"])
def test_a_closed_pipe_keeps_the_verdict(tmp_path, format):
    save(tmp_path, decoder(layers=40, width=8))
    for paths, code in (([tmp_path], 0), ([tmp_path, DEMO], 1)):
        read_end, write_end = os.pipe()
        os.close(read_end)
        command = [*COMMAND, "inspect", *paths, "--all", "--format", format]
        done = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE, text=True)
        os.close(write_end)
        assert done.returncode == code
        assert "Error" not in done.stderr


def test_ctrl_c_exits_130_even_while_compiling(tmp_path):
    environment = os.environ | {"TFDEBUG_CACHE_DIR": str(tmp_path), "TMPDIR": str(tmp_path)}
    command = [*COMPILING_COMMAND, "inspect", DEMO, "-o", tmp_path / "out.json"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        assert "compiling kernels" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (130, "")
    assert not [file for file in tmp_path.iterdir() if file.is_file()]


def modules_after(*arguments):
    program = f"import sys; from tfdebug.cli.error_boundary import run; run({list(arguments)}); print(*sys.modules)"
    return set(subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.split())


def test_help_imports_neither_numba_nor_numpy():
    imported = modules_after("inspect", "--help")
    assert "typer" in imported
    assert not imported & {"numba", "llvmlite", "numpy"}


def test_a_warm_scan_imports_only_what_it_uses():
    cli("inspect", DEMO)
    imported = modules_after("inspect", str(DEMO))
    assert "tfdebug.analyzers.compute.kernels.accumulate" in imported
    assert "textual" not in imported
    assert not imported & {"numba", "torch", "ml_dtypes", "h5py", "jinja2", "pydantic", "dask", "distributed"}


def test_a_pyproject_without_a_policy_imports_no_other_command():
    Path("pyproject.toml").write_text("[project]\nname = 'mine'\n")
    imported = modules_after("inspect", str(DEMO))
    assert "tomllib" in imported
    assert {name.split(".")[3] for name in imported if name.startswith("tfdebug.analyzers.commands.")} == {"inspect"}


def test_version_and_completion():
    assert cli("--version").out == f"tfdebug {tfdebug.__version__}\n"
    words = {"_TFDEBUG_COMPLETE": "complete_bash", "COMP_WORDS": "tfdebug inspect --hea", "COMP_CWORD": "2"}
    assert subprocess.run(COMMAND, env=os.environ | words, capture_output=True, text=True).stdout == "--headers-only\n"
