"""Statistics that a few faulty values cannot move."""

import numpy as np
from numpy.typing import NDArray

FEWEST_PEERS = 3
"""With fewer, one faulty tensor would be the median."""


def median(values: NDArray[np.float64]) -> float:
    """The middle value, or the lower of two. NumPy's own would import numpy.ma, which costs more than it saves."""
    return float(np.partition(values, (len(values) - 1) // 2)[(len(values) - 1) // 2])
