"""Compiles a kernel's bitcode for this CPU, and links the result into the process, through llvmlite alone."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from tfdebug.analyzers.compute.jit.declarations import Specialization

ENTRY = "tfdebug_kernel"
"""The symbol of every kernel's C function."""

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


def to_object_file(bitcode: bytes, cpu: Cpu) -> bytes:
    module, machine = llvm.parse_bitcode(bitcode), _target_machine(cpu)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    code: bytes = machine.emit_object(module)
    return code


def link(kernel: Specialization, object_file: bytes) -> Callable[..., Any]:
    """Returns the kernel's C function, which takes an address and a length for each array, and releases the GIL."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(host_cpu()))
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
    engine.finalize_object()
    _engines.append(engine)
    if not (address := engine.get_function_address(ENTRY)):
        raise LookupError(f"{kernel.name} has no entry point")
    parameters: list[Any] = []
    for kind in kernel.signature:
        if isinstance(kind, np.dtype):
            parameters += (ctypes.c_void_p, ctypes.c_int64)
        else:
            parameters.append(ctypes.c_double if kind is float else ctypes.c_int64)
    return ctypes.CFUNCTYPE(ctypes.c_int64 if kernel.returns_int else None, *parameters)(address)


def _target_machine(cpu: Cpu) -> Any:
    """Returns a new target machine. It cannot be shared, since an engine takes ownership of it."""
    relocation = "static" if target().name.startswith("x86") else "default"
    return target().create_target_machine(*cpu, opt=3, reloc=relocation, codemodel="jitdefault", jit=True)
