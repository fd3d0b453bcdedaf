"""A computation graph, from an ONNX model or from the recorder."""

from collections.abc import Sequence
from math import prod

from msgspec import Struct, field

from tfdebug.loaders.tensors.checkpoint import StoredFile
from tfdebug.loaders.tensors.tensor import Shape


class Value(Struct, frozen=True, gc=False):
    """The shape and element size of a tensor in a graph."""

    shape: Shape
    bits: int

    @property
    def count(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * self.bits // 8


class Operator(Struct, eq=False):
    """One node of a graph."""

    name: str
    kind: str
    inputs: list[str]
    """The names of its inputs. An empty name stands for an input that is left out, or that was not recorded."""
    outputs: list[str]
    equation: str = ""
    """The equation, if it is an Einsum."""
    captured: Sequence[str] = ()
    """The names that its subgraphs read, whether from inside or from outside."""
    is_call: bool = False
    """Whether it calls one of the model's own functions, which are not expanded."""


class ComputationGraph(Struct, kw_only=True):
    file: StoredFile
    operators: list[Operator] = field(default_factory=list)
    values: dict[str, Value] = field(default_factory=dict)
    """The values whose shape is known, by name."""
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)
    no_shapes: str = ""
    """Why shapes may be missing, and how to get them."""
