"""Turns kernels into machine code, without the seconds that Numba takes to start and to compile.

    Python  --lowering.py, with Numba-->  LLVM bitcode  --machine_code.py, with llvmlite-->  a C function

The first step is the slow one and suits every CPU, so its result ships with the package (`shipped.py`). The second is
quick, and its result is cached. `kernel.py` takes the shortest way that is open.
"""
