"""Walks an ONNX model for its constant tensors, and for the nodes that use them. Field numbers are onnx.proto's."""

from itertools import islice

from msgspec import Struct, field

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.formats.onnx.protobuf import Span, Wire
from tfdebug.loaders.io.sources import File

MAX_OPERANDS = 2_000_000
"""The limit on nodes with their inputs and outputs, which are held in memory. Real graphs reach a quarter of it."""

MAX_SUBGRAPH_DEPTH = 32
"""The limit on nested subgraphs. protobuf's own parser stops at about this depth."""

RAW_DATA, FLOAT_DATA, INT32_DATA, INT64_DATA, DOUBLE_DATA, UINT64_DATA = 9, 4, 5, 7, 10, 11
_DATA_FIELDS = (RAW_DATA, FLOAT_DATA, INT32_DATA, INT64_DATA, DOUBLE_DATA, UINT64_DATA)
_EXTERNAL_KEYS = ("location", "offset", "length")
_LAYOUT_ATTRIBUTES = ("transB", "axis", "quantize_axis", "block_size", "bits", "K", "N", "weight_prepacked")
_FLOAT = 1


class Constant(Struct, gc=False):
    """A TensorProto, without its values."""

    name: str = ""
    dims: list[int] = field(default_factory=list)
    data_type: int = 0
    data: dict[int, Span] = field(default_factory=dict)
    """Where its values lie, by the number of the field that holds them."""
    listed: bytes | None = None
    """The values of a Constant node's `value_floats`, which lie apart in the file."""
    is_external: bool = False
    external: dict[str, str] = field(default_factory=dict)
    unreadable: str | None = None
    is_initializer: bool = False
    scope: Span = Span(0, 0)
    """The graph or function within which its name holds."""


class Node(Struct, gc=False):
    """A NodeProto, with the attributes that say how a weight is laid out."""

    name: str = ""
    op_type: str = ""
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    span: Span = Span(0, 0)
    captured: list[str] = field(default_factory=list)
    """The inputs of its subgraphs' nodes."""
    scope: Span = Span(0, 0)
    """The graph or function that holds it."""
    attributes: dict[str, int] = field(default_factory=dict)

    @property
    def transposes_b(self) -> bool:
        return bool(self.attributes.get("transB"))


class Graph(Struct):
    """The main graph, its subgraphs and the model's functions, all together."""

    constants: list[Constant] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)


def read_graph(file: File) -> Graph:
    with Wire(file) as wire:
        walker = _Walker(wire)
        has_graph = False
        for item in wire.fields(Span(0, file.size)):
            match item:
                case 7, Span() as graph:
                    walker.graph(graph, depth=0)
                    has_graph = True
                case 25, Span() as function:
                    walker.function(function)
    if not has_graph:
        raise DamagedFileError("it holds no ONNX graph")
    return walker.found


class _Walker:
    def __init__(self, wire: Wire) -> None:
        self.found = Graph()
        self._wire = wire
        self._operands = 0

    def graph(self, message: Span, depth: int) -> None:
        if depth > MAX_SUBGRAPH_DEPTH:
            raise self._past_limit(f"{MAX_SUBGRAPH_DEPTH} levels of subgraphs")
        for item in self._wire.fields(message):
            match item:
                case 1, Span() as node:
                    self._node(node, message, depth)
                case 5, Span() as tensor:
                    self._add(self._tensor(tensor), message).is_initializer = True
                case 15, Span() as tensor:
                    self._add(self._sparse_tensor(tensor), message).is_initializer = True

    def function(self, message: Span) -> None:
        for number, node in self._wire.fields(message):
            if number == 7 and isinstance(node, Span):
                self._node(node, message, depth=0)

    def _node(self, message: Span, scope: Span, depth: int) -> None:
        node = Node(span=message, scope=scope)
        held: list[tuple[str, Constant]] = []
        first_inner = len(self.found.nodes)
        self._count_operand()
        for item in self._wire.fields(message):
            match item:
                case ((1 | 2) as number, Span() as name):
                    self._count_operand()
                    (node.inputs if number == 1 else node.outputs).append(self._wire.text(name))
                case 3, Span() as name:
                    node.name = self._wire.text(name)
                case 4, Span() as name:
                    node.op_type = self._wire.text(name)
                case 5, Span() as attribute:
                    held += self._attribute(node, attribute, depth)
        node.captured = [name for inner in self.found.nodes[first_inner:] for name in inner.inputs]
        self.found.nodes.append(node)
        output = node.outputs[0] if node.outputs else node.name
        for attribute_name, constant in held:
            constant.name = output if node.op_type == "Constant" else f"{output}.{attribute_name}"

    def _attribute(self, node: Node, message: Span, depth: int) -> list[tuple[str, Constant]]:
        name = ""
        constants = []
        floats = bytearray()
        for item in self._wire.fields(message):
            match item:
                case 1, Span() as text:
                    name = self._wire.text(text)
                case 3, int(value) if name in _LAYOUT_ATTRIBUTES:
                    node.attributes[name] = value - 2**64 if value >= 2**63 else value
                case 5 | 10, Span() as tensor:
                    constants.append(self._add(self._tensor(tensor), node.scope))
                case 22 | 23, Span() as tensor:
                    constants.append(self._add(self._sparse_tensor(tensor), node.scope))
                case 6 | 11, Span() as graph:
                    self.graph(graph, depth + 1)
                case 7, Span() as values if name == "value_floats":
                    if len(floats) + values.size > limits.MAX_HEADER_BYTES:
                        raise self._past_limit(f"{limits.MAX_HEADER_BYTES:,} bytes in a list of floats")
                    floats += self._wire.content(values)
        if floats:
            listed = Constant(dims=[len(floats) // 4], data_type=_FLOAT, listed=bytes(floats))
            constants.append(self._add(listed, node.scope))
        return [(name, constant) for constant in constants]

    def _tensor(self, message: Span) -> Constant:
        constant = Constant()
        for item in self._wire.fields(message):
            match item:
                case 1, dims:
                    self._extend_dims(constant.dims, dims)
                case 2, int(data_type):
                    constant.data_type = data_type
                case 3, _:
                    constant.unreadable = "it is stored in segments"
                case 8, Span() as name:
                    constant.name = self._wire.text(name)
                case 13, Span() as entry:
                    constant.external |= self._external_entry(entry)
                case 14, int(location):
                    constant.is_external = location == 1
                case number, values if number in _DATA_FIELDS:
                    if isinstance(values, int) or number in constant.data:
                        constant.unreadable = "its values are not packed in one run"
                    else:
                        constant.data[number] = values
        return constant

    def _sparse_tensor(self, message: Span) -> Constant:
        values = Constant()
        dims: list[int] = []
        for item in self._wire.fields(message):
            match item:
                case 1, Span() as tensor:
                    values = self._tensor(tensor)
                case 3, sizes:
                    self._extend_dims(dims, sizes)
        return Constant(values.name, dims, values.data_type, unreadable="sparse ONNX tensors are not decoded")

    def _extend_dims(self, dims: list[int], sizes: int | Span) -> None:
        dims += islice(self._wire.integers(sizes), limits.MAX_RANK + 1)
        if len(dims) > limits.MAX_RANK:
            raise self._past_limit(f"{limits.MAX_RANK} dimensions")

    def _external_entry(self, message: Span) -> dict[str, str]:
        texts = {n: self._wire.text(text) for n, text in self._wire.fields(message) if n < 3 and isinstance(text, Span)}
        return {texts[1]: texts.get(2, "")} if texts.get(1) in _EXTERNAL_KEYS else {}

    def _add(self, constant: Constant, scope: Span) -> Constant:
        constant.scope = scope
        self.found.constants.append(constant)
        if len(self.found.constants) > limits.MAX_TENSORS:
            raise self._past_limit(f"{limits.MAX_TENSORS:,} tensors")
        return constant

    def _count_operand(self) -> None:
        self._operands += 1
        if self._operands > MAX_OPERANDS:
            raise self._past_limit(f"{MAX_OPERANDS:,} nodes, inputs and outputs")

    def _past_limit(self, limit: str) -> TfdebugError:
        return TfdebugError(f"{self._wire.file.path}: past the limit of {limit}")
