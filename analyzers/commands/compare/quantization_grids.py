"""Says what grid of values each quantization rounds to."""

import numpy as np

from tfdebug.analyzers.compute.measure.rounding_error import Grid
from tfdebug.loaders.formats.quantized.affine import affine_of
from tfdebug.loaders.formats.quantized.config import TORCHAO
from tfdebug.loaders.formats.quantized.matrices import E2M1, PackedAcross, PackedDown, integers
from tfdebug.loaders.tensors.dtypes import value_table
from tfdebug.loaders.tensors.tensor import Tensor

_FP4 = tuple(sorted(set(E2M1)))
_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _signed(bits: int) -> tuple[float, ...]:
    return integers(bits, -(2 ** (bits - 1)))


_GGUF_GRIDS = {
    "Q8_0": Grid(_signed(8), 32),
    "Q6_K": Grid(_signed(6), 16),
    "Q5_0": Grid(_signed(5), 32),
    "Q4_0": Grid(_signed(4), 32),
    "Q3_K": Grid(_signed(3), 16),
    **dict.fromkeys(("Q5_1", "Q5_K"), Grid(integers(5), 32, has_offset=True)),
    **dict.fromkeys(("Q4_1", "Q4_K"), Grid(integers(4), 32, has_offset=True)),
    "Q2_K": Grid(integers(2), 16, has_offset=True),
    **dict.fromkeys(("IQ4_NL", "IQ4_XS"), Grid(_NON_LINEAR, 32)),
    **dict.fromkeys(("TQ1_0", "TQ2_0"), Grid((-1, 0, 1), 256)),
    "MXFP4": Grid(_FP4, 32, has_exponent_scale=True),
    "NVFP4": Grid(_FP4, 16),
}

LATTICE_ERRORS = {
    "IQ3_S": 0.15,
    "IQ3_XXS": 0.19,
    "IQ2_S": 0.27,
    "IQ2_XS": 0.32,
    "IQ2_XXS": 0.36,
    "IQ1_M": 0.48,
    "IQ1_S": 0.52,
}
"""The errors of the types that round several values at once, to a lattice: llama-quantize's medians on GPT-2."""


def grid_of(tensor: Tensor) -> Grid | None:
    """Returns the grid of a quantized tensor or of a view of one, or None if its type has no known grid."""
    if grid := _GGUF_GRIDS.get(tensor.quantization or ""):
        return grid
    decoder = affine_of(tensor)
    if decoder is None or any(factor.is_by_column for factor in decoder.factors):  # then each has a grid of its own
        return None
    codes, tiling, encoding = decoder.codes, decoder.tiling, str(tensor.quantization)
    stored = codes.levels if isinstance(codes, PackedAcross | PackedDown) else value_table(codes.tensor.dtype)
    levels = np.unique(np.asarray(decoder.levels or stored, float))
    levels = levels[np.isfinite(levels)]
    # GPTQ and torchao store zero points even where they centre the levels, as they do by default.
    has_zero_points = decoder.zero_points is not None and not encoding.startswith(("gptq", TORCHAO))
    if levels[0] == 0:
        levels -= len(levels) // 2
    return Grid(
        tuple(levels.tolist()),
        group=tiling.height * tiling.width if 1 in (tiling.height, tiling.width) else None,
        has_offset=has_zero_points or decoder.offsets is not None,
        has_exponent_scale=encoding.endswith(("mxfp4", "mxfp8")),
    )
