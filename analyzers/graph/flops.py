"""FLOPs as torch's FlopCounterMode counts them: two for each multiply-add of a product, and none for the rest."""

import re
from collections.abc import Callable, Mapping
from math import prod

from tfdebug.loaders.computation import Operator, Value
from tfdebug.loaders.tensor import Shape

_UNCOUNTED = re.compile(r".*(Attention|Rnn|MoE|Conv(?!ert)).*|If|Loop|Scan|Trilinear")
"""Operators that hold products, and have no formula here."""


class _Shapes:
    """Raises LookupError for a shape that is unknown."""

    def __init__(self, operator: Operator, values: Mapping[str, Value]) -> None:
        self.operator, self._values = operator, values

    def __getitem__(self, place: int) -> Shape:
        return self._values[self.operator.inputs[place]].shape

    def has(self, place: int) -> bool:
        return self.operator.inputs[place] in self._values

    @property
    def out(self) -> Shape:
        return self._values[self.operator.outputs[0]].shape


def _product(shapes: _Shapes, left: int = 0) -> int:
    return prod(shapes.out) * (shapes[left][-1] if shapes.has(left) else shapes[left + 1][-2:][0])


def _convolution(shapes: _Shapes, weight: int = 1) -> int:
    return prod(shapes.out) * prod(shapes[weight][1:])


def _transposed_convolution(shapes: _Shapes) -> int:
    return prod(shapes[0]) * prod(shapes[1][1:])


def _recorded_convolution(shapes: _Shapes) -> int:
    """Autograd has one name for both kinds. Only a transposed one has its inputs first, or widens its image much."""
    grows = shapes.has(0) and shapes.out[-1] >= 2 * shapes[0][-1] > 2
    return _transposed_convolution(shapes) if shapes.out[1] != shapes[1][0] or grows else _convolution(shapes)


def _attention(shapes: _Shapes) -> int:
    return (prod(shapes[0]) + prod(shapes.out)) * shapes[1][-2]


def _einsum(shapes: _Shapes) -> int:
    terms = shapes.operator.equation.replace(" ", "").partition("->")[0].split(",")
    if len(terms) > 2 or any("." in term for term in terms):
        raise LookupError("the cost depends on the order of the products, or on broadcasting")
    sizes = {letter: shapes[place][axis] for place, term in enumerate(terms) for axis, letter in enumerate(term)}
    return prod(sizes.values()) if len(terms) == 2 else 0


_MULTIPLY_ADDS: dict[str, Callable[[_Shapes], int]] = {
    r"(?!Fused).*MatMul.*|Mm|Bmm|Mv|Dot": _product,
    r"Addmm|Baddbmm|Addmv": lambda shapes: _product(shapes, left=1),
    r"(Fused)?Gemm|FusedMatMul": lambda shapes: prod(shapes[0]) * shapes.out[-1],
    r"(Fused)?Conv|ConvInteger": _convolution,
    r"QLinearConv": lambda shapes: _convolution(shapes, weight=3),
    r"ConvTranspose": _transposed_convolution,
    r"Convolution": _recorded_convolution,
    r"ScaledDotProduct.*": _attention,
    r"LSTM|GRU|RNN": lambda shapes: prod(shapes[0][:2]) * (prod(shapes[1]) + prod(shapes[2])),
    r"Einsum": _einsum,
}


def flops_of(operator: Operator, values: Mapping[str, Value]) -> int | None:
    """None if a shape or a formula is lacking."""
    for kinds, count in _MULTIPLY_ADDS.items():
        if re.fullmatch(kinds, operator.kind):
            try:
                return 2 * count(_Shapes(operator, values))
            except LookupError:
                return None
    return None if operator.is_call or _UNCOUNTED.fullmatch(operator.kind) else 0
