"""Numba kernels: arithmetic over arrays that the caller owns. They know no format and no rule.

Kernels import only from this package, because their cache is keyed by its source.
"""
