"""Whether two tensors hold the same values, from their bytes."""

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.compute.read_ahead import Reads, whole_reads
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.loaders.tensors.dtypes import to_float64
from tfdebug.loaders.tensors.tensor import Tensor


def share_storage(a: Tensor, b: Tensor) -> bool:
    """Whether they are two names for the same bytes, as tied weights are in a torch file."""
    return bool(a.boxes) and a.dtype == b.dtype and a.boxes == b.boxes


def same_values(a: Tensor, b: Tensor, workspace: Workspace) -> bool:
    """Whether two tensors are equal, where NaN equals NaN and −0 equals 0. Stops at the first block that differs."""
    if a.shape != b.shape:
        return False
    if share_storage(a, b):
        return True
    for _, stored_a, stored_b in workspace.paired_blocks(a, b):
        if a.dtype == b.dtype and stored_a.tobytes() == stored_b.tobytes():
            continue
        if not np.array_equal(to_float64(stored_a, a.dtype), to_float64(stored_b, b.dtype), equal_nan=True):
            return False
    return True


class SameValues(Struct, frozen=True):
    """`same_values` as a task, for when there may be many pairs."""

    a: Tensor
    b: Tensor

    @property
    def nbytes(self) -> int:
        return self.a.nbytes + self.b.nbytes

    @property
    def reads(self) -> Reads:
        return whole_reads([self.a, self.b])

    def run(self, workspace: Workspace) -> bool:
        return same_values(self.a, self.b, workspace)
