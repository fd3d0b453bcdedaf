import ml_dtypes
import numpy as np
import pytest

import tfdebug


@pytest.mark.parametrize("target", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("stored", [np.float32, ml_dtypes.bfloat16])
def test_cast_losses_agree_with_really_casting(target, stored):
    """Around both ends of the range, ties included."""
    dtype = np.dtype(getattr(ml_dtypes, target, target))
    limits = ml_dtypes.finfo(dtype)
    steps = np.arange(1, 2**14 + 1) / 2**12
    with np.errstate(all="ignore"):
        top = 2.0 ** np.floor(np.log2(float(limits.max)))
        array = np.concatenate([steps * top, -steps * float(limits.smallest_subnormal)]).astype(stored)
        array = array[np.isfinite(array)]
        cast = array.astype(np.float32).astype(dtype)
        want = (~np.isfinite(cast)).sum(), ((cast == 0) & (array != 0)).sum()
    losses = tfdebug.inspect({"w": array, "ids": np.array([10**9])}, cast=target).summary.cast
    assert (losses.overflow, losses.flushed) == want
