"""The `@kernel` decorator: a function that Python code calls, and that runs as machine code without the GIL.

A kernel may not allocate or raise, takes only numbers and contiguous arrays of one dimension, and returns nothing or an
int. Its `function` is ordinary Python that a debugger can step through.
"""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NamedTuple

import numpy as np

from tfdebug.analyzers.compute.jit import shipped
from tfdebug.analyzers.compute.jit.declarations import P, R, Signature, Specialization, Variant, helper, specialize
from tfdebug.loaders.io.disk_cache import DiskCache

COMPILING = "compiling kernels with Numba; later runs reuse them"

compile_listeners: list[Callable[[str], None]] = []
"""Functions that are told why a kernel is slow to load, so that a front end can explain the wait."""

_CACHE = DiskCache("kernels")
_lock = threading.Lock()
_has_fallen_back = False


class _Loaded(NamedTuple):
    call: Callable[..., Any]
    convert: Callable[[tuple[object, ...]], list[object]]
    """Turns arguments into the form that `call` takes."""


class Kernel(Generic[P, R]):
    """A function that is compiled for each combination of argument types that it declares, on first use."""

    def __init__(self, function: Callable[P, R], variants: tuple[Variant, ...]) -> None:
        self.function: Callable[..., R] = helper(function)
        declared = [specialize(function, variant) for variant in variants or ({},)]
        self.specializations = {each.signature: each for each in declared}
        self._loaded: dict[Signature, _Loaded] = {}

    def __call__(self, *args: P.args, **_: P.kwargs) -> R:
        call, convert = self._for(_signature(args))
        result: R = call(*convert(args))
        return result

    def partial(self, *leading: object) -> Callable[..., R]:
        """Fixes the first arguments of a kernel that is called in a loop, since an array's address is slow to get."""
        bound: dict[Signature, _Loaded] = {}

        def call_with(*rest: object) -> R:
            if (loaded := bound.get(signature := _signature(rest))) is None:
                call, convert = self._for(_signature(leading) + signature)
                loaded = bound[signature] = _Loaded(partial(call, *convert(leading)), convert)
            result: R = loaded.call(*loaded.convert(rest))
            return result

        return call_with

    def _for(self, signature: Signature) -> _Loaded:
        if signature not in self._loaded:
            if signature not in self.specializations:
                raise TypeError(f"the kernel {self.function.__name__} does not declare these types: {signature}")
            with _lock:
                if signature not in self._loaded:
                    self._loaded[signature] = _load(self.specializations[signature])
        return self._loaded[signature]


def kernel(*variants: Variant) -> Callable[[Callable[P, R]], Kernel[P, R]]:
    """Makes a function a kernel. Each variant names the dtypes of the arrays that are annotated with none."""
    return lambda function: Kernel(function, variants)


def _signature(args: tuple[object, ...]) -> Signature:
    kinds: list[Any] = []
    for arg in args:
        if not isinstance(arg, np.ndarray):
            kinds.append(float if isinstance(arg, float) else int)
        elif arg.ndim == 1 and arg.flags.c_contiguous:
            kinds.append(arg.dtype)
        else:
            raise TypeError("kernels take contiguous arrays of one dimension")
    return tuple(kinds)


def _c_arguments(args: tuple[object, ...]) -> list[object]:
    flat: list[object] = []
    for arg in args:
        flat += (arg.ctypes.data, len(arg)) if isinstance(arg, np.ndarray) else (arg,)
    return flat


def _load(kernel: Specialization) -> _Loaded:
    """Loads the kernel's standalone machine code. Should that fail in any way, plain Numba compiles it."""
    global _has_fallen_back
    if not _has_fallen_back:
        try:
            return _Loaded(_standalone(kernel), _c_arguments)
        except Exception as error:
            _has_fallen_back = True
            _say_fallen_back(error)
    from tfdebug.analyzers.compute.jit.lowering import plain_njit

    return _Loaded(plain_njit(kernel), list)


def _standalone(kernel: Specialization) -> Callable[..., Any]:
    """Returns the kernel's C function: from the shipped library, or else the cache, the bitcode or its source."""
    if library := shipped.library():
        function: Callable[..., Any] = kernel.c_function((kernel.symbol, library))
        return function
    from tfdebug.analyzers.compute.jit import machine_code

    stamp = shipped.current_stamp() if shipped.has_bitcode(kernel.name, machine_code.LLVM_VERSION[0]) else None
    numba_version, cpu = stamp.numba if stamp else _installed_numba(), machine_code.host_cpu()
    key = repr((kernel.name, shipped.sources_digest(), numba_version, machine_code.LLVM_VERSION, cpu)).encode()
    if (code := _CACHE.read(key)) is None:
        bitcode = shipped.read_bitcode(kernel.name) if stamp else _compile(kernel)
        code = machine_code.to_object_file(bitcode, cpu)
        _CACHE.write(key, code)
    return machine_code.link(kernel, code)


def _compile(kernel: Specialization) -> bytes:
    for listener in compile_listeners:
        listener(COMPILING)
    from tfdebug.analyzers.compute.jit.lowering import to_bitcode

    return to_bitcode(kernel)


def _installed_numba() -> str:
    from importlib.metadata import version

    return version("numba")


def _say_fallen_back(error: Exception) -> None:
    cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    message = f"the fast way to load kernels failed ({cause}), so numba.njit compiles them, on every run"
    for listener in compile_listeners:
        listener(message)
    if not compile_listeners:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
