"""Bytes from files, URLs, archives and subprocesses. Knows nothing of tensors."""
