"""Keras models and optimizers, within HDF5."""
