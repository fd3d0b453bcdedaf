import math
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfdebug.analyzers.core.statistics import median, median_high, median_low

NUMBERS = st.lists(st.integers(-99, 99), min_size=1) | st.lists(st.floats(-1e300, 1e300), min_size=1)


@pytest.mark.parametrize("container", [iter, np.array])
@given(NUMBERS)
def test_each_kind_gives_the_value_and_the_type_that_python_does(container, values):
    kinds = [(median, statistics.median), (median_low, statistics.median_low), (median_high, statistics.median_high)]
    for ours, theirs in kinds:
        found, expected = ours(container(values)), theirs(values)
        assert (found, type(found)) == (expected, type(expected))


@pytest.mark.parametrize("values", [[], [1, 2, math.nan]])
def test_an_array_without_a_median_gives_nan(values):
    assert math.isnan(median(np.array(values)))
