"""Compiles kernels with Numba once, and afterwards loads their machine code without it.

Importing Numba and loading its own cache takes longer than scanning a small model. So a kernel is compiled to a C
function that needs no runtime, and later runs link that through llvmlite alone. Calls go through ctypes, which
releases the GIL. In return a kernel may not allocate or raise, takes only numbers and contiguous arrays of one
dimension, and returns nothing or an int. Its `function` is ordinary Python that a debugger can step through.
"""

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from tfdebug.loaders.io.disk_cache import DiskCache

P = ParamSpec("P")
R = TypeVar("R")

_Signature = tuple[np.dtype[Any] | type, ...]
"""For each argument: an array's dtype, or int or float."""

# Full fastmath would let LLVM delete the tests for NaN. These two flags are enough to vectorise a sum.
_OPTIONS = {"error_model": "numpy", "fastmath": False, "_nrt": False, "no_cfunc_wrapper": True}
_SUM_OPTIONS = _OPTIONS | {"fastmath": {"reassoc", "contract"}}
_ENTRY = "tfdebug_kernel"

# Numba's wrapper names these parts of its runtime, to report an exception or free an array. A kernel does neither.
_NEVER_CALLED = (
    "NRT_Free",
    "NRT_MemInfo_call_dtor",
    "numba_do_raise",
    "numba_gil_ensure",
    "numba_gil_release",
    "numba_runtime_build_excinfo_struct",
    "numba_unpickle",
)

_unregistered: list[tuple[Callable[..., Any], dict[str, Any]]] = []
_lock = threading.Lock()
_keep_alive: list[object] = []

compile_listeners: list[Callable[[], None]] = []
"""Functions that are called before each compilation, so that a front end can explain the wait."""

_CACHE = DiskCache("kernels")


def helper(function: Callable[P, R]) -> Callable[P, R]:
    """Lets kernels call this function."""
    _unregistered.append((function, _OPTIONS))
    return function


def summing_helper(function: Callable[P, R]) -> Callable[P, R]:
    """Lets kernels call this function, and lets its sums be reordered so that they vectorise."""
    _unregistered.append((function, _SUM_OPTIONS))
    return function


class Kernel(Generic[P, R]):
    """A function that runs as machine code, compiled for each combination of argument types on first use."""

    def __init__(self, function: Callable[P, R]) -> None:
        self.function: Callable[..., R] = helper(function)
        self._entries: dict[_Signature, Callable[..., R]] = {}

    def __call__(self, *args: P.args, **_: P.kwargs) -> R:
        return self._call(*_flatten(args))

    def partial(self, *leading: object) -> Callable[..., R]:
        """Fixes the first arguments of a kernel that is called in a loop, since an array's address is slow to get."""
        signature, flat = _flatten(leading)

        def call(*rest: object, _keep_alive: object = leading) -> R:
            rest_signature, rest_flat = _flatten(rest)
            return self._call(signature + rest_signature, flat + rest_flat)

        return call

    def _call(self, signature: _Signature, flat: list[object]) -> R:
        if signature not in self._entries:
            with _lock:
                if signature not in self._entries:
                    self._entries[signature] = _load(self.function, signature)
        return self._entries[signature](*flat)


def kernel(function: Callable[P, R]) -> Kernel[P, R]:
    """Makes this function a kernel, which Python code can call."""
    return Kernel(function)


def _flatten(args: tuple[object, ...]) -> tuple[_Signature, list[object]]:
    """Returns the arguments' signature, and their C form: an address and a length for each array."""
    kinds: list[Any] = []
    flat: list[object] = []
    for arg in args:
        if not isinstance(arg, np.ndarray):
            kinds.append(float if isinstance(arg, float) else int)
            flat.append(arg)
        elif arg.ndim == 1 and arg.flags.c_contiguous:
            kinds.append(arg.dtype)
            flat += (arg.ctypes.data, len(arg))
        else:
            raise TypeError("kernels take contiguous arrays of one dimension")
    return tuple(kinds), flat


def _load(function: Callable[..., Any], signature: _Signature) -> Callable[..., Any]:
    """Returns the kernel's machine code as a callable, from the cache or else freshly compiled."""
    llvm = _llvm()
    key = (function.__module__, function.__name__, signature, _host(), llvm.llvm_version_info)
    if (code := read_cached_code(key)) is None:
        for listener in compile_listeners:
            listener()
        compiled = _compile(function, signature)
        if (code := _standalone_code(compiled)) is None:
            _keep_alive.append(compiled)
            return _c_function(function, signature, compiled.address)
        write_cached_code(key, code)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _keep_alive.append(engine)
    return _c_function(function, signature, engine.get_function_address(_ENTRY))


def _returns_int(function: Callable[..., Any]) -> bool:
    return function.__annotations__["return"] is int


def _c_function(function: Callable[..., Any], signature: _Signature, address: int) -> Callable[..., Any]:
    parameters: list[Any] = []
    for kind in signature:
        if isinstance(kind, np.dtype):
            parameters += (ctypes.c_void_p, ctypes.c_int64)
        else:
            parameters.append(ctypes.c_double if kind is float else ctypes.c_int64)
    return ctypes.CFUNCTYPE(ctypes.c_int64 if _returns_int(function) else None, *parameters)(address)


def _compile(function: Callable[..., Any], signature: _Signature) -> Any:
    """Wraps the function in a C entry point that takes each array as a pointer and a length."""
    import numba
    from numba.extending import register_jitable

    while _unregistered:
        pending, options = _unregistered.pop()
        register_jitable(**options)(pending)
    types, parameters, arguments = [], [], []
    for index, kind in enumerate(signature):
        if isinstance(kind, np.dtype):
            types += [numba.types.CPointer(numba.from_dtype(kind)), numba.int64]
            parameters.append(f"data{index}, length{index}")
            arguments.append(f"carray(data{index}, length{index})")
        else:
            types.append(numba.float64 if kind is float else numba.int64)
            parameters.append(f"number{index}")
            arguments.append(f"number{index}")
    scope = {"function": function, "carray": numba.carray, "__name__": __name__}
    entry = eval(f"lambda {', '.join(parameters)}: function({', '.join(arguments)})", scope)
    result = numba.int64 if _returns_int(function) else numba.void
    return numba.cfunc(result(*types))(entry)


def _standalone_code(compiled: Any) -> bytes | None:
    """Returns the kernel as an object file; None if it needs Numba's runtime, and so cannot outlive this process."""
    module = _llvm().parse_assembly(compiled.inspect_llvm())
    module.link_in(_llvm().parse_assembly("".join(f"define void @{name}() {{ ret void }}" for name in _NEVER_CALLED)))
    if any(needed.is_declaration and needed.name.startswith(("numba_", "NRT_")) for needed in module.functions):
        return None
    module.get_function(compiled.native_name).name = _ENTRY
    code: bytes = _target_machine().emit_object(module)
    return code


@cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@cache
def _host() -> tuple[str, str]:
    return _llvm().get_host_cpu_name(), _llvm().get_host_cpu_features().flatten()


def _target_machine() -> Any:
    """Returns a new target machine for this CPU. It cannot be shared, since an engine takes ownership of it."""
    target = _llvm().Target.from_triple(_llvm().get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(*_host(), opt=3, reloc=relocation, codemodel="jitdefault", jit=True)


def read_cached_code(key: object) -> bytes | None:
    """Returns a compiled kernel from the disk cache, whose keys change with any kernel's source."""
    return _CACHE.read(_sources_digest() + repr(key).encode())


def write_cached_code(key: object, code: bytes) -> None:
    _CACHE.write(_sources_digest() + repr(key).encode(), code)


@cache
def _sources_digest() -> bytes:
    return sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))).digest()
