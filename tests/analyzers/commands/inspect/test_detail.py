import numpy as np
import pytest

import tfdebug


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int64])
def test_the_second_pass_is_exact(dtype):
    array = (np.random.default_rng(0).standard_t(3, (640, 320)).clip(-60, 60) * 1000).astype(dtype)
    array[17, 301] = -65000
    detail = tfdebug.inspect({"w": array, "other": np.ones(3)}, tensor="w").detail
    x = array.astype(np.float64)
    for name, share in {"p001": 0.001, "p25": 0.25, "p50": 0.5, "p999": 0.999}.items():
        assert detail.quantiles[name] == np.quantile(x, share, method="inverted_cdf")
    assert detail.histogram == np.histogram(x, 64)[0].tolist()
    assert (detail.largest[0].index, detail.largest[0].value) == ([17, 301], x[17, 301])
    assert [abs(element.value) for element in detail.largest] == np.sort(np.abs(x), axis=None)[:-9:-1].tolist()
    assert np.array(detail.block_rms) == pytest.approx(np.sqrt((x.reshape(16, 40, 32, 10) ** 2).mean(axis=(1, 3))))


@pytest.mark.parametrize("array", [np.full((2, 2), np.nan), np.float32(3), np.zeros((0, 4)), np.ones(5)])
def test_degenerate_tensors_have_a_detail(array):
    assert sum(tfdebug.inspect({"w": array}, tensor="w").detail.histogram) == np.isfinite(array).sum()


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(tfdebug.TfdebugError, match=r"did you mean encoder\.weight"):
        tfdebug.inspect({"encoder.weight": np.ones(3)}, tensor="encoder.wieght")
