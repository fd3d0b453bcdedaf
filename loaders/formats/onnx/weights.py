"""Tells an ONNX graph's weights from its other constants, and names those that the exporter left with a number."""

import re
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum, auto
from itertools import pairwise

from tfdebug.loaders.formats.onnx.graph import Constant, Graph, Node
from tfdebug.loaders.tensors.parameter_names import names_a_layer_tensor
from tfdebug.loaders.tensors.tensor import Tensor

_LITERAL = re.compile(r"Constant(OfShape)?(_[0-9]+)?_output_[0-9]+")
"""What torch calls a value that is written in the model's code."""
_NUMBERED = re.compile(r"(?P<id>(onnx::[A-Za-z]+_|val_)?[0-9]+)(?P<suffix>_[A-Za-z]\w*)?")
"""What torch calls a weight that it has transposed or folded, with the suffix that a quantizer may have added."""

_LAYER = re.compile(r".*(Conv|MatMul|Gemm|Normalization|Attention|DequantizeLinear).*|LSTM|GRU|RNN|PRelu")
_NON_LAYER_OPERATORS = frozenset(
    {"Where", "Equal", "Less", "Greater", "Min", "Max", "Clip", "Pad", "Pow", "Range", "Resize", "Upsample", "Trilu"}
)
"""Operators whose constant operands are limits, fills and factors."""

_LINEAR = frozenset({"MatMul", "FusedMatMul", "Gemm"})

_WEIGHT_OPERANDS = {
    **dict.fromkeys(("MatMul", "FusedMatMul", "MatMulInteger", "MatMulNBits", "DynamicQuantizeMatMul"), ("weight",)),
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), ("weight", "bias")),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), ("weight_ih", "weight_hh", "bias")),
    "ConvInteger": ("weight",),
}
"""For each operator, the names of the parameters that follow its first input."""

_MIN_LOOSE_WEIGHT = 16
"""The size from which a constant that no layer takes is a weight, and not a list of scales or colour means."""
_MAX_LITERAL = 1024


class ConstantKind(Enum):
    """Whether a constant of the graph is checked as a weight."""

    WEIGHT = auto()
    FIXED_OPERAND = auto()
    """A layer takes it, so it must be finite; but it was not learned, and may well be all zeros."""
    OTHER = auto()


class ConstantUses:
    """Knows which nodes use each constant of a graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._constants = {constant.name for constant in graph.constants}
        self._users: dict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for name in dict.fromkeys(node.inputs):
                self._users[name].append(node)
        self._operators = {name: {n.op_type for n in self._users.get(name, ())} for name in self._constants}

    def kind_of(self, tensor: Tensor, constant: Constant) -> ConstantKind:
        """Classifies a constant by its dtype, its name and the operators that take it."""
        dtype = tensor.dtype
        operators = self._operators[constant.name]
        if dtype.kind == "bool" or dtype.name == "string" or (dtype.kind == "int" and dtype.bits > 16):
            return ConstantKind.OTHER
        if names_a_layer_tensor(constant.name):
            return ConstantKind.WEIGHT
        if not operators:
            return ConstantKind.WEIGHT if constant.is_initializer and tensor.count > 1 else ConstantKind.OTHER
        if operators <= _NON_LAYER_OPERATORS:
            return ConstantKind.OTHER
        in_a_layer = any(map(_LAYER.fullmatch, operators))
        if _LITERAL.search(constant.name) or not tensor.shape:
            if in_a_layer and tensor.count > _MAX_LITERAL and len(tensor.shape) > 1:
                return ConstantKind.WEIGHT
            return ConstantKind.FIXED_OPERAND if in_a_layer and dtype.kind == "float" else ConstantKind.OTHER
        return ConstantKind.WEIGHT if in_a_layer or tensor.count >= _MIN_LOOSE_WEIGHT else ConstantKind.OTHER

    def better_names(self) -> dict[str, str]:
        """Maps the exporter's numbered names to the modules' own, so that each has peers and a counterpart.

        For example, `onnx::MatMul_812` becomes `encoder.layer.0.output.dense.weight`.
        """
        stems: dict[str, str] = {}
        taken = set(self._constants)
        for number, stem in self._proposals():
            if number not in stems and stem not in taken:
                stems[number] = stem
                taken.add(stem)
        numbered = filter(None, map(_NUMBERED.fullmatch, self._constants))
        return {each.string: stems[each["id"]] + (each["suffix"] or "") for each in numbered if each["id"] in stems}

    def takes_inputs_first(self) -> dict[str, bool]:
        """For each matrix that linear layers take directly, whether they take it as [inputs, outputs]."""
        names, found = self.better_names(), {}
        for name in self._constants:
            users = self._users.get(name, ())
            layouts = {not n.transposes_b for n in users if n.op_type in _LINEAR and n.inputs[1:2] == [name]}
            if len(layouts) == 1 and self._operators[name] <= _LINEAR:
                found[names.get(name, name)] = layouts.pop()
        return found

    def aliases(self) -> dict[str, str]:
        """Maps the name of each weight that the exporter stored once, for being equal to another, to that other's."""
        names = self.better_names()
        copies = (node for node in self._graph.nodes if node.op_type == "Identity" and node.inputs and node.outputs)
        return {n.outputs[0]: names.get(n.inputs[0], n.inputs[0]) for n in copies if n.inputs[0] in self._constants}

    def _proposals(self) -> Iterator[tuple[str, str]]:
        for node in self._graph.nodes:
            for name, leaf in zip(node.inputs[1:], _WEIGHT_OPERANDS.get(node.op_type, ()), strict=False):
                numbered = name in self._constants and _NUMBERED.fullmatch(name)
                if numbered and (module := self._module_of_bias(node) or _scope(node.name)):
                    yield numbered["id"], f"{module}.{leaf}"

    def _module_of_bias(self, node: Node) -> str | None:
        """Returns the module of the bias added to this node's output. A bias is not transposed, so keeps its name."""
        adds = [user for name in node.outputs[:1] for user in self._users.get(name, ())[:1] if user.op_type == "Add"]
        biases = [name for add in adds for name in add.inputs[:2] if name in self._constants and name.endswith(".bias")]
        return biases[0].removesuffix(".bias") if biases else None


def _scope(node_name: str) -> str | None:
    """Returns the module in a node's name: `layer1.0.conv1` from `/layer1/layer1.0/conv1/Conv`."""
    parts = node_name.split("/")[1:-1] if node_name.startswith("/") else []
    return ".".join(part for part, inner in pairwise([*parts, ""]) if not inner.startswith(f"{part}.")) or None
