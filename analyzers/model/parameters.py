"""What each tensor adds to a model's parameters, bytes and arithmetic."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from fractions import Fraction

from msgspec import Struct, structs

from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.config import ModelConfig
from tfdebug.analyzers.model.experts import expert_count
from tfdebug.analyzers.model.parts import Part, part_of
from tfdebug.analyzers.model.roles import Role, leaf_of, module_of
from tfdebug.loaders.tensors.checkpoint import Component
from tfdebug.loaders.tensors.decoded import Decoded
from tfdebug.loaders.tensors.tensor import Tensor


class Size(Struct):
    tensors: int = 0
    parameters: int = 0
    """Learned values. Tied weights count once, and buffers not at all."""
    bytes: int = 0
    """As stored, before any compression: for a quantized weight, its codes and scales."""


class Tie(Struct):
    name: str | None
    """Null for a head that is not stored."""
    to: str
    reason: str


class ParameterCounts:
    """Counts a model's parameters and bytes, with tied weights once. Its lists have an entry for each tensor."""

    def __init__(self, anatomy: Anatomy) -> None:
        self.anatomy = anatomy
        tensors = anatomy.tensors
        parts = [part_of(anatomy, group) for group in anatomy.groups]
        self.parts = [parts[number] for number in anatomy.group_index.tolist()]
        self.parameters = [
            0 if part in (Part.BUFFERS, Part.UNDECODED) else tensor.count
            for tensor, part in zip(tensors, self.parts, strict=True)
        ]
        self.bytes = list(map(_stored_bytes, tensors))
        self.ties: list[Tie] = []
        self._implied_heads: list[int] = []
        self._tie_shared_storage()
        for component in anatomy.components:
            self._tie_vocabulary(component)
        self.routed: dict[tuple[int, int | None], int] = defaultdict(int)
        """The values in experts, by how many experts their layer has and how many of them a token uses."""
        for group, part in zip(anatomy.groups, parts, strict=True):
            if part is Part.EXPERTS:
                used = ModelConfig(group.component.config).experts_per_token
                for index in group.members:
                    self.routed[expert_count(anatomy, index) or 1, used] += tensors[index].count

    def size_of(self, indices: Iterable[int]) -> Size:
        chosen = list(indices)
        return Size(
            tensors=len(chosen),
            parameters=sum(self.parameters[index] for index in chosen),
            bytes=sum(self.bytes[index] for index in chosen),
        )

    @property
    def idle_parameters(self) -> int | None:
        """The parameters in the experts that a token is not routed to; None if nothing says how many it uses."""
        idle = Fraction()
        for (experts, used), values in self.routed.items():
            if used is None:
                return None
            idle += Fraction(values * max(experts - used, 0), experts)
        return round(idle)

    def linear_values(self) -> int:
        """Counts the values that each token is multiplied by, were it routed to every expert."""
        unused = (Part.EMBEDDING, Part.CONVOLUTION, Part.BUFFERS, Part.UNDECODED)
        tensors = self.anatomy.tensors
        is_linear = self.anatomy.having(Role.MATRIX, Role.HEAD).tolist()
        values = (
            t.count
            for t, part, linear in zip(tensors, self.parts, is_linear, strict=True)
            if linear and part not in unused
        )
        factors = self.size_of(index for index, part in enumerate(self.parts) if part is Part.ADAPTER).parameters
        return sum(values) + factors + sum(tensors[index].count for index in self._implied_heads)

    def _tie(self, index: int, original: int, reason: str) -> None:
        if self.parameters[index]:
            self.parameters[index] = 0
            self.ties.append(Tie(self.anatomy.tensors[index].name, self.anatomy.tensors[original].name, reason))

    def _tie_shared_storage(self) -> None:
        tensors = self.anatomy.tensors
        first: dict[object, int] = {}
        for index in dict.fromkeys([*self.anatomy.token_tables, *range(len(tensors))]):
            tensor = tensors[index]
            if tensor.boxes and (original := first.setdefault((tensor.boxes, tensor.dtype), index)) != index:
                self.bytes[index] = 0
                self._tie(index, original, "they share their bytes")

    def _tie_vocabulary(self, component: Component) -> None:
        anatomy = self.anatomy
        config = ModelConfig(component.config)
        if not (tables := anatomy.vocabulary_of(component)) or component.is_adapter:
            return
        shared = [index for index in tables if module_of(anatomy.tensors[index].name) == "shared"]
        table = max(shared or tables, key=lambda index: (anatomy.tensors[index].count, self.parameters[index]))
        shape = anatomy.tensors[table].shape
        for copy in tables if shared else ():
            if copy != table and anatomy.tensors[copy].shape == shape:
                self._tie(copy, table, "a copy of the shared table")
        heads = [index for index in anatomy.heads if anatomy.group_of(index).component is component]
        # transformers leaves the flag out of a config where it has its default, which is true.
        is_default = config.ties_embeddings is None and "transformers_version" in config.values
        if config.ties_embeddings or is_default:
            for head in heads:
                if anatomy.tensors[head].shape == shape and leaf_of(anatomy.tensors[head].name) != "bias":
                    self._tie(head, table, "by the config's default" if is_default else "by the config")
        is_gguf_model = config.gguf_architecture and "pooling_type" not in config.values  # an embedder has no head
        if not heads and config.ties_embeddings is not False and (config.has_vocabulary_head or is_gguf_model):
            self._implied_heads.append(table)
            self.ties.append(Tie(None, anatomy.tensors[table].name, "no head is stored"))


def _stored_bytes(tensor: Tensor) -> int:
    if tensor.quantization is None:
        return tensor.nbytes
    sources = (box.source for box in tensor.boxes)
    parts = (part for source in sources if isinstance(source, Decoded) for part in _tensors_in(source.decoder))
    return sum({part.name: _stored_bytes(part) for part in parts}.values())


def _tensors_in(holder: object) -> Iterator[Tensor]:
    """Yields the tensors in a decoder's fields, which are all that it reads."""
    if isinstance(holder, Tensor):
        yield holder
    elif isinstance(holder, Struct):
        for value in structs.astuple(holder):
            yield from _tensors_in(value)
