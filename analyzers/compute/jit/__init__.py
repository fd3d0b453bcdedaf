"""Turns kernels into machine code, without the seconds that Numba takes to start and to compile.

    Python  --lowering.py, with Numba-->  LLVM bitcode  --machine_code.py, with llvmlite-->  a C function

The first step is the slow one and suits every CPU, so its result ships with the package (`shipped.py`). So does the
second's for x86-64 Linux, as a shared library; other machines take that step once, and cache its result. `kernel.py`
takes the shortest way that is open.
"""
