"""The layers or experts that lie stacked in one tensor, each with its RMS, so that rules can judge them as peers."""

from math import prod

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from tfdebug.analyzers.compute.measure.scan import Measurements
from tfdebug.analyzers.compute.measure.tasks import row_width
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.compute.tasks import Attempt, Workspace
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.experts import is_expert_stack
from tfdebug.analyzers.model.roles import LEARNED, Role
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.tensor import Shape, Tensor

MAX_SLICES = 2**16
"""The limit on the slices of one tensor. The largest models have about 100 layers of 500 experts."""


class Stack(Struct, frozen=True):
    """A tensor that holds layers, experts, or the experts of every layer."""

    tensor: Tensor
    axes: tuple[int, ...]
    """The axes that count them, which are neighbours."""
    holds_layers: bool

    @property
    def counts(self) -> Shape:
        return tuple(self.tensor.shape[axis] for axis in self.axes)

    @property
    def slice_count(self) -> int:
        """The values in one slice."""
        return self.tensor.count // prod(self.counts)

    @property
    def is_cut_along_rows(self) -> bool:
        """Whether each slice is a range of the rows whose norms the scan takes anyway."""
        width = row_width(self.tensor.shape)
        return self.axes[0] == 0 and width > 0 and self.slice_count % width == 0

    def slice(self, number: int) -> Tensor:
        """Returns a view of one slice, which has the stored name with an index, such as `w[3]` or `w[:, 3]`."""
        place = dict(zip(self.axes, map(int, np.unravel_index(number, self.counts)), strict=True))
        shape = tuple(1 if axis in place else size for axis, size in enumerate(self.tensor.shape))
        view = views.window(self.tensor, shape, tuple(place.get(axis, 0) for axis in range(len(shape))))
        index = ", ".join(str(place.get(axis, ":")) for axis in range(self.axes[-1] + 1))
        return structs.replace(view, name=f"{self.tensor.name}[{index}]")


class SumSquares(Struct, frozen=True):
    """A task that returns each slice's sum of squares, for a stack that is not cut along its rows."""

    stack: Stack

    @property
    def nbytes(self) -> int:
        return self.stack.tensor.nbytes

    def run(self, workspace: Workspace) -> NDArray[np.float64]:
        tensor, count = self.stack.tensor, prod(self.stack.counts)
        run = prod(tensor.shape[self.stack.axes[-1] + 1 :])
        sums = np.zeros(count)
        for start, values in workspace.reader.value_blocks(tensor):
            runs = np.arange(start // run, (start + len(values) - 1) // run + 1)
            with np.errstate(over="ignore", invalid="ignore"):
                of_runs = np.add.reduceat(values * values, np.maximum(runs * run - start, 0))
                sums += np.bincount(runs % count, of_runs, count)
        return sums


def find_stacks(anatomy: Anatomy) -> dict[int, Stack]:
    """Returns the stacks among a model's learned tensors, by index."""
    stacks = {}
    for group in anatomy.groups:
        layers = anatomy.layer_axes.get(group.pattern)
        if group.role not in LEARNED or (layers is None and len(anatomy.tensors[group.members[0]].shape) < 3):
            continue
        for index in group.members:
            tensor = anatomy.tensors[index]
            axes: tuple[int, ...] = () if layers is None else (layers,)
            if not layers and group.role is Role.MATRIX and len(tensor.shape) == len(axes) + 3:
                own = structs.replace(tensor, shape=tensor.shape[len(axes) :])
                axes += (len(axes),) if is_expert_stack(group, own) else ()
            stack = Stack(tensor, axes, holds_layers=layers is not None)
            if axes and tensor.count and 1 < prod(stack.counts) <= MAX_SLICES:
                stacks[index] = stack
    return stacks


def row_groups(stacks: dict[int, Stack]) -> dict[int, int]:
    """Returns the number of slices of each stack whose norms the scan can take, for `measure`."""
    return {index: prod(stack.counts) for index, stack in stacks.items() if stack.is_cut_along_rows}


class Slices(Struct, frozen=True):
    """A stack, and the RMS of each of its slices."""

    stack: Stack
    rms: NDArray[np.float64]

    @property
    def layer_rms(self) -> NDArray[np.float64]:
        """The RMS of each layer, over all its experts."""
        with np.errstate(over="ignore"):
            rms: NDArray[np.float64] = np.sqrt(np.square(self.rms).reshape(self.stack.counts[0], -1).mean(axis=1))
        return rms


def measure_slices(stacks: dict[int, Stack], measurements: Measurements, pool: Pool) -> dict[int, Slices]:
    """Returns the slices of each stack that was measured and is finite. Few stacks need to be read again for it."""
    stats = measurements.stats
    finite = [index for index in stacks if measurements.measured[index] and stats["n"][index] == stats["count"][index]]
    norms = {index: measurements.row_norms[index] for index in finite if stacks[index].is_cut_along_rows}
    tasks = {index: SumSquares(stacks[index]) for index in finite if index not in norms}
    pool.expect(sum(task.nbytes for task in tasks.values()))
    for index, sums in zip(tasks, pool.map(map(Attempt, tasks.values())), strict=True):
        if isinstance(sums, np.ndarray):
            norms[index] = np.sqrt(sums)
    return {index: Slices(stacks[index], own / np.sqrt(stacks[index].slice_count)) for index, own in norms.items()}
