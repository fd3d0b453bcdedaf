"""Numba kernels: arithmetic over arrays that the caller owns. They know no format and no rule.

They ship compiled, so run `make kernels` after any edit here. They take code and constants only from this package and
from `jit`, because only an edit to those marks the compiled ones as outdated.
"""
