"""The records that the measuring kernels read and fill, as NumPy structured types."""

from typing import Annotated

import numpy as np

from tfdebug.analyzers.compute.jit.declarations import Variant
from tfdebug.loaders.tensors.dtypes import Array

TILE = 2048
"""The elements handled at a time. Tiles start at multiples of it, so no sum depends on how much was read at once."""

STRIPE_BYTES = 2**18
"""The bytes of patterns within which rows are summed side by side. Reads are multiples of it, for the same reason."""

SMALL_TENSOR = 2**15
"""The most elements of a tensor that always goes in a batch, since a call from Python costs more than its scan."""

KEY_BITS = 19
"""The longest histogram key: a float64's sign, its exponent, and 7 bits of mantissa."""

KEY_GROUP_BITS = 6
ENTROPY_BINS = 256
PROFILE_BINS = 32
PROFILE_REACH = 4.0
"""How many standard deviations a profile, which is a coarse histogram, spans on each side of the mean."""

QUANTILES = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)

PLAN = np.dtype(
    [
        ("encoding", "i8"),
        ("width", "i8"),  # elements in a row; 0 to take no row and column norms
        ("scale", "f8"),  # a power of two that keeps fourth powers within a float64
        ("low", "f8"),  # the range of the equal bins, if a first pass has found it
        ("high", "f8"),
        ("overflow_above", "f8"),  # the limits of the dtype that --cast names; 0 for none
        ("flush_up_to", "f8"),
    ],
    align=True,
)

NORMS = np.dtype(
    [
        ("count", "i8"),
        ("dead", "i8"),
        ("largest_at", "i8"),
        ("largest", "f8"),
        ("typical", "f8"),  # the root mean square of all but the largest
    ],
    align=True,
)

STATS = np.dtype(
    [
        # Gathered tile by tile, and merged piece by piece. Positions are flat indices.
        *((name, "i8") for name in ("count", "nan", "inf", "zeros", "overflow", "flushed")),
        *((name, "i8") for name in ("first_non_finite", "min_at", "max_at")),
        *((name, "i8") for name in ("leading_zeros", "trailing_zeros", "zero_run", "zero_run_at")),
        ("bits_used", "u8"),  # the finite bit patterns of a wide type, ORed together
        *((name, "f8") for name in ("min", "max", "n", "mean", "m2", "m3", "m4")),
        # Derived at the end. NaN stands for undefined.
        *((name, "f8") for name in ("std", "l2", "rms", "skewness", "kurtosis", "entropy")),
        ("quantiles", "f8", len(QUANTILES)),
        ("distinct", "i8"),  # occupied histogram bins with a finite value
        ("tallest_bin", "f8"),  # the largest count among them, zero aside
        ("bulk", "f8"),  # the 99th percentile of the non-zero magnitudes
        ("gap", "f8"),  # the largest ratio between two neighbouring magnitudes above the bulk
        ("beyond_gap", "i8"),  # how many values lie above that gap
        ("past_gap", "f8"),  # the smallest of them
        ("rows", NORMS),
        ("columns", NORMS),
        ("profile", "f4", PROFILE_BINS),
    ],
    align=True,
)

SCRATCH = np.dtype(
    [
        ("counts", "u4", 2**KEY_BITS),  # by key; all zero between pieces
        ("touched", "u1", 2 ** (KEY_BITS - KEY_GROUP_BITS)),
        ("keys", "i8", 2**KEY_BITS + 1),
        ("key_counts", "i8", 2**KEY_BITS + 1),
        ("values", "f8", 2**KEY_BITS),
        ("weights", "f8", 2**KEY_BITS),
        ("equal_bins", "f8", ENTROPY_BINS),
        ("bin_centres", "f8", ENTROPY_BINS),
        ("rows", "f8", SMALL_TENSOR),
        ("columns", "f8", SMALL_TENSOR),
    ],
    align=True,
)
"""One thread's working memory, of which the kernels touch little."""


# The arrays that kernels take, for their annotations.
Floats = Annotated[Array, np.float64]
Integers = Annotated[Array, np.int64]
Patterns = Annotated[Array, np.uint64]
Plans = Annotated[Array, PLAN]
Scratches = Annotated[Array, SCRATCH]
Stats = Annotated[Array, STATS]

WIDTHS: tuple[Variant, ...] = (
    {"bits": np.uint16, "tile": np.float32},
    {"bits": np.uint32, "tile": np.float32},
    {"bits": np.uint64, "tile": np.float64},
)
"""The variants of a kernel that takes bit patterns, and a tile to decode them to. Other types are widened to one."""
