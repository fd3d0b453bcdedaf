import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfdebug.loaders.io.sources import Memory, Unpacked
from tfdebug.loaders.tensors import reader as reader_module
from tfdebug.loaders.tensors.dtypes import DTYPES
from tfdebug.loaders.tensors.in_memory import describe
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Box, Tensor

BASE = np.arange(6 * 50 * 70, dtype=np.float32).reshape(6, 50, 70)
VIEWS = {
    "plain": BASE,
    "transposed": BASE.transpose(2, 0, 1),
    "fortran": np.asfortranarray(BASE[0]),
    "sliced": BASE[1::2, 3:40, ::9],
    "column": BASE[:, :, 5],
    "reversed": BASE[::-1],
    "broadcast": np.broadcast_to(BASE[0, 0], (40, 70)),
    "big-endian": BASE.astype(">f4").T,
    "big-endian scalar": np.array(7, ">f4"),
}


def any_range(data, count):
    start = data.draw(st.integers(0, count))
    return start, data.draw(st.integers(start, count))


@pytest.mark.parametrize("free_gap", [0, 2**13])
@pytest.mark.parametrize("name", VIEWS)
@given(data=st.data())
def test_any_range_of_a_strided_view_comes_in_logical_order(name, free_gap, data):
    start, stop = any_range(data, VIEWS[name].size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader_module, "_FREE_GAP_BYTES", free_gap)
        got = Reader().read(describe("w", VIEWS[name]), start, stop)
    np.testing.assert_array_equal(got, VIEWS[name].ravel()[start:stop])


def box(part, origin):
    return Box(Memory(np.ascontiguousarray(part).reshape(-1).view(np.uint8)), 0, part.shape, origin)


TILINGS = {
    "tiles": [box(BASE[:, r : r + 20, c : c + 32], (0, r, c)) for r in (0, 20, 40) for c in (64, 0, 32)],
    "flat ranges": [box(BASE.ravel()[start : start + 4000], (start,)) for start in range(0, BASE.size, 4000)],
}


@pytest.mark.parametrize("name", TILINGS)
@given(data=st.data())
def test_a_sharded_tensor_reads_as_one(name, data):
    start, stop = any_range(data, BASE.size)
    tensor = Tensor("w", DTYPES["float32"], BASE.shape, tuple(TILINGS[name]), "shards")
    np.testing.assert_array_equal(Reader().read(tensor, start, stop), BASE.ravel()[start:stop])


@pytest.mark.parametrize("bits", [4, 6])
@given(data=st.data())
def test_packed_elements_are_unpacked_lowest_bit_first(bits, data):
    codes = np.random.default_rng(0).integers(0, 2**bits, 40).tolist()
    packed = sum(code << (bits * index) for index, code in enumerate(codes)).to_bytes(5 * bits, "little")
    start, stop = any_range(data, len(codes))
    out = np.empty(stop - start, np.uint8)
    Unpacked(Memory(np.frombuffer(b"xx" + packed, np.uint8)), 2, bits).open().read_into(start, out)
    assert out.tolist() == codes[start:stop]


def test_tensors_of_mixed_layouts_are_read_end_to_end():
    arrays = [BASE[0], BASE[1].T, BASE[2, :0], BASE[3]]
    got = Reader().read_together([describe("w", array) for array in arrays])
    np.testing.assert_array_equal(got, np.concatenate([array.ravel() for array in arrays]))
