"""Compiles a kernel's bitcode for this CPU, and links the result into the process, through llvmlite alone."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from tfdebug.analyzers.compute.jit.declarations import Specialization

LLVM_VERSION: tuple[int, ...] = llvm.llvm_version_info

_engines: list[object] = []  # each owns the memory that a kernel's code lies in


class Cpu(NamedTuple):
    name: str
    features: str


@cache
def target() -> Any:
    """Returns LLVM's target for this machine's architecture."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple())


@cache
def host_cpu() -> Cpu:
    return Cpu(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def to_object_file(bitcode: bytes, cpu: Cpu, *, for_library: bool = False) -> bytes:
    """Returns machine code for `link`, or for the linker of a shared library."""
    module = llvm.parse_bitcode(bitcode)
    machine = target().create_target_machine(*cpu, 3, "pic", "small") if for_library else _jit_machine(cpu)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    code: bytes = machine.emit_object(module)
    return code


def link(kernel: Specialization, object_file: bytes) -> Callable[..., Any]:
    """Returns the kernel's C function."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _jit_machine(host_cpu()))
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
    engine.finalize_object()
    _engines.append(engine)
    if not (address := engine.get_function_address(kernel.symbol)):
        raise LookupError(f"{kernel.name} has no entry point")
    function: Callable[..., Any] = kernel.c_function(address)
    return function


def _jit_machine(cpu: Cpu) -> Any:
    """Returns a new target machine. It cannot be shared, since an engine takes ownership of it."""
    relocation = "static" if target().name.startswith("x86") else "default"
    return target().create_target_machine(*cpu, opt=3, reloc=relocation, codemodel="jitdefault", jit=True)
