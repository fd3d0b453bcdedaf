"""The compiled kernels in the package: that they are current, serve any CPU, and compute what the source says."""

import pickle
import platform
import runpy
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tfdebug
from tfdebug.analyzers.compute.jit import kernel, lowering, machine_code, shipped
from tfdebug.analyzers.compute.jit.declarations import specialize
from tfdebug.analyzers.compute.kernels.records import Floats

from support import normal

SCRIPTS = Path(__file__).parents[4] / "scripts"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the bitcode is written for x86-64")


def shipped_bitcode():
    return {path.name: path.read_bytes() for path in shipped.FOLDER.glob("*.bc")}


def test_the_files_are_current():
    assert shipped.current_stamp(), "run `make kernels`"


def test_every_kernel_compiles_to_standalone_code_and_that_is_what_ships():
    program = "import pickle, sys, write_kernels; pickle.dump(write_kernels.compile_all(), sys.stdout.buffer)"
    fresh = pickle.loads(subprocess.check_output([sys.executable, "-c", program], cwd=SCRIPTS))
    kept, stamp = shipped_bitcode(), shipped.current_stamp()
    assert fresh.keys() == kept.keys()
    tools = sysconfig.get_platform(), sysconfig.get_python_version(), version("numba")
    if tools == ("linux-x86_64", stamp.python, stamp.numba):  # others give other bytes
        assert [name for name in fresh if fresh[name] != kept[name]] == [], "run `make kernels`"


@on_x86
def test_the_library_is_the_bitcode_compiled():
    script = runpy.run_path(str(SCRIPTS / "write_kernels.py"))
    if script["linker_version"]() != shipped.current_stamp().linker:
        pytest.skip("another linker gives other bytes")
    bitcodes = map(shipped.read_bitcode, sorted(script["all_specializations"]()))
    assert script["link_library"](bitcodes) == (shipped.FOLDER / shipped.LIBRARY_FILE).read_bytes()


def test_a_kernel_that_allocates_is_refused():
    def allocates(values: Floats) -> None:
        values[0] = np.sort(values)[-1]

    with pytest.raises(lowering.NotStandaloneError, match=r"allocates needs .*NRT"):
        lowering.to_bitcode(specialize(kernel.helper(allocates), {}))


def test_nothing_that_ships_is_used_after_an_edit(monkeypatch):
    monkeypatch.setattr(shipped, "sources_digest", lambda: "edited")
    monkeypatch.setattr(shipped, "current_stamp", shipped.current_stamp.__wrapped__)
    assert (shipped.current_stamp(), shipped.library.__wrapped__()) == (None, None)


def figures():
    """Runs the scan and the comparison on each width, on small and large tensors, with and without a NaN."""
    a = {}
    for dtype in (ml_dtypes.bfloat16, np.float16, np.float32, np.float64):
        for shape in ((9, 13), (33, 1001)):
            a[f"{np.dtype(dtype).name}.{shape[0]}.weight"] = array = normal(*shape).astype(dtype)
            array[-2, 5] = np.nan
    b = {name: array[::-1].copy() * array.dtype.type(1.5) for name, array in a.items()}
    rows = [
        (row.zeros, row.nan, row.min, row.l2, row.kurtosis, row.entropy, row.rows.largest, row.columns.typical)
        for row in tfdebug.inspect(a).tensors
    ]
    changes = [(row.changed, row.max_abs_diff, row.relative_l2, row.cosine) for row in tfdebug.compare(a, b).tensors]
    return [figure for row in (*rows, *changes) for figure in row]


def assert_same_figures_with(monkeypatch, load):
    expected, loaded = figures(), {}

    def load_once(self, signature):
        specialization = self.specializations[signature]
        return loaded.get(specialization) or loaded.setdefault(specialization, load(specialization))

    monkeypatch.setattr(kernel.Kernel, "_for", load_once)
    assert figures() == pytest.approx(expected, rel=1e-11)
    names = [each.function.__name__ for each in loaded]
    assert [names.count(name) for name in ("accumulate_block", "measure_batch", "compare_runs")] == [3, 3, 3]


@on_x86
def test_the_oldest_x86_64_gets_the_same_figures(monkeypatch):
    def load(specialization):
        code = machine_code.to_object_file(shipped.read_bitcode(specialization.name), machine_code.Cpu("x86-64", ""))
        return kernel._Loaded(machine_code.link(specialization, code), kernel._c_arguments)

    assert_same_figures_with(monkeypatch, load)


def test_the_source_as_plain_python_gets_the_same_figures(monkeypatch):
    def load(specialization):
        return kernel._Loaded(np.errstate(all="ignore")(specialization.function), list)

    assert_same_figures_with(monkeypatch, load)
