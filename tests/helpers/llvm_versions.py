"""Skips the tests that load the shipped bitcode, where LLVM is too old to read it and Numba compiles instead."""

import pytest

from tfdebug.analyzers.compute.jit import machine_code, shipped

_STAMP = shipped.current_stamp()

needs_bitcode = pytest.mark.skipif(
    _STAMP is not None and _STAMP.llvm > machine_code.LLVM_VERSION[0], reason="this LLVM is older than the bitcode"
)
