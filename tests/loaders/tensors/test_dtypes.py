import ml_dtypes
import numpy as np
import pytest

from tfdebug.loaders.tensors.dtypes import DTYPES, value_table


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES.values() if dtype.minifloat], ids=lambda dtype: dtype.name)
def test_every_bit_pattern_agrees_with_ml_dtypes(dtype):
    codes = np.arange(2**dtype.bits, dtype=dtype.storage)
    with np.errstate(invalid="ignore"):
        want = codes.view(getattr(ml_dtypes, dtype.name)).astype(np.float64)
    np.testing.assert_array_equal(value_table(dtype), want)
    np.testing.assert_array_equal(np.signbit(value_table(dtype)[want == 0]), np.signbit(want[want == 0]))
