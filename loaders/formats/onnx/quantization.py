"""Finds which scale and zero point belong to each quantized constant of a graph, and the float graph behind it.

Only the operators that take a constant say what it means, so no name is relied on.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct, structs

from tfdebug.loaders.formats.onnx.graph import Constant, Graph, Node


class _Operand(NamedTuple):
    """Which of an operator's inputs hold codes, their scale and their zero point."""

    codes: int
    scale: int | None
    """None if later nodes apply it."""
    zero_point: int
    axis: int = -1
    """The axis along which there may be a scale for each channel."""


class _Operator(NamedTuple):
    """A quantized operator, and the float one that it stands for."""

    float_type: str
    operands: tuple[_Operand, ...]
    float_inputs: tuple[int, ...]
    bias: int | None = None
    """The input that holds a bias in int32, whose scale is the product of the operands' scales."""
    result_scale: int | None = None


_FIRST, _SECOND = _Operand(0, 1, 2), _Operand(3, 4, 5)
_OPERATORS = {
    "DequantizeLinear": _Operator("Identity", (_Operand(0, 1, 2, axis=1),), (0,)),
    "MatMulInteger": _Operator("MatMul", (_Operand(0, None, 2, axis=-2), _Operand(1, None, 3)), (0, 1)),
    "ConvInteger": _Operator("Conv", (_Operand(1, None, 3, axis=0),), (0, 1)),
    "MatMulIntegerToFloat": _Operator("MatMul", (_Operand(0, 2, 4, axis=-2), _Operand(1, 3, 5)), (0, 1, 6)),
    "DynamicQuantizeMatMul": _Operator("MatMul", (_Operand(1, 2, 3),), (0, 1, 4)),
    "QLinearMatMul": _Operator("MatMul", (_Operand(0, 1, 2, axis=-2), _SECOND), (0, 3), result_scale=6),
    "QLinearConv": _Operator("Conv", (_FIRST, _Operand(3, 4, 5, axis=0)), (0, 3, 8), bias=8, result_scale=6),
    "QGemm": _Operator("Gemm", (_FIRST, _SECOND), (0, 3, 6), bias=6, result_scale=7),
    "QLinearAdd": _Operator("Add", (_FIRST, _SECOND), (0, 3), result_scale=6),
    "QLinearMul": _Operator("Mul", (_FIRST, _SECOND), (0, 3), result_scale=6),
    "QLinearWhere": _Operator("Where", (_Operand(1, 2, 3), _Operand(4, 5, 6)), (0, 1, 4), result_scale=7),
    "QAttention": _Operator("Attention", (_Operand(1, 4, 7),), (0, 1, 2)),
    "QEmbedLayerNormalization": _Operator(
        "EmbedLayerNormalization", tuple(_Operand(at, at + 6, at + 11) for at in range(2, 7)), tuple(range(7))
    ),
    "DynamicQuantizeLSTM": _Operator("LSTM", (_Operand(1, 8, 9), _Operand(2, 10, 11)), tuple(range(8))),
    "MatMulNBits": _Operator("MatMul", (_Operand(1, 2, 3),), (0, 1, 5)),
    "GatherBlockQuantized": _Operator("Gather", (_Operand(0, 2, 3, axis=1),), (0, 1)),
}

_MOVES_CODES = frozenset(
    {"Gather", "GatherElements", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Identity"}
)
"""The operators that may take codes in place of values, and pass them on with the same scale."""
_MAX_MOVES = 8

_CODES_SUFFIX = re.compile(r"(_Transposed(_[0-9]+)?)?(_quantized|(_DQ)?_Q[248])$")
"""What ONNX Runtime's quantizers add to a weight's name."""


class Quantized(Struct, frozen=True):
    """A constant that holds codes, as one node takes it. Each number is an index into the graph's constants."""

    node: Node
    codes: int
    scales: tuple[int, ...]
    """The factors of its scale: one, or two for some biases."""
    zero_point: int | None
    axis: int

    @property
    def parts(self) -> tuple[int, ...]:
        return self.scales if self.zero_point is None else (*self.scales, self.zero_point)


class QuantizedGraph:
    """Follows the codes, scales and zero points of a graph from node to node."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes = [node for node in graph.nodes if _operator_of(node)]
        self._constants: dict[str, list[int]] = defaultdict(list)
        self._producers: dict[str, list[Node]] = defaultdict(list)
        self._users: dict[str, list[Node]] = defaultdict(list)
        for index, constant in enumerate(graph.constants if self._nodes else ()):
            self._constants[constant.name].append(index)
        for node in graph.nodes if self._nodes else ():
            for name in node.outputs[:1]:
                self._producers[name].append(node)
            for name in node.inputs:
                self._users[name].append(node)

    def uses(self) -> Iterator[Quantized]:
        """Yields each use of a constant as codes, where its scale and zero point are constants too."""
        for node in self._nodes:
            operator = _operator_of(node)
            assert operator is not None
            for operand in operator.operands:
                if use := self._use(node, operand):
                    yield use
            if (bias := self._constant(_input(node, operator.bias), node)) is not None:
                scales = [self._constant(_input(node, operand.scale), node) for operand in operator.operands]
                if None not in scales:
                    yield Quantized(node, bias, tuple(each for each in scales if each is not None), None, 0)

    def activation_scales(self) -> list[int]:
        """Returns the constants that activations are divided by to quantize them."""
        names = [(node.inputs[1], node) for node in self._graph.nodes if _is_quantizer(node) and node.inputs[1:]]
        for node in self._nodes:
            if operator := _operator_of(node):
                computed = (each for each in operator.operands if self._origin(_input(node, each.codes), node) is None)
                names += [(_input(node, at), node) for at in (operator.result_scale, *(x.scale for x in computed))]
        found = (self._constant(name, node) for name, node in names)
        return list(dict.fromkeys(index for index in found if index is not None))

    def as_float(self, decoded: Iterable[int]) -> Graph:
        """Returns the graph as it was before it was quantized, as far as the names and users of its constants go.

        The constants keep their order. Those in `decoded` get their former names back.
        """
        graph = self._graph
        if not self._nodes:
            return graph
        renamed = {name: _CODES_SUFFIX.sub("", name) for name in (graph.constants[index].name for index in decoded)}
        taken = set(self._constants)
        for name, former in renamed.items():
            renamed[name] = name if former in taken or not former else former
            taken.add(former)
        same = dict(renamed)
        nodes = []
        for node in graph.nodes:
            inputs = [same.get(name, name) for name in node.inputs]
            if node.op_type == "DequantizeLinear" or _is_quantizer(node):
                same.update(zip(node.outputs[:1], inputs, strict=False))
            elif operator := _operator_of(node):
                inputs = [inputs[at] if at < len(inputs) else "" for at in operator.float_inputs]
                outputs = rescaling.outputs if (rescaling := self._rescaling(node)) else node.outputs
                inputs += self._reshaped_addends(outputs) if node.op_type == "ConvInteger" else []
                nodes.append(structs.replace(node, op_type=operator.float_type, inputs=inputs, outputs=outputs))
            else:
                nodes.append(structs.replace(node, inputs=inputs))
        return Graph([structs.replace(each, name=renamed.get(each.name, each.name)) for each in graph.constants], nodes)

    def _use(self, node: Node, operand: _Operand) -> Quantized | None:
        name = _input(node, operand.codes)
        if (codes := self._origin(name, node)) is None:
            return None
        scale = self._late_scale(node) if operand.scale is None else self._constant(_input(node, operand.scale), node)
        zero_point = self._constant(_input(node, operand.zero_point), node)
        if scale is None or (zero_point is None and _input(node, operand.zero_point)):
            return None
        constants = self._graph.constants
        if constants[codes].name != name and set(constants[scale].dims) - {1}:
            return None  # its channels are no longer where they were stored
        axis = node.attributes.get("quantize_axis", node.attributes.get("axis", operand.axis))
        is_by_row = node.op_type == "QGemm" and operand is _SECOND and node.transposes_b
        return Quantized(node, codes, (scale,), zero_point, 0 if is_by_row else axis)

    def _origin(self, name: str, node: Node) -> int | None:
        """Returns the constant that a node's input is, or is picked or rearranged from."""
        for _ in range(_MAX_MOVES):
            if (index := self._constant(name, node)) is not None:
                return index
            producer = self._producer(name, node)
            if producer is None or producer.op_type not in _MOVES_CODES:
                break
            name, node = _input(producer, 0), producer
        return None

    def _rescaling(self, node: Node) -> Node | None:
        """Returns the Mul that applies the scales to an integer product, after a Cast."""
        if node.op_type not in ("MatMulInteger", "ConvInteger"):
            return None
        for expected in ("Cast", "Mul"):
            users = [user for name in node.outputs[:1] for user in self._users.get(name, ())]
            users = [user for user in users if user.scope == node.scope]
            if len(users) != 1 or users[0].op_type != expected:
                return None
            node = users[0]
        return node

    def _reshaped_addends(self, outputs: Sequence[str]) -> list[str]:
        """Returns what is reshaped and added to a result, as ConvInteger's bias is."""
        adds = [user for name in outputs[:1] for user in self._users.get(name, ())[:1] if user.op_type == "Add"]
        producers = [self._producer(_input(add, 1), add) for add in adds]
        return [_input(each, 0) for each in producers if each and each.op_type == "Reshape"]

    def _late_scale(self, node: Node) -> int | None:
        """Returns the one constant in the product of scales by which a node's result is multiplied."""
        rescaling = self._rescaling(node)
        products = (self._producer(name, node) for name in rescaling.inputs) if rescaling else ()
        factors = [name for product in products if product and product.op_type == "Mul" for name in product.inputs]
        constants = [index for name in factors if (index := self._constant(name, node)) is not None]
        return constants[0] if len(constants) == 1 else None

    def _constant(self, name: str, node: Node) -> int | None:
        candidates = self._constants.get(name, ()) if name else ()
        at = _innermost([self._graph.constants[index] for index in candidates], node)
        return None if at is None else candidates[at]

    def _producer(self, name: str, node: Node) -> Node | None:
        candidates = self._producers.get(name, ())
        at = _innermost(candidates, node)
        return None if at is None else candidates[at]


def _innermost(candidates: Sequence[Constant | Node], node: Node) -> int | None:
    """Returns which of several things of one name a node sees. Each branch of an If may have its own."""
    scopes = ((each.scope, at) for at, each in enumerate(candidates))
    visible = [(scope.size, at) for scope, at in scopes if scope.start <= node.span.start < scope.start + scope.size]
    return min(visible)[1] if visible else None


def _operator_of(node: Node) -> _Operator | None:
    if node.op_type == "QLinearConcat":  # the result's scale and zero point, and then those of each operand
        starts = range(2, len(node.inputs), 3)
        return _Operator("Concat", tuple(_Operand(at, at + 1, at + 2) for at in starts), tuple(starts), result_scale=0)
    if node.op_type.startswith("QLinear") and node.op_type not in _OPERATORS:  # an activation or a pooling
        return _Operator(node.op_type.removeprefix("QLinear"), (_FIRST,), (0,), result_scale=3)
    return _OPERATORS.get(node.op_type)


def _is_quantizer(node: Node) -> bool:
    return node.op_type == "QuantizeLinear"


def _input(node: Node, at: int | None) -> str:
    """Returns the name of an input, which is empty if the node does without it."""
    return node.inputs[at] if at is not None and at < len(node.inputs) else ""
