"""Works out from the pickle of a DTensor or a ShardedTensor which part of the whole tensor its rank saved."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import accumulate, product
from math import prod
from typing import Any, NamedTuple

from msgspec import structs

from tfdebug.loaders.formats.pickles.machine import Record
from tfdebug.loaders.tensors.nested import Tree
from tfdebug.loaders.tensors.placement import LocalShard, Piece, Placement
from tfdebug.loaders.tensors.tensor import Shape, Tensor, checked_shape

MAX_PIECES = 1024
"""The limit on the separate rectangles of one shard. Real ones have one, or one for each fused projection or head."""

_UNEXPECTED = (TypeError, ValueError, IndexError, KeyError, AttributeError, ZeroDivisionError)


class _Cut(NamedTuple):
    """A `Shard` or a `_StridedShard`: of each of `split_factor` chunks along `axis`, keep one of `ranks` chunks."""

    axis: int
    ranks: int
    rank: int
    split_factor: int


def from_dtensor(whole: Tensor, local: Tensor, state: Any, resolve: Callable[[Any], Tree]) -> LocalShard:
    """Describes a DTensor's local tensor. `state` is as pickled, since only there do placements have their classes."""
    try:
        attributes = state if isinstance(state, dict) else state[1]
        return LocalShard.of(local, _placement(whole, local.shape, attributes["_spec"], resolve))
    except _UNEXPECTED:
        return LocalShard.of(local, None)


def _placement(whole: Tensor, local: Shape, spec: Record, resolve: Callable[[Any], Tree]) -> Placement | None:
    fields = resolve(spec)
    mesh = checked_shape(_mesh_sizes(fields["mesh"]), whole.path)
    if fields["mesh"]["_coordinate_on_dim"] is None:
        return Placement(whole.shape, (), mesh, None)
    coordinate = checked_shape(fields["mesh"]["_coordinate_on_dim"], whole.path)
    cuts, is_partial = {}, False
    for place, (record, ranks, rank) in enumerate(zip(spec.state["placements"], mesh, coordinate, strict=True)):
        kind = record.kind.rpartition(".")[2]
        if kind in ("Shard", "_StridedShard"):
            own = resolve(record)
            sizes = checked_shape([ranks, rank, own.get("split_factor", 1)], whole.path)
            cuts[place] = _Cut(range(len(whole.shape))[own["dim"]], *sizes)
        elif kind.endswith("Partial"):
            is_partial |= ranks > 1
        elif kind != "Replicate":
            return None
    order = [place for entry in fields.get("shard_order") or () for place in entry["args"][1]]
    order = order if sorted(order) == list(cuts) else list(cuts)
    shape, pieces = _cut(whole.shape, tuple(cuts[place] for place in order))
    return Placement(whole.shape, pieces, mesh, coordinate, is_partial) if shape == local or not pieces else None


def _mesh_sizes(mesh: dict[str, Tree]) -> list[int]:
    """Returns a DeviceMesh's size along each axis. An axis that flattens several lists the sizes of them all."""
    if isinstance(ranks := mesh.get("mesh"), Tensor):  # before torch 2.10
        return list(ranks.shape)
    layout = mesh["_layout"]
    sizes = [axis["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    return [prod(checked_shape(size, "")) if isinstance(size, list) else size for size in sizes]


@lru_cache(maxsize=4096)
def _cut(whole: Shape, cuts: tuple[_Cut, ...]) -> tuple[Shape, tuple[Piece, ...]]:
    """Returns the shape and the pieces of the shard that these cuts leave."""
    kept = [[range(size)] for size in whole]
    for cut in cuts:
        if cut.split_factor * prod(map(len, kept)) > MAX_PIECES:
            raise ValueError("too many pieces")
        runs = kept[cut.axis]
        local = range(sum(map(len, runs)))
        chunks = (_chunk(local, cut.split_factor, index) for index in range(cut.split_factor))
        kept[cut.axis] = [run for chunk in chunks for run in _select(runs, _chunk(chunk, cut.ranks, cut.rank))]
    placed = [list(zip(runs, accumulate(map(len, runs), initial=0), strict=False)) for runs in kept]
    pieces = tuple(
        Piece(tuple(run.start for run, _ in axes), tuple(len(run) for run, _ in axes), tuple(at for _, at in axes))
        for axes in product(*placed)
    )
    return tuple(sum(map(len, runs)) for runs in kept), () if 0 in whole else pieces


def _chunk(indices: range, chunks: int, index: int) -> range:
    """Returns one chunk as `torch.chunk` cuts them: all of the rounded-up size, so the last may be short or empty."""
    size = -(-len(indices) // chunks)
    return indices[index * size : (index + 1) * size]


def _select(runs: list[range], wanted: range) -> Iterator[range]:
    """Yields the parts of the runs that lie at the `wanted` places when they are laid end to end."""
    at = 0
    for run in runs:
        if part := run[max(wanted.start - at, 0) : max(wanted.stop - at, 0)]:
            yield part
        at += len(run)


def from_sharded_tensor(whole: Tensor, state: Tree) -> LocalShard:
    """Describes the local shard of a ShardedTensor, which FSDP1 saves. A rank with several is not read."""
    try:
        shards, metadata, group = state[:3]
        shape = checked_shape(metadata["size"], whole.path)
        ranks, rank = checked_shape([group["local_world_size"], group["local_rank"]], whole.path)
        if not shards:
            nothing = structs.replace(whole, shape=(0,), unreadable=None)
            return LocalShard.of(nothing, Placement(shape, (), (ranks,), (rank,)))
        (shard,) = shards
        local, origin = shard["tensor"], checked_shape(shard["metadata"]["shard_offsets"], whole.path)
        pieces = (Piece(origin, local.shape, (0,) * len(origin)),) if local.count else ()
        return LocalShard.of(local, Placement(shape, pieces, (ranks,), (rank,)))
    except _UNEXPECTED:
        return LocalShard.of(whole, None)
