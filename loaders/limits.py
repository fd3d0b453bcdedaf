"""Limits on what a file may claim. Each lies well above anything real, and docs/formats.md lists them."""

MAX_HEADER_BYTES = 100_000_000
"""The safetensors format's own limit."""

MAX_TENSORS = 1_000_000
"""The largest published mixtures of experts hold under 200,000."""

MAX_RANK = 32
"""NumPy's long-standing limit; real weights have at most 6 dimensions."""

MAX_ELEMENTS = 2**48
"""Keeps every count exact in a float64, and every byte offset within an int64."""

MAX_NAME_LENGTH = 4096
"""Real names stay under 300 characters."""

MAX_JSON_BYTES = 256 * 2**20
"""For an index, a config or a tokenizer; the largest tokenizers take 35 MB."""
