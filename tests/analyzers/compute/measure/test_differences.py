"""The figures of a pair against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfdebug
from tfdebug.analyzers.compute.kernels.records import TILE
from tfdebug.analyzers.compute.measure import differences, tasks

from support import normal

DTYPES = [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, np.float32, np.float64]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(tasks, "PIECE", 8 * TILE)
    monkeypatch.setattr(differences, "PIECE", 8 * TILE)


def compared(a, b, **options):
    return tfdebug.compare({"w": a}, {"w": b}, **options).tensors[0]


@st.composite
def pairs(draw):
    rng, size = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.sampled_from([1, 7, TILE + 1, 70_001]))
    dtypes = draw(st.sampled_from(DTYPES)), draw(st.sampled_from(DTYPES))
    decades = {(np.float64, np.float64): 250, (np.float32, np.float32): 30}.get(dtypes, 1)
    a = rng.standard_normal(size) * 10.0 ** draw(st.integers(-decades, decades))
    start = draw(st.integers(0, size - 1))
    b = a.copy()
    b[start : start + draw(st.sampled_from([0, 1, size]))] *= 1 + draw(st.sampled_from([1e-6, 0.3])) * rng.random()
    for side, special in draw(
        st.lists(st.tuples(st.sampled_from(["a", "b", "ab"]), st.sampled_from([np.nan, np.inf, -np.inf])), max_size=3)
    ):
        place = draw(st.integers(0, size - 1))
        for array in ({"a": a, "b": b}[name] for name in side):
            array[place] = special
    return a.astype(dtypes[0]), b.astype(dtypes[1])


@settings(max_examples=400)
@given(pairs(), st.sampled_from([1e-7, 0.01]))
def test_every_figure(pair, rtol):
    report = tfdebug.compare(*({"w": side} for side in pair), expect_equal=True, rtol=rtol, select="not-equal")
    (row,), (x, y) = report.tensors, (side.astype(np.float64) for side in pair)
    assert row.changed == np.count_nonzero((x != y) & ~(np.isnan(x) & np.isnan(y)))
    assert (report.exit_code == 0) == np.allclose(x, y, rtol=rtol, atol=0, equal_nan=True)
    both = np.isfinite(x) & np.isfinite(y)
    assert row.max_abs_diff == np.abs(y[both] - x[both]).max(initial=0)
    x, y = x[both].astype(np.longdouble), y[both].astype(np.longdouble)
    if x.any() and y.any() and np.finfo(np.longdouble).maxexp > 1024:
        assert row.relative_l2 == pytest.approx(float(np.sqrt(((y - x) ** 2).sum() / (x @ x))), rel=1e-10, abs=0)
        assert row.cosine == pytest.approx(float(x @ y / np.sqrt((x @ x) * (y @ y))), rel=1e-10)


@pytest.mark.parametrize("dtype", DTYPES)
def test_tiles_that_need_no_decoding_give_every_figure(dtype):
    """Without --expect-equal, and once the first changes are noted, values are compared where they lie."""
    a, b = normal(6 * TILE + 3).astype(dtype), np.random.default_rng(1).standard_normal(6 * TILE + 3).astype(dtype)
    b[TILE : 2 * TILE] = a[TILE : 2 * TILE]
    a[3 * TILE], b[3 * TILE] = 0.0, -0.0
    a[4 * TILE + 1], b[-1] = np.nan, 64
    row, (x, y) = compared(a, b), (np.delete(side, 4 * TILE + 1).astype(np.float64) for side in (a, b))
    assert (row.changed, row.max_abs_diff) == (np.count_nonzero(x != y) + 1, abs(y[-1] - x[-1]))
    assert row.relative_l2 == pytest.approx(np.linalg.norm(y - x) / np.linalg.norm(x), rel=1e-12)
    assert row.cosine == pytest.approx(x @ y / np.linalg.norm(x) / np.linalg.norm(y), rel=1e-10)


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_last_place_bit(dtype):
    a = (normal(300, 301) + 1000).astype(dtype)
    b = a.copy()
    b.view(f"u{b.itemsize}")[211, 17] ^= 1
    row, step = compared(a, b), abs(float(b[211, 17]) - float(a[211, 17]))
    assert (row.relation, row.changed, row.max_abs_diff) == ("changed", 1, step)
    assert row.relative_l2 == pytest.approx(step / np.linalg.norm(a.astype(np.float64)), rel=1e-12, abs=0)
    (element,) = row.elements
    assert (element.index, element.a, element.b, element.flipped_bit) == (
        [211, 17],
        float(a[211, 17]),
        float(b[211, 17]),
        0,
    )


def test_nan_equals_nan_and_the_zeros_are_equal():
    a, b = np.float32([np.nan, 0.0, np.inf, 1]), np.float32([-np.nan, -0.0, np.inf, 1])
    assert (compared(a, b).relation, compared(a, b).changed) == ("identical", 0)


def test_integers_too_large_for_a_float_and_complex_phases():
    assert compared(np.array([2**60, 5]), np.array([2**60 + 1, 5])).changed == 1
    row = compared(np.complex64([3 + 4j, 1]), np.complex64([4 + 3j, 1]))
    assert (row.changed, row.max_abs_diff, row.cosine) == (1, pytest.approx(2**0.5), None)


def test_nothing_depends_on_the_number_of_threads():
    a, b = normal(500, 400), normal(500, 400, seed=1)
    assert compared(a, b, threads=1) == compared(a, b, threads=7)


def test_roll_ups_pool_the_sums():
    a = {f"layers.{i}.{part}.weight": normal(8, 8 + i, seed=i) for i in range(4) for part in "uv"}
    b = a | {"layers.2.u.weight": a["layers.2.u.weight"] + 0.01}
    summary, moved = tfdebug.compare(a, b).summary, np.linalg.norm(b["layers.2.u.weight"] - a["layers.2.u.weight"])

    def size(text):
        return np.linalg.norm(np.concatenate([value.ravel() for name, value in a.items() if text in name]))

    assert summary.model.relative_l2 == summary.by_role["matrix"].relative_l2 == pytest.approx(moved / size(""))
    assert summary.by_block["layers.2"].relative_l2 == pytest.approx(moved / size("layers.2"))
    assert summary.groups[0].pooled.relative_l2 == pytest.approx(moved / size(".u."))
    assert summary.groups[0].block_relative_l2 == [0, 0, pytest.approx(moved / size("2.u")), 0]


def test_the_detail_shows_where_the_change_lies():
    a = normal(160, 320)
    b = a.copy()
    b[30:40, 50:60] += 0.5
    detail = tfdebug.compare({"w": a}, {"w": b}, tensor="w").detail
    assert np.argwhere(detail.block_rms).tolist() == [[3, 5]]
    assert detail.block_rms[3][5] == pytest.approx(0.5)
    assert detail.histogram_b == np.histogram(b.astype(np.float64), 64, (detail.low, detail.high))[0].tolist()
