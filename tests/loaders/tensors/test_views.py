import numpy as np
import pytest

from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.in_memory import describe
from tfdebug.loaders.tensors.reader import Reader

ARRAY = np.arange(4 * 5 * 6, dtype=np.float32).reshape(4, 5, 6)
HALVES = [describe("w", half) for half in (ARRAY[:, :2], ARRAY[:, 2:])]


@pytest.mark.parametrize(
    "tensor", [describe("w", ARRAY), describe("w", np.asfortranarray(ARRAY)), views.concatenated(HALVES, 1)]
)
@pytest.mark.parametrize(
    ("view", "want"),
    [
        (views.transposed, ARRAY.T),
        (lambda t: views.transposed(t, (1, 0, 2)), ARRAY.transpose(1, 0, 2)),
        (lambda t: views.reshaped(views.transposed(t), (10, 12)), ARRAY.T.reshape(10, 12)),
        (lambda t: views.window(t, (2, 3, 4), (1, 2, 0)), ARRAY[1:3, 2:, :4]),
        (lambda t: views.concatenated([t, t], 2), np.concatenate([ARRAY, ARRAY], 2)),
    ],
)
def test_views_read_as_numpys_do(tensor, view, want):
    seen = view(tensor)
    np.testing.assert_array_equal(Reader().read(seen, 0, seen.count).reshape(seen.shape), want)
