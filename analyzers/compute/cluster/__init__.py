"""Runs a pool's tasks on Dask workers. Only `connection` and `local` import Dask, and only once they are used."""
