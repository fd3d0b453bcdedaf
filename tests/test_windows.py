"""Windows is not supported, and gets one line that says so. It is simulated by removing what it lacks."""

import subprocess
import sys

import pytest

from tfdebug.loaders.errors import NEEDS_POSIX

from support import FIXTURES

AS_ON_WINDOWS = """
import mmap, os, signal, sys
del os.pread, os.preadv, os.pwrite, os.O_NONBLOCK, os.getuid, os.killpg, mmap.MAP_PRIVATE
del signal.SIGHUP, signal.SIGBUS, signal.SIGVTALRM, signal.setitimer
sys.modules["fcntl"] = sys.modules["resource"] = None
"""
ENTRIES = {
    "script": "from tfdebug.cli.main import main; main()",
    "module": "import runpy; runpy.run_module('tfdebug', run_name='__main__')",
}


def run_as_on_windows(code, *arguments):
    return subprocess.run([sys.executable, "-c", AS_ON_WINDOWS + code, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("arguments", [["--help"], ["inspect", FIXTURES / "demo"], ["inspect", "model.h5"]])
def test_the_command_suggests_wsl_in_one_line(entry, arguments):
    done = run_as_on_windows(ENTRIES[entry], *arguments)
    assert (done.returncode, done.stdout, done.stderr) == (2, "", f"tfdebug: {NEEDS_POSIX}\n")
    assert "WSL" in done.stderr


def test_each_python_function_raises_the_same_line():
    code = """
import tfdebug
from tfdebug.analyzers.core.command_names import COMMAND_NAMES

for name in (*COMMAND_NAMES, "load_report", "DebugSession"):
    try:
        getattr(tfdebug, name)("model")
    except tfdebug.TfdebugError as error:
        print(error)
    else:
        print(name, "ran")
"""
    done = run_as_on_windows(code)
    assert (set(done.stdout.splitlines()), done.stderr) == ({NEEDS_POSIX}, "")
