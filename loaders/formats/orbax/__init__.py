"""Orbax, the checkpoint format of JAX."""
