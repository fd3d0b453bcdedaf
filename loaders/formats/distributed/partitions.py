"""Finds parameters within the flat partitions, one for each rank, into which ZeRO cuts a parameter group."""

from collections.abc import Iterator, Sequence
from math import prod

from msgspec import Struct, structs

from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.dtypes import DTYPES
from tfdebug.loaders.tensors.tensor import DAMAGED, Shape, Tensor

Run = tuple[int, int, int]
"""A rank, where the run starts in its partition, and how many values it has."""


class PartitionError(Exception):
    """The partitions do not add up to their parameters."""


class ParameterGroup(Struct, frozen=True):
    """One parameter group, and how it was partitioned."""

    shapes: dict[str, Shape]
    ranks: int
    is_stage_3: bool
    """Whether each parameter is cut among the ranks. The other stages lay them end to end, and cut that."""
    path: str
    paddings: Sequence[int] = ()
    """How many values of padding follow each parameter, in stages 1 and 2."""

    def join(self, partitions: dict[int, Tensor]) -> dict[str, Tensor]:
        """Returns each parameter in its own shape, from the partitions of the ranks that are present."""
        if reason := next((p.unreadable for p in partitions.values() if p.unreadable not in (None, DAMAGED)), None):
            return self.unread(reason)
        size, total = self._sizes()
        first = next(iter(partitions.values()), None)
        for rank, partition in partitions.items():
            min_size = size if self.is_stage_3 else min(size, total - rank * size)  # padding at the end may be left out
            if len(partition.shape) != 1 or not min_size <= partition.count <= size:
                raise PartitionError(
                    f"rank {rank} holds {partition.count:,} values, but its share is {max(min_size, 0):,}"
                )
            if first and partition.dtype != first.dtype:
                raise PartitionError(
                    f"rank {rank} holds {partition.dtype.name}, but another rank holds {first.dtype.name}"
                )

        tensors, start = self.unread(DAMAGED), 0
        for place, (name, shape) in enumerate(self.shapes.items()):
            count = prod(shape)
            if self.is_stage_3:
                share = _ceil_divide(count, self.ranks)
                runs = ((at // share, start, min(share, count - at)) for at in range(0, count, share or 1))
                tensors[name] = _assembled(tensors[name], partitions, runs)
                start += share
            else:
                tensors[name] = _assembled(tensors[name], partitions, _runs(start, start + count, size))
                start += count + (self.paddings[place] if self.paddings else 0)
        return tensors

    def unread(self, reason: str) -> dict[str, Tensor]:
        """Returns each parameter without values, for this reason."""
        return {
            name: Tensor("", DTYPES["float32"], shape, (), self.path, reason) for name, shape in self.shapes.items()
        }

    def _sizes(self) -> tuple[int, int]:
        """Returns the number of values in one partition, and in the group."""
        counts = [prod(shape) for shape in self.shapes.values()]
        total = sum(counts) + sum(self.paddings)
        if self.is_stage_3:
            return sum(_ceil_divide(count, self.ranks) for count in counts), total
        return 2 * _ceil_divide(total, 2 * self.ranks), total  # NCCL wants partitions that start at even places


def _ceil_divide(count: int, parts: int) -> int:
    return -(-count // parts)


def _runs(start: int, stop: int, size: int) -> Iterator[Run]:
    """Cuts a range of the flat group at the bounds of its partitions, which have this size."""
    while start < stop:
        rank, within = divmod(start, size)
        count = min(size - within, stop - start)
        yield rank, within, count
        start += count


def _assembled(lost: Tensor, partitions: dict[int, Tensor], runs: Iterator[Run]) -> Tensor:
    """Returns the tensor that the runs make up, or `lost` if one of their partitions is missing or unreadable."""
    parts = []
    for rank, start, count in runs:
        if rank not in partitions or partitions[rank].unreadable:
            return lost
        parts.append(views.window(partitions[rank], (count,), (start,)))
    if not parts:
        return structs.replace(lost, unreadable=None)
    if len(parts) == 1:
        return views.reshaped(parts[0], lost.shape)
    return structs.replace(views.concatenated(parts), shape=lost.shape, path=lost.path)
