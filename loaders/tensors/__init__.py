"""The data model: `Tensor`, `Box`, dtypes, `Checkpoint`, and the `Reader` that gives any tensor's values."""
