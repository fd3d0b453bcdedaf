"""Every figure against an independent calculation in NumPy."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfdebug
from tfdebug.analyzers.compute import tasks as shared_tasks
from tfdebug.analyzers.compute.kernels.records import SMALL_TENSOR, STRIPE_BYTES, TILE
from tfdebug.analyzers.compute.measure import scan, tasks
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.tensors.in_memory import describe

from support import FIXTURES, normal, save

NARROW = [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fnuz]
INTEGERS = [np.bool_, np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64]
SHARES = {"p01": 0.01, "p05": 0.05, "p25": 0.25, "p50": 0.5, "p75": 0.75, "p95": 0.95, "p99": 0.99}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that tensors of a testable size are cut and merged."""
    monkeypatch.setattr(tasks, "PIECE", 8 * TILE)


def measured(array, threads=None):
    return tfdebug.inspect({"w": array}, threads=threads, select="non-finite").tensors[0]


def verify(row, array):
    with np.errstate(invalid="ignore"):
        everything = array.astype(np.float64)
    x = everything[np.isfinite(everything)]
    assert (row.count, row.nan, row.inf) == (array.size, np.isnan(everything).sum(), np.isinf(everything).sum())
    assert row.zeros == (x == 0).sum()
    if not x.size:
        assert (row.min, row.mean, row.l2, row.entropy, row.quantiles.p50) == (None,) * 5
        return
    assert (row.min, row.max) == (x.min(), x.max())
    unit = 2.0 ** np.frexp(np.abs(x).max())[1]
    y = (x / unit).astype(np.longdouble)
    std = 0.0 if x.min() == x.max() else float(y.std())
    assert row.l2 / unit == pytest.approx(float(np.sqrt((y * y).sum())), rel=1e-10)
    assert row.rms / unit == pytest.approx(float(np.sqrt((y * y).mean())), rel=1e-10)
    assert row.mean / unit == pytest.approx(float(y.mean()), rel=1e-10, abs=1e-10 * std)
    assert row.std / unit == pytest.approx(std, rel=1e-8, abs=0)
    if std:
        z = (y - y.mean()) / y.std()
        assert row.skewness == pytest.approx(float((z**3).mean()), rel=1e-6, abs=1e-6)
        assert row.kurtosis == pytest.approx(float((z**4).mean() - 3), rel=1e-6, abs=1e-6)
        bins = np.minimum(((x / unit - x.min() / unit) / np.ptp(x / unit) * 256).astype(int), 255)
        shares = np.unique(bins, return_counts=True)[1] / x.size
        tolerance = 1e-9 if array.itemsize <= 2 or array.size <= SMALL_TENSOR else 0.01
        assert row.entropy == pytest.approx(-(shares * np.log2(shares)).sum(), rel=tolerance, abs=tolerance)
    else:
        assert (row.skewness, row.kurtosis, row.entropy) == (None, None, 0)
    for name, share in SHARES.items():
        want = np.quantile(x, share, method="inverted_cdf")
        exact = array.itemsize <= 2
        assert getattr(row.quantiles, name) == (want if exact else pytest.approx(want, rel=0.01, abs=1e-38))
    if array.ndim == 2 and min(array.shape) > 1:
        matrix = np.where(np.isfinite(everything), everything, 0) / unit
        for norms, axis in ((row.rows, 1), (row.columns, 0)):
            want = np.sort(np.linalg.norm(matrix, axis=axis))
            assert norms.count == len(want)
            assert norms.largest / unit == pytest.approx(want[-1], rel=1e-10)
            assert norms.typical / unit == pytest.approx(np.sqrt(np.mean(want[:-1] ** 2)), rel=1e-10)
            assert np.linalg.norm(matrix, axis=axis)[norms.largest_at] == pytest.approx(want[-1], rel=1e-10)


@st.composite
def awkward_arrays(draw, dtypes):
    dtype = np.dtype(draw(st.sampled_from(dtypes)))
    shape = draw(st.sampled_from([(), (1,), (5,), (3, 7), (TILE + 1,), (70, 33), (3, 20_001), (257, 300), (70_001,)]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    decades = {np.dtype(np.float64): 280, np.dtype(np.float32): 30, np.dtype(ml_dtypes.bfloat16): 30}.get(dtype, 1)
    noise = draw(st.sampled_from([rng.standard_normal, rng.random, lambda size: rng.standard_t(2, size)]))(shape)
    values = np.array((noise + draw(st.sampled_from([0, 0, 3, -1e5]))) * 10.0 ** draw(st.integers(-decades, decades)))
    for special in draw(st.lists(st.sampled_from([np.nan, np.inf, -np.inf, 0.0, -0.0]), max_size=3)):
        start = draw(st.integers(0, values.size - 1))
        values.reshape(-1)[start : start + draw(st.sampled_from([1, 3 * TILE, 10 * TILE]))] = special
    with np.errstate(all="ignore"):
        return values.astype(dtype)


@settings(max_examples=200)
@given(awkward_arrays(NARROW))
def test_narrow_floats(array):
    verify(measured(array), array)


@settings(max_examples=300)
@given(awkward_arrays([np.float32, np.float64]))
def test_wide_floats(array):
    verify(measured(array), array)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("shape", [(9, 11), (300, 301)])
def test_integers(dtype, shape):
    low, high = (0, 1) if dtype is np.bool_ else (max(np.iinfo(dtype).min, -(2**40)), min(np.iinfo(dtype).max, 2**40))
    array = np.random.default_rng(0).integers(low, high, shape, endpoint=True).astype(dtype)
    verify(measured(array), array)


@pytest.mark.parametrize(
    "array",
    [
        np.random.default_rng(0).choice(np.float32([-0.37, 0, 0.37]), 100_000),
        normal(300, 300).astype(ml_dtypes.bfloat16).astype(np.float32),
        np.concatenate([np.float32([1e30]), normal(100_000)]),
        np.float64([1e200, 1e-200, 2e-200, 3e-200]),
        np.float64([5e-311, 1e-310, 0]),
        np.arange(100_000, dtype=np.float32),
        np.concatenate([np.exp(np.linspace(-20, 0, 5000, dtype=np.float32)), 1 + normal(200_000, std=0.002)]),
    ],
    ids=["ternary", "bfloat16 in float32", "outlier first", "400 decades", "subnormal", "ascending", "lump"],
)
def test_unusual_distributions(array):
    verify(measured(array), array)


@pytest.mark.parametrize("count", [1000, 100_000])
def test_quantiles_resolve_a_narrow_spread(count):
    array = 1 + normal(count, std=0.001)
    assert measured(array).quantiles.p50 == pytest.approx(np.median(array), abs=0.0001)


def test_complex_values_count_by_magnitude():
    row = measured(np.complex64([3 + 4j, 0, complex(np.nan, np.inf), complex(0, np.inf)]))
    assert (row.count, row.nan, row.inf, row.zeros, row.max, row.l2) == (4, 1, 1, 1, 5, pytest.approx(5))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.float64, np.int8, np.complex128])
@pytest.mark.parametrize("shape", [(1203, 1001), (17, 70_003), (400_000, 3)])
def test_no_figure_depends_on_threads_or_read_size(dtype, shape, monkeypatch):
    array = normal(*shape, std=20).astype(dtype)
    if dtype is not np.int8:
        array.reshape(-1)[[200_001, 700_000]] = np.nan, -np.inf
    monkeypatch.setattr(tasks, "PIECE", 2**19)
    row = measured(array, 1)
    if dtype is not np.complex128:
        verify(row, array)
    for threads, block_bytes in ((2, 2 * STRIPE_BYTES), (9, 16 * STRIPE_BYTES)):
        monkeypatch.setattr(shared_tasks, "CACHED_BLOCK_BYTES", block_bytes)
        assert measured(array, threads) == row


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.float64, np.int16])
@pytest.mark.parametrize("read_bytes", [STRIPE_BYTES, tasks.LONG_READ_BYTES])
def test_a_local_file_in_long_reads_gives_the_figures_of_memory(dtype, read_bytes, tmp_path, monkeypatch):
    shapes = [
        (301, 577),
        (7,),
        (SMALL_TENSOR + 1, 3),
        (3, SMALL_TENSOR + 1),
        (SMALL_TENSOR, 2),
        (70_001,),
        (2100, 1001),
    ]
    arrays = {f"w{index}": normal(*shape, std=20).astype(dtype) for index, shape in enumerate(shapes)}
    arrays["discrete"] = normal(300, 300, std=3).round().astype(dtype)  # which a wide type measures twice
    if dtype is not np.int16:
        arrays["w0"][200, 5] = np.nan
    if dtype is np.float64:
        arrays["huge"] = normal(300, 300).astype(dtype) * 1e200
    monkeypatch.setattr(tasks, "PIECE", 2**23)
    monkeypatch.setattr(tasks, "LONG_READ_BYTES", read_bytes)
    path = save(tmp_path / "model.safetensors", arrays)
    assert sum(tasks.fits_in_batch(each) for each in load_checkpoint(path).tensors) > (read_bytes > STRIPE_BYTES)
    on_disk, in_memory = ({row.name: row for row in tfdebug.inspect(each).tensors} for each in (path, arrays))
    for name, array in arrays.items():
        verify(on_disk[name], array)
        assert on_disk[name] == in_memory[name]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("sign", [1, -1])
def test_extremes_are_placed_among_values_of_one_sign(dtype, sign):
    array = (sign * (2 + np.random.default_rng(0).random(20 * TILE))).astype(dtype)
    array[[5 * TILE + 3, 7 * TILE]], array[[9 * TILE + 1, 11 * TILE]] = sign * 1.0, sign * 4.0
    with Pool() as pool:
        stats = scan.measure([describe("w", array)], pool).stats[0]
    assert (stats["min_at"], stats["max_at"]) == (array.argmin(), array.argmax())


@given(st.integers(0, 90_000), st.integers(TILE, 40_000))
def test_a_zero_run_is_placed_exactly(start, length):
    array = normal(100_000)
    array[start : start + length] = 0
    with Pool() as pool:
        stats = scan.measure([describe("w", array)], pool).stats[0]
    assert (stats["zero_run_at"], stats["zero_run"]) == (start, min(length, 100_000 - start))


def test_pooled_figures_weigh_by_element_count():
    big, small = normal(400, 300) + 1, normal(7, std=50)
    summary = tfdebug.inspect({"a.weight": big, "a.bias": small, "ids": np.arange(9)}).summary
    together = np.concatenate([big.ravel(), small]).astype(np.float64)
    for pooled in (summary.model, summary.by_dtype["float32"]):
        assert (pooled.count, pooled.min, pooled.max) == (together.size, together.min(), together.max())
        assert (pooled.mean, pooled.std) == pytest.approx((together.mean(), together.std()))
        assert pooled.l2 == pytest.approx(np.linalg.norm(together))
    assert summary.by_role["bias"].rms == pytest.approx(np.sqrt(np.mean(small.astype(np.float64) ** 2)))


def test_tasks_and_their_results_are_picklable():
    tensor = load_checkpoint(FIXTURES / "demo").tensors[0]
    task = pickle.loads(pickle.dumps(tasks.Pieces(tensor, 0, tensor.count, tasks.Settings())))
    with Pool() as pool:
        (tally,) = pool.map([task])
    assert pickle.loads(pickle.dumps(tally)).key_counts.sum() == tensor.count
