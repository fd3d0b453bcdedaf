"""Reads and measures values: the Numba kernels, the tasks that call them, the thread pool and the Dask cluster."""
