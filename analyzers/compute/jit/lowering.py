"""Compiles a kernel with Numba, to LLVM bitcode that needs no runtime and suits any CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from numba.extending import register_jitable

import tfdebug.analyzers.compute.jit.intrinsic_lowering  # noqa: F401 - registers them
from tfdebug.analyzers.compute.jit.declarations import Specialization, unregistered
from tfdebug.analyzers.compute.jit.machine_code import target
from tfdebug.analyzers.compute.jit.shipped import LIBRARY_CPU

_NO_REFERENCE_COUNTS = "".join(f"define void @{name}(ptr %m) {{ ret void }}" for name in ("NRT_incref", "NRT_decref"))
_C_LIBRARY = {"sqrt", "sqrtf"}
"""The C functions that Numba may call by name. Others, such as `log` and `memset`, come as LLVM's intrinsics."""


class NotStandaloneError(Exception):
    """A kernel allocates or raises, and so would need Numba's runtime."""


def to_bitcode(kernel: Specialization) -> bytes:
    """Returns an optimised module whose only export is the kernel's C entry point."""
    with _numba_ready():
        compiled = _c_entry_point(kernel)
    module = llvm.parse_assembly(compiled.inspect_llvm(), llvm.create_context())
    module.link_in(llvm.parse_assembly(_NO_REFERENCE_COUNTS, module._context))  # the caller owns every array
    module.get_function(compiled.native_name).name = kernel.symbol
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != kernel.symbol:
            symbol.linkage = "internal"
    for function in module.functions:
        if not function.is_declaration:  # so constants reach every loop, and the branches for other dtypes fold away
            function.add_function_attribute("alwaysinline")
    _optimise(module)
    needed = {each.name for each in module.functions if each.is_declaration and not each.name.startswith("llvm.")}
    if needed := needed - _C_LIBRARY:
        raise NotStandaloneError(f"{kernel.name} needs {', '.join(sorted(needed))}")
    bitcode: bytes = module.as_bitcode()
    return bitcode


def plain_njit(kernel: Specialization) -> Callable[..., Any]:
    """Returns the kernel as `numba.njit` compiles and loads it. Only the intrinsics then use Numba's low levels."""
    types = [numba.from_dtype(kind)[::1] if isinstance(kind, np.dtype) else _number(kind) for kind in kernel.signature]
    with _numba_ready():
        compiled: Callable[..., Any] = numba.njit(tuple(types), nogil=True, error_model="numpy")(kernel.function)
    return compiled


@contextmanager
def _numba_ready() -> Iterator[None]:
    """Registers the helpers, and sets NUMBA_DISABLE_JIT aside for a while: interpreted, a scan would take hours."""
    while unregistered:
        function, fastmath = unregistered.pop()
        register_jitable(error_model="numpy", fastmath=set(fastmath))(function)
    was_disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, 0
    try:
        yield
    finally:
        numba.config.DISABLE_JIT = was_disabled


def _c_entry_point(kernel: Specialization) -> Any:
    """Wraps the kernel in a C function that takes each array as a pointer and a length."""
    types, parameters, arguments = [], [], []
    for index, kind in enumerate(kernel.signature):
        if isinstance(kind, np.dtype):
            types += [numba.types.CPointer(numba.from_dtype(kind)), numba.int64]
            parameters.append(f"data{index}, length{index}")
            arguments.append(f"carray(data{index}, length{index})")
        else:
            types.append(_number(kind))
            parameters.append(f"number{index}")
            arguments.append(f"number{index}")
    scope = {"function": kernel.function, "carray": numba.carray, "__name__": __name__}
    entry = eval(f"lambda {', '.join(parameters)}: function({', '.join(arguments)})", scope)
    result = numba.int64 if kernel.returns_int else numba.void
    return numba.cfunc(result(*types))(entry)


def _number(kind: type) -> Any:
    return numba.float64 if kind is float else numba.int64


def _optimise(module: Any) -> None:
    # That CPU's costs shape the loops, for vectors of 256 bits. LLVM splits those for a CPU with narrower ones.
    machine = target().create_target_machine(LIBRARY_CPU if target().name.startswith("x86") else "", opt=3)
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = tuning.loop_interleaving = True
    tuning.loop_unrolling = tuning.slp_vectorization = False  # more code to compile on a first run, and no faster
    builder = llvm.create_pass_builder(machine, tuning)
    unnaming = llvm.create_new_module_pass_manager()
    unnaming.add_strip_symbols_pass()  # Numba's names hold serial numbers, which would change the bitcode needlessly
    unnaming.run(module, builder)
    passes = builder.getModulePassManager()
    # Once it is known that the kernel cannot fail, these remove the wrapper's code to report a failure.
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, builder)
