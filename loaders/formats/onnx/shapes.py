"""Loads an ONNX model's main graph with the shapes of its values: those that it declares, and those inferred."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from msgspec import Struct, field

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.extras import how_to_install, require
from tfdebug.loaders.formats.onnx.graph import Constant, Node, read_graph
from tfdebug.loaders.formats.onnx.inference import Inference, Typed
from tfdebug.loaders.formats.onnx.protobuf import Span, Wire
from tfdebug.loaders.formats.onnx.tensors import declare
from tfdebug.loaders.io.sources import File
from tfdebug.loaders.tensors.checkpoint import StoredFile
from tfdebug.loaders.tensors.graph import ComputationGraph, Operator, Value
from tfdebug.loaders.tensors.tensor import checked_shape

_INPUT, _OUTPUT, _VALUE_INFO = 11, 12, 13


class _Declared(Struct):
    name: str
    data_type: int = 0
    dims: list[int | str] | None = None


class _Outline(Struct):
    """The parts of the main graph, as opposed to its subgraphs and functions."""

    nodes: set[Span] = field(default_factory=set)
    initializers: list[Span] = field(default_factory=list)
    declared: dict[int, list[_Declared]] = field(default_factory=lambda: {_INPUT: [], _OUTPUT: [], _VALUE_INFO: []})
    opset: int = 0


def load_onnx(file: File, sizes: Mapping[str, int]) -> ComputationGraph:
    """Loads the graph of an ONNX file. `sizes` gives values to its symbolic dimensions."""
    graph = read_graph(file)
    result = ComputationGraph(file=StoredFile(file, "onnx"))
    with Wire(file) as wire:
        outline = _outline(wire)
        functions = set(_texts(wire, Span(0, file.size), 25, 1))
        nodes = [node for node in graph.nodes if node.span in outline.nodes]
        result.operators = [_operator(wire, node, node.op_type in functions) for node in nodes]
        result.weights = [name for span in outline.initializers for name in _texts(wire, span, 8)]
        types = {each.name: Typed(each.data_type, tuple(each.dims)) for each in graph.constants}
        inputs = [each for each in outline.declared[_INPUT] if each.name not in types]
        result.inputs = [each.name for each in inputs]
        result.outputs = [each.name for each in outline.declared[_OUTPUT]]
        symbols = list(dict.fromkeys(dim for each in inputs for dim in each.dims or () if isinstance(dim, str)))
        if unknown := [name for name in sizes if name not in symbols]:
            raise TfdebugError(f"{file.path}: --dim {unknown[0]} is not one of its dimensions: {', '.join(symbols)}")
        for each in (each for own in outline.declared.values() for each in own if each.dims is not None):
            shape = [dim if isinstance(dim, int) else sizes.get(dim, -1) for dim in each.dims or ()]
            if -1 not in shape:
                types[each.name] = Typed(each.data_type, tuple(shape))
        if unset := [name for name in symbols if name not in sizes]:
            result.no_shapes = f"its inputs have symbolic sizes; give {' '.join(f'--dim {name}=N' for name in unset)}"
        elif any(name and name not in types for node in nodes for name in node.outputs):
            result.no_shapes = _infer(wire, outline, nodes, types)
    for name, typed in types.items():
        with suppress(ValueError):
            dtype = declare(Constant(data_type=typed.data_type), (), file.path).dtype
            result.values[name] = Value(checked_shape(typed.shape, file.path), dtype.bits)
    return result


def _infer(wire: Wire, outline: _Outline, nodes: list[Node], types: dict[str, Typed]) -> str:
    """Adds inferred shapes to `types`, and returns why some are still missing, if they are."""
    try:
        onnx = require("onnx", extra="onnx", path=wire.file.path)
    except TfdebugError:
        return f"the file lacks shapes; to infer them, {how_to_install('onnx')}"
    inference = Inference(onnx, wire, outline.opset, types)
    for span in outline.initializers:
        inference.add_initializer(span)
    stuck = [node for node in nodes if not inference.add_node(node)]
    return f"the shape that {stuck[0].op_type} {stuck[0].name} gives could not be inferred" if stuck else ""


def _operator(wire: Wire, node: Node, is_call: bool) -> Operator:
    equations = _texts(wire, node.span, 5, 4) if node.op_type == "Einsum" else []
    name = node.name or next(iter(node.outputs), node.op_type)
    return Operator(name, node.op_type, node.inputs, node.outputs, "".join(equations), node.captured, is_call)


def _outline(wire: Wire) -> _Outline:
    outline = _Outline()
    model = Span(0, wire.file.size)
    for opset in _spans(wire, model, 8):
        if "".join(_texts(wire, opset, 1)) in ("", "ai.onnx"):
            outline.opset = _integer(wire, opset, 2) or 0
    for graph in _spans(wire, model, 7):
        for number, span in wire.fields(graph):
            if isinstance(span, Span) and number in outline.declared:
                outline.declared[number].append(_declared(wire, span))
            elif isinstance(span, Span) and number == 1:
                outline.nodes.add(span)
        outline.initializers += [*_spans(wire, graph, 5), *_spans(wire, graph, 15, 1)]
    return outline


def _declared(wire: Wire, info: Span) -> _Declared:
    """Reads a value's name, type and shape.

    A dimension without a name is called after its value and axis, as in `x:0`.
    """
    declared = _Declared("".join(_texts(wire, info, 1)))
    for tensor in _spans(wire, info, 2, 1):
        declared.data_type = _integer(wire, tensor, 1) or 0
        for shape in _spans(wire, tensor, 2):
            declared.dims = []
            for axis, dim in enumerate(_spans(wire, shape, 1)):
                size = _integer(wire, dim, 1)
                symbol = "".join(_texts(wire, dim, 2)) or f"{declared.name}:{axis}"
                declared.dims.append(symbol if size is None or size >= 2**63 else size)
    return declared


def _spans(wire: Wire, message: Span, number: int, *deeper: int) -> Iterator[Span]:
    """Yields the messages at a path of field numbers."""
    for found, span in wire.fields(message):
        if found == number and isinstance(span, Span):
            yield from _spans(wire, span, *deeper) if deeper else [span]


def _texts(wire: Wire, message: Span, *numbers: int) -> list[str]:
    return [wire.text(span) for span in _spans(wire, message, *numbers)]


def _integer(wire: Wire, message: Span, number: int) -> int | None:
    return next((value for found, value in wire.fields(message) if found == number and isinstance(value, int)), None)
