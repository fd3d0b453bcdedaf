"""Compiles every kernel to the files that ship with the package, and writes them to the folder that is given."""

import os
import pkgutil
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from tfdebug.analyzers.compute import kernels
from tfdebug.analyzers.compute.jit import machine_code, shipped
from tfdebug.analyzers.compute.jit.declarations import Specialization
from tfdebug.analyzers.compute.jit.kernel import Kernel
from tfdebug.loaders.io.atomic import atomic_path


def all_specializations() -> dict[str, Specialization]:
    modules = [import_module(f"{kernels.__name__}.{each.name}") for each in pkgutil.iter_modules(kernels.__path__)]
    found = [value for module in modules for value in vars(module).values() if isinstance(value, Kernel)]
    return {each.name: each for kernel in found for each in kernel.specializations.values()}


def compile_one(name: str) -> bytes:
    from tfdebug.analyzers.compute.jit.lowering import to_bitcode

    return to_bitcode(all_specializations()[name])


def compile_all() -> dict[str, bytes]:
    """Returns each kernel's bitcode, by the name of its file."""
    # Numba would optimise each helper again at every level of the call, and for this CPU. `to_bitcode` does it once.
    os.environ["NUMBA_OPT"] = "0"
    names = sorted(all_specializations())
    with ProcessPoolExecutor() as pool:
        return dict(zip(map(shipped.bitcode_file, names), pool.map(compile_one, names), strict=True))


def linker_version() -> str | None:
    return subprocess.check_output(["ld", "--version"], text=True).splitlines()[0] if shutil.which("ld") else None


def link_library(bitcodes: Iterable[bytes]) -> bytes:
    """Returns the shared library. It names no other, and finds its few C functions in the Python that loads it."""
    cpu = machine_code.Cpu(shipped.LIBRARY_CPU, "")
    with TemporaryDirectory() as scratch:
        objects = {Path(scratch, f"{number}.o"): bitcode for number, bitcode in enumerate(bitcodes)}
        for path, bitcode in objects.items():
            path.write_bytes(machine_code.to_object_file(bitcode, cpu, for_library=True))
        library = Path(scratch, shipped.LIBRARY_FILE)
        flags = ["-shared", "-s", "-z", "now", "-z", "noexecstack"]  # `now`: a missing function fails the load
        subprocess.run(["ld", *flags, "-o", library, *objects], check=True)
        return library.read_bytes()


def main(folder: Path) -> None:
    if sysconfig.get_platform() != "linux-x86_64" or not (linker := linker_version()):
        sys.exit("The shipped kernels are written on x86-64 Linux, with binutils. Until then, Numba compiles them.")
    files = compile_all()
    files[shipped.LIBRARY_FILE] = link_library(files.values())
    tools = sysconfig.get_python_version(), version("numba"), machine_code.LLVM_VERSION[0], linker
    stamp = shipped.Stamp(shipped.sources_digest(), *tools)
    files[shipped.STAMP_FILE] = msgspec.json.format(msgspec.json.encode(stamp)) + b"\n"
    for outdated in folder.glob(shipped.bitcode_file("*")):
        if outdated.name not in files:
            outdated.unlink()
    for name, content in files.items():
        with atomic_path(folder / name) as draft:  # a process that has the library loaded keeps the old one
            draft.write_bytes(content)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
