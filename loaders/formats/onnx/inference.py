"""Infers shapes with the onnx library, a node at a time.

The library's own pass needs the whole model in memory, and stops where a graph computes a shape for a Reshape. So each
node is inferred alone, and the small values that shapes are computed from are evaluated on the way.
"""

import warnings
from contextlib import suppress
from importlib import import_module
from math import prod
from typing import Any

import numpy as np
from msgspec import Struct

from tfdebug.loaders.formats.onnx.graph import Node
from tfdebug.loaders.formats.onnx.protobuf import Span, Wire
from tfdebug.loaders.tensors.tensor import Shape

_SMALL_VALUES, _SMALL_BYTES = 64, 4096
"""The limits on what is evaluated. Any list of sizes fits within them, and no weight is read."""

_EVALUATED = frozenset(
    """Constant ConstantOfShape Identity Cast Gather Slice Concat Squeeze Unsqueeze Reshape Transpose Expand Range Add
    Sub Mul Div Mod Neg Abs Min Max Floor Ceil Sqrt Equal Less Greater Not And Or Where ReduceProd Split""".split()  # noqa: SIM905
)
_KEEPS_SHAPE = ("Gelu", "Normalization")
"""How the names of ONNX Runtime's own element-wise operators end."""


class Typed(Struct, frozen=True):
    """The element type and the shape of a value."""

    data_type: int
    shape: Shape


class Inference:
    """Adds inferred shapes to `types`. The library raises many kinds of error, and each only leaves a shape unknown."""

    def __init__(self, onnx: Any, wire: Wire, opset: int, types: dict[str, Typed]) -> None:
        self._onnx, self._wire, self._opset, self._types = onnx, wire, opset, types
        self._known: dict[str, Any] = {}

    def add_initializer(self, span: Span) -> None:
        """Reads an initializer's values, if it is small enough to be a list of sizes."""
        if span.size <= _SMALL_BYTES:
            with suppress(Exception):
                tensor = self._onnx.TensorProto.FromString(self._wire.content(span))
                if not tensor.data_location and prod(tensor.dims) <= _SMALL_VALUES:
                    self._known[tensor.name] = self._onnx.numpy_helper.to_array(tensor)

    def add_node(self, node: Node) -> bool:
        """Infers the shapes of a node's outputs, and returns whether they are all known now."""
        inputs, outputs = ([name for name in names if name] for names in (node.inputs, node.outputs))
        if node.span.size <= _SMALL_BYTES and all(name in self._types for name in inputs):
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                proto = self._onnx.NodeProto.FromString(self._wire.content(node.span))
                if proto.domain in ("", "ai.onnx") and self._onnx.defs.has(node.op_type, self._opset):
                    self._infer(proto, inputs)
                    if all(prod(self._types[name].shape) <= _SMALL_VALUES for name in outputs):
                        self._evaluate(proto, inputs)
                elif node.op_type.endswith(_KEEPS_SHAPE) and "Embed" not in node.op_type:
                    self._types.setdefault(outputs[0], self._types[inputs[0]])
        return all(name in self._types for name in outputs)

    def _infer(self, proto: Any, inputs: list[str]) -> None:
        onnx, types = self._onnx, self._types
        given = {name: onnx.helper.make_tensor_type_proto(types[name].data_type, types[name].shape) for name in inputs}
        data = {name: onnx.numpy_helper.from_array(self._known[name]) for name in inputs if name in self._known}
        schema = onnx.defs.get_schema(proto.op_type, self._opset)
        opsets = [onnx.helper.make_opsetid("", self._opset)]
        for name, found in onnx.shape_inference.infer_node_outputs(schema, proto, given, data, None, opsets).items():
            tensor = found.tensor_type
            if tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim):
                types[name] = Typed(tensor.elem_type, tuple(dim.dim_value for dim in tensor.shape.dim))

    def _evaluate(self, proto: Any, inputs: list[str]) -> None:
        if proto.op_type == "Shape":
            bounds = {each.name: each.i for each in proto.attribute}
            shape = self._types[inputs[0]].shape[bounds.get("start") : bounds.get("end")]
            self._known[proto.output[0]] = np.array(shape, np.int64)
        elif proto.op_type in _EVALUATED and all(name in self._known for name in inputs):
            if any(each.t.data_location for each in proto.attribute):  # the library would open the file it names
                return
            graph = self._onnx.GraphProto(node=[proto])  # a bare node would be run under the newest opset
            evaluator = import_module("onnx.reference").ReferenceEvaluator(graph, opsets={"": self._opset})
            results = evaluator.run(list(proto.output), {name: self._known[name] for name in inputs})
            self._known.update(zip(proto.output, map(np.asarray, results), strict=True))
