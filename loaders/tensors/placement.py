"""Describes one rank's shard of a distributed tensor, and where in the whole it belongs."""

from msgspec import Struct

from tfdebug.loaders.tensors.tensor import Shape, Tensor


class Piece(Struct, frozen=True, gc=False):
    """A rectangle of a shard that is also one of the whole tensor."""

    origin: Shape
    """Where it starts in the whole tensor."""
    shape: Shape
    within: Shape
    """Where it starts in the shard."""


class Placement(Struct, frozen=True, gc=False):
    """Which part of a tensor a rank holds."""

    whole: Shape
    pieces: tuple[Piece, ...]
    """Empty for a rank that holds nothing of it. Ranks with the same pieces hold copies."""
    mesh: Shape
    """How many ranks share the tensor, along each axis of parallelism."""
    coordinate: Shape | None
    """This rank's place among them, or None if it is not one of them."""
    is_partial: bool = False
    """Whether the ranks hold terms that are yet to be reduced, and not copies."""


class LocalShard(Tensor, frozen=True, gc=False):
    """One rank's part of a DTensor or a ShardedTensor. On its own, it is read as any other tensor."""

    placement: Placement | None = None
    """None if the file states it in a way that is not understood."""

    @classmethod
    def of(cls, tensor: Tensor, placement: Placement | None) -> "LocalShard":
        t = tensor
        return cls(t.name, t.dtype, t.shape, t.boxes, t.path, t.unreadable, t.encoding, placement=placement)
