"""The ways in which a kernel is loaded, mostly through one that compiles quickly."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tfdebug.analyzers.compute.jit import machine_code, shipped
from tfdebug.analyzers.compute.kernels.histogram import drain
from tfdebug.analyzers.compute.kernels.records import SCRATCH
from tfdebug.loaders.io.disk_cache import DiskCache

from support import COMMAND, FIXTURES, WITHOUT_BITCODE, WITHOUT_LIBRARY, cli

PROGRAM = """
import sys, numpy as np
from tfdebug.analyzers.compute.kernels.histogram import drain
from tfdebug.analyzers.compute.kernels.records import SCRATCH
scratch = np.zeros(1, SCRATCH)
scratch["counts"][0, [3, 700]] = 1
print(drain(scratch, 1024), next((name for name in ("numba", "llvmlite") if name in sys.modules), None))
"""
BROKEN_LLVMLITE = WITHOUT_LIBRARY + "import llvmlite.binding as llvm; del llvm.ObjectFileRef\n"
OLDER_LLVM = WITHOUT_LIBRARY + "from tfdebug.analyzers.compute.jit import machine_code as m; m.LLVM_VERSION = (20,)\n"


def run(command, cache, **variables):
    environment = os.environ | {"TFDEBUG_CACHE_DIR": str(cache), "TMPDIR": str(cache)} | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def compiler(cache, before="", **variables):
    """Runs a kernel in a new process, and returns the heaviest of Numba and llvmlite that it took."""
    found, name = run([sys.executable, "-c", before + PROGRAM], cache, **variables).stdout.split()
    assert found == "2"
    return name


@pytest.mark.skipif(sys.platform != "linux" or "+avx2" not in machine_code.host_cpu().features, reason="has no library")
def test_the_common_machine_needs_no_compiler_and_no_cache(tmp_path):
    assert compiler(tmp_path) == "None"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "before",
    [
        "import numpy; numpy.show_config = lambda _: {'SIMD Extensions': {'found': ['AVX']}}\n",
        "from tfdebug.analyzers.compute.jit import shipped; shipped.LIBRARY_FILE = 'removed.so'\n",
    ],
    ids=["older CPU", "library removed"],
)
def test_another_needs_no_numba_and_keeps_machine_code_that_is_checked_before_use(tmp_path, before):
    assert compiler(tmp_path, before) == "llvmlite"
    (entry,) = (tmp_path / "kernels").iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-9])
    assert compiler(tmp_path, before) == "llvmlite"
    assert entry.read_bytes() == whole


@pytest.mark.parametrize("before", [WITHOUT_BITCODE, OLDER_LLVM], ids=["edited", "older LLVM"])
def test_without_usable_bitcode_numba_compiles_once_for_each_of_its_versions(tmp_path, before):
    upgraded = "import importlib.metadata as m; m.version = lambda _, real=m.version: real(_) + '.post1'\n"
    assert [compiler(tmp_path, code) for code in (before, before, before + upgraded)] == ["numba", "llvmlite", "numba"]


@pytest.mark.parametrize("kept", ["", "stamp.json"])
def test_files_that_a_packager_removed_are_compiled_once(tmp_path, kept):
    if kept:
        shutil.copy(shipped.FOLDER / kept, tmp_path)
    before = f"from tfdebug.analyzers.compute.jit import shipped; shipped.FOLDER = shipped.Path({str(tmp_path)!r})\n"
    assert [compiler(tmp_path, before), compiler(tmp_path, before)] == ["numba", "llvmlite"]


def test_a_home_that_cannot_be_written_falls_back_to_the_temporary_folder(tmp_path):
    unwritable = tmp_path / "a file"
    unwritable.touch()
    assert compiler(unwritable, WITHOUT_LIBRARY) == "llvmlite"
    assert compiler(unwritable, WITHOUT_BITCODE, TMPDIR=str(tmp_path)) == "numba"
    assert compiler(unwritable, WITHOUT_BITCODE, TMPDIR=str(tmp_path)) == "llvmlite"


@pytest.mark.parametrize(
    ("before", "expected"),
    [(WITHOUT_LIBRARY, "llvmlite"), (WITHOUT_BITCODE, "numba"), (BROKEN_LLVMLITE, "numba")],
    ids=["bitcode", "numba", "njit"],
)
def test_every_way_works_with_numba_disable_jit(tmp_path, before, expected):
    assert compiler(tmp_path, before, NUMBA_DISABLE_JIT="1") == expected


def test_a_first_run_is_silent_and_gives_the_same_report(tmp_path):
    arguments = ["inspect", str(FIXTURES / "demo"), "--format", "json"]
    done = run([*COMMAND, *arguments], tmp_path, NUMBA_DISABLE_JIT="1")
    assert (done.returncode, done.stderr) == (1, "")
    assert json.loads(done.stdout)["tensors"] == cli(*arguments).json["tensors"]


def test_a_failure_falls_back_to_njit_and_says_so_once(tmp_path):
    arguments = ["inspect", str(FIXTURES / "demo"), "--format", "json"]
    program = f"{BROKEN_LLVMLITE}from tfdebug.cli.main import main; main()"
    done = run([sys.executable, "-c", program, *arguments], tmp_path)
    (line,) = done.stderr.splitlines()
    assert "ObjectFileRef" in line
    assert "numba.njit" in line
    assert done.returncode == 1
    keys = ("count", "nan", "zeros", "min", "max", "l2", "std", "entropy")
    got, expected = (
        [row[key] or 0 for row in report["tensors"] for key in keys]
        for report in (json.loads(done.stdout), cli(*arguments).json)
    )
    assert got == pytest.approx(expected, rel=1e-12)


def test_a_program_is_warned_of_the_fallback(tmp_path):
    done = run([sys.executable, "-c", BROKEN_LLVMLITE + PROGRAM], tmp_path)
    assert done.stderr.count("RuntimeWarning: ") == 1


def test_code_is_not_loaded_from_a_folder_that_others_can_write(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDEBUG_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    cache = DiskCache("kernels")
    cache.write(b"key", b"code")
    assert cache.read(b"key") == b"code"
    (tmp_path / "kernels").chmod(0o777)
    assert cache.read(b"key") is None


def test_a_kernel_refuses_an_array_that_it_would_misread():
    with pytest.raises(TypeError, match="contiguous"):
        drain(np.zeros(4, SCRATCH)[::2], 64)
    with pytest.raises(TypeError, match="does not declare"):
        drain(np.zeros(4), 64)
