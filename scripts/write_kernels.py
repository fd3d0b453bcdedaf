"""Compiles every kernel to the bitcode that ships with the package, and writes it to the folder that is given."""

import os
import pkgutil
import sys
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import msgspec

from tfdebug.analyzers.compute import kernels
from tfdebug.analyzers.compute.jit import machine_code, shipped
from tfdebug.analyzers.compute.jit.declarations import Specialization
from tfdebug.analyzers.compute.jit.kernel import Kernel


def all_specializations() -> dict[str, Specialization]:
    modules = [import_module(f"{kernels.__name__}.{each.name}") for each in pkgutil.iter_modules(kernels.__path__)]
    found = [value for module in modules for value in vars(module).values() if isinstance(value, Kernel)]
    return {each.name: each for kernel in found for each in kernel.specializations.values()}


def compile_one(name: str) -> bytes:
    from tfdebug.analyzers.compute.jit.lowering import to_bitcode

    return to_bitcode(all_specializations()[name])


def main(folder: Path) -> None:
    # Numba would optimise each helper again at every level of the call, and for this CPU. `to_bitcode` does it once.
    os.environ["NUMBA_OPT"] = "0"
    names = list(all_specializations())
    with ProcessPoolExecutor() as pool:
        files = dict(zip(map(shipped.file_name, names), pool.map(compile_one, names), strict=True))
    stamp = shipped.Stamp(
        shipped.sources_digest(), sysconfig.get_python_version(), version("numba"), machine_code.LLVM_VERSION[0]
    )
    files[shipped.STAMP_FILE] = msgspec.json.format(msgspec.json.encode(stamp)) + b"\n"
    for outdated in folder.glob(shipped.file_name("*")):
        if outdated.name not in files:
            outdated.unlink()
    for name, content in files.items():
        (folder / name).write_bytes(content)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
