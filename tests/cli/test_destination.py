"""Where a report is written, and what it may never replace."""

import json
import os
import signal
import subprocess
import sys

import pytest
import saves

from support import COMMAND, COMPILING_COMMAND, FIXTURES, cli, decoder, save

DEMO = FIXTURES / "demo"


@pytest.mark.parametrize(
    ("given", "target"),
    [
        ("", "checkpoint-100/trainer_state.json"),
        ("", "checkpoint-100/README.md"),
        ("", "latest"),
        ("", "train.log"),
        ("", "report.txt"),
        ("checkpoint-200", "train.log"),
        ("checkpoint-200", "all_results.json"),
        ("checkpoint-200", "checkpoint-100/trainer_state.json"),
        ("checkpoint-200/model.safetensors", "checkpoint-200/tokenizer_config.json"),
        ("checkpoint-200/model.safetensors", "checkpoint-200/rng_state.pth"),
    ],
)
@pytest.mark.parametrize("is_link", [False, True])
def test_no_file_of_a_run_is_replaced(tmp_path, given, target, is_link):
    run = saves.trainer(tmp_path / "run").parent
    for name in ("latest", "train.log", "report.txt", "all_results.json"):
        (run / name).write_text("global_step200")
    before = (run / target).read_bytes()
    (tmp_path / "link").symlink_to(run / target)
    outcome = cli("inspect" if given else "run", run / given, "-o", tmp_path / "link" if is_link else run / target)
    assert (outcome.code, "will not replace it" in outcome.err, (run / target).read_bytes()) == (2, True, before)


@pytest.mark.parametrize("format", ["table", "json", "markdown", "junit", "github", "html"])
@pytest.mark.parametrize("flags", [[], ["-q"], ["--headers-only"]])
def test_an_earlier_report_in_the_folder_is_replaced(tmp_path, format, flags):
    save(tmp_path, decoder(layers=2))
    for options in (["--format", format, *flags], ["--format", "json"]):
        assert cli("inspect", tmp_path, "-o", tmp_path / "out", *options).code == 0
    assert json.loads((tmp_path / "out").read_text())["verdict"] == "pass"


def test_any_other_file_outside_the_input_is_replaced(tmp_path):
    (tmp_path / "out.txt").write_text("old")
    assert cli("inspect", save(tmp_path / "m.safetensors", decoder(layers=2)), "-o", tmp_path / "out.txt").code == 0
    assert (tmp_path / "out.txt").read_text().startswith("PASS")


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/{}"])
def test_a_descriptor_is_written_through(tmp_path, name):
    with (tmp_path / "ci.log").open("w") as log:
        print("earlier", file=log, flush=True)
        stdout = log if "stdout" in name else None
        subprocess.run(
            [*COMMAND, "inspect", DEMO, "-o", name.format(log.fileno())],
            stdout=stdout,
            pass_fds=[log.fileno()],
            check=False,
        )
        print("later", file=log, flush=True)
    lines = (tmp_path / "ci.log").read_text().splitlines()
    assert (lines[0], lines[1][:4], lines[-1]) == ("earlier", "FAIL", "later")


def test_sigterm_leaves_no_draft(tmp_path):
    environment = os.environ | {"TFDEBUG_CACHE_DIR": str(tmp_path), "TMPDIR": str(tmp_path)}
    command = [*COMPILING_COMMAND, "inspect", DEMO, "-o", tmp_path / "out.json"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        assert "compiling kernels" in process.stderr.readline()
        process.terminate()
        assert (process.wait(), process.stderr.read()) == (-signal.SIGTERM, "")
    assert not [file for file in tmp_path.iterdir() if file.is_file()]


@pytest.mark.parametrize("module", ["msgspec", "typer", "numpy._core.multiarray", "tfdebug.analyzers.core.options"])
def test_ctrl_c_during_any_import_is_quiet(module):
    program = f"""
import signal, sys
sys.addaudithook(lambda event, args: event == "import" and args[0] == {module!r} and signal.raise_signal(signal.SIGINT))
sys.argv[1:] = ["inspect", {str(DEMO)!r}]
from tfdebug.cli.main import main
main()"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.strip()) == (130, "")


@pytest.mark.parametrize(
    "flags", [["report"], ["inspect", DEMO, "--baseline"], ["inspect", DEMO, "--config"], ["profile"]]
)
def test_a_fifo_without_a_writer_is_not_waited_for(tmp_path, flags):
    os.mkfifo(tmp_path / "fifo")
    assert cli(*flags, tmp_path / "fifo").code in (1, 2)


@pytest.mark.parametrize("key", ["exit_code", "verdict", "complete"])
def test_a_saved_report_without_its_result_gets_a_message(tmp_path, key):
    report = cli("inspect", DEMO, "--format", "json").json
    del report[key]
    (tmp_path / "r.json").write_text(json.dumps(report))
    outcome = cli("report", tmp_path / "r.json")
    assert (outcome.code, outcome.out, f"the report lacks {key}" in outcome.err) == (2, "", True)


def test_a_config_has_a_limit_of_its_own(tmp_path):
    save(tmp_path, decoder(layers=2), config={"labels": " " * 13 * 2**20})
    outcome = cli("inspect", tmp_path)
    assert (outcome.code, "past the limit of 12,582,912" in outcome.err) == (2, True)


@pytest.mark.parametrize("flags", [[], ["-q"], ["-q", "--allow-incomplete"]])
def test_what_is_unread_is_shown_first_and_routine_skips_take_one_line(tmp_path, flags):
    last = saves.trainer(tmp_path)
    (last / "critic.pdparams").write_bytes(bytes(range(256)))
    (tmp_path / "checkpoint-100/scheduler.pt").write_bytes(b"")
    out = cli("run", tmp_path, "--no-cache", *flags).out
    assert out.index("\nunread\n") < out.index("critic.pdparams") < out.index("error damaged-file")
    assert out.count("Not checked") == (0 if flags else 1)
