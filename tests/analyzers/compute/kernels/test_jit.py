"""The kernel cache, through a kernel that compiles quickly."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tfdebug.analyzers.compute.kernels import jit
from tfdebug.analyzers.compute.kernels.histogram import drain
from tfdebug.analyzers.compute.kernels.records import SCRATCH

PROGRAM = """
import sys, numpy as np
from tfdebug.analyzers.compute.kernels.histogram import drain
from tfdebug.analyzers.compute.kernels.records import SCRATCH
scratch = np.zeros(1, SCRATCH)
scratch["counts"][0, [3, 700]] = 1
print(drain(scratch, 1024), "numba" in sys.modules)
"""


def start(cache, temporary):
    environment = os.environ | {"TFDEBUG_CACHE_DIR": str(cache), "TMPDIR": str(temporary)}
    return subprocess.Popen([sys.executable, "-c", PROGRAM], env=environment, stdout=subprocess.PIPE, text=True)


def output(cache, temporary):
    return start(cache, temporary).communicate()[0].split()


def test_two_first_runs_share_a_cache_that_later_runs_load_without_numba(tmp_path):
    racers = [start(tmp_path, tmp_path) for _ in range(2)]
    assert [racer.communicate()[0].split()[0] for racer in racers] == ["2", "2"]
    (entry,) = (tmp_path / "kernels").iterdir()
    assert output(tmp_path, tmp_path) == ["2", "False"]

    entry.write_bytes(entry.read_bytes()[:-9])
    assert output(tmp_path, tmp_path) == ["2", "True"]
    assert output(tmp_path, tmp_path) == ["2", "False"]


def test_a_home_that_cannot_be_written_falls_back_to_the_temporary_folder(tmp_path):
    unwritable = tmp_path / "a file"
    unwritable.touch()
    assert output(unwritable, unwritable) == ["2", "True"]
    assert output(unwritable, tmp_path) == ["2", "True"]
    assert output(unwritable, tmp_path) == ["2", "False"]


def test_code_is_not_loaded_from_a_folder_that_others_can_write(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDEBUG_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    jit.write_cached_code("key", b"code")
    assert jit.read_cached_code("key") == b"code"
    (tmp_path / "kernels").chmod(0o777)
    assert jit.read_cached_code("key") is None


def test_a_kernel_refuses_an_array_that_it_would_misread():
    with pytest.raises(TypeError, match="contiguous"):
        drain(np.zeros(4, SCRATCH)[::2], 64)
