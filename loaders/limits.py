"""Limits on what a file may claim. Each lies well above anything real, and docs/formats.md lists them."""

MAX_HEADER_BYTES = 100_000_000
"""The size of a header. This is the safetensors format's own limit."""

MAX_TENSORS = 1_000_000
"""Tensors in a checkpoint. The largest published mixtures of experts hold under 200,000."""

MAX_RANK = 32
"""Dimensions of a tensor. This is NumPy's long-standing limit; real weights have at most 6."""

MAX_ELEMENTS = 2**48
"""Elements of a tensor. This keeps every count exact in a float64, and every byte offset within an int64."""

MAX_NAME_LENGTH = 4096
"""Characters in a name. Real names stay under 300 characters."""

MAX_JSON_BYTES = 256 * 2**20
"""The size of an index or a tokenizer. The largest tokenizers take 35 MB."""

MAX_CONFIG_BYTES = 12 * 2**20
"""The size of a config, whose values can take 27 times as much memory. One that names 21,000 classes takes 2 MB."""

MAX_FOLDER_DEPTH = 4
"""Levels of folders that are searched. Enough for `project/lightning_logs/version_0/checkpoints`."""

MAX_FOLDERS = 5000
"""Folders that are searched, so that a home folder or a data set beside a run causes no long walk."""

MAX_PICKLE_BYTES = 2**29
"""The size of a pickle, which is held in memory.

It takes about 200 bytes a tensor, and more only if NumPy arrays lie within it.
"""

MAX_OPCODES = 20_000_000
"""Opcodes in a pickle. A tensor takes about 30."""

MAX_SNAPSHOT_OPCODES = 50_000_000
"""Opcodes in a memory snapshot, without those that only refer to an earlier value.

Real snapshots have under 90,000 a megabyte, so they reach MAX_PICKLE_BYTES first.
"""

MAX_NODES = 10_000_000
"""Values in a nested checkpoint, where one that is shared counts each time."""

MAX_DEPTH = 150
"""Levels of nesting. A saved module takes three for each of its own."""

MAX_SPARSE_VALUES = 2**23
"""Stored values of a sparse tensor, whose indices are sorted in memory."""

MAX_EXPANSION = 2048
"""How many times its own size a file may decode to.

Views and compression let a small file stand for any number of values.
"""

EXPANSION_ALLOWANCE = 2**32
"""The bytes that a file may decode to on top of MAX_EXPANSION."""

MAX_ARCHIVE_EXPANSION = 64
"""How many times its own size an archive may unpack to, on top of EXPANSION_ALLOWANCE.

This is lower than MAX_EXPANSION because it takes room on disk. Weights seldom compress to under half.
"""

MAX_ARCHIVE_MEMBERS = 100_000
"""Members of an archive, and likewise its folders. A save has a few for each rank."""

MAX_ARCHIVE_DEPTH = 2
"""Archives within each other. Enough for a `.nemo` in SageMaker's `model.tar.gz`."""

MAX_EVENT_BYTES = 2**24
"""The size of one event of a trace, or of the text before or after its events. Real ones take a few kilobytes."""

MAX_EVENTS = 50_000_000
"""Events in a trace. This many would take about 12 GB."""

MAX_TRACE_NAMES = 200_000
"""Distinct names, and distinct threads, in a trace. Real ones have a few thousand."""
