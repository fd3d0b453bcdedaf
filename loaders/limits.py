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

MAX_PICKLE_BYTES = 2**29
"""A pickle is held in memory. It takes about 200 bytes a tensor, and more only if NumPy arrays lie within it."""

MAX_OPCODES = 20_000_000
"""A tensor takes about 30."""

MAX_SNAPSHOT_OPCODES = 50_000_000
"""In a memory snapshot, without those that only refer to an earlier value. Real ones have under 90,000 a megabyte, so
they reach MAX_PICKLE_BYTES first."""

MAX_NODES = 10_000_000
"""Values in a nested checkpoint, where one that is shared counts each time."""

MAX_DEPTH = 150
"""Levels of nesting. A saved module takes three for each of its own."""

MAX_SPARSE_VALUES = 2**23
"""A sparse tensor's indices are sorted in memory."""

MAX_EXPANSION, EXPANSION_ALLOWANCE = 2048, 2**32
"""Views and compression let a small file stand for any number of values. It may stand for this many times its own
size, plus this many bytes."""

MAX_EVENT_BYTES = 2**24
"""One event of a trace, or what stands before or after its events. Real ones take a few kilobytes."""

MAX_EVENTS = 50_000_000
"""In a trace, which would take about 12 GB."""

MAX_TRACE_NAMES = 200_000
"""Distinct names, and distinct threads, in a trace. Real ones have a few thousand."""
