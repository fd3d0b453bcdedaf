"""Counts FLOPs as torch's FlopCounterMode does: two for each multiply-add of a product, and none for the rest."""

import re
from collections.abc import Callable, Mapping
from math import prod

from tfdebug.loaders.tensors.graph import Operator, Value
from tfdebug.loaders.tensors.tensor import Shape

_WITHOUT_FORMULA = re.compile(
    r".*(Attention|Attn|Rnn|LSTM|MoE|Gemm|Conv(?!ert)).*|.*([a-z]mm|Mm)|If|Loop|Scan|Trilinear|Einsum"
    r"|(?!.*Backward).*(Function|Func|Fn)"
)
"""Matches operators that have no formula here but may hold products, such as compiled or checkpointed functions."""


class _Shapes:
    """The shapes of an operator's inputs, by index, and of its output. Raises LookupError for one that is unknown."""

    def __init__(self, operator: Operator, values: Mapping[str, Value]) -> None:
        self.operator, self._values = operator, values

    def __getitem__(self, index: int) -> Shape:
        return self._values[self.operator.inputs[index]].shape

    def has(self, index: int) -> bool:
        return self.operator.inputs[index] in self._values

    @property
    def out(self) -> Shape:
        return self._values[self.operator.outputs[0]].shape


def _product(shapes: _Shapes, left: int = 0) -> int:
    """Counts the multiply-adds of a matrix product whose left operand is the input at index `left`."""
    inner_size = shapes[left][-1] if shapes.has(left) else shapes[left + 1][-2:][0]
    return prod(shapes.out) * inner_size


def _convolution(shapes: _Shapes, weight: int = 1) -> int:
    return prod(shapes.out) * prod(shapes[weight][1:])


def _transposed_convolution(shapes: _Shapes) -> int:
    return prod(shapes[0]) * prod(shapes[1][1:])


def _recorded_convolution(shapes: _Shapes) -> int:
    """Counts the multiply-adds of autograd's `Convolution`, which may be plain or transposed.

    Only a transposed one has the input channels first in its weight, or grows its input by a kernel's width.
    """
    grows = shapes.has(0) and shapes.out[-1] - shapes[0][-1] >= shapes[1][-1]
    is_transposed = shapes.out[1] != shapes[1][0] or grows
    return _transposed_convolution(shapes) if is_transposed else _convolution(shapes)


def _attention(shapes: _Shapes) -> int:
    return (prod(shapes[0]) + prod(shapes.out)) * shapes[1][-2]


def _einsum(shapes: _Shapes) -> int:
    terms = shapes.operator.equation.replace(" ", "").partition("->")[0].split(",")
    sizes = {letter: shapes[index][axis] for index, term in enumerate(terms) for axis, letter in enumerate(term)}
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
"""The formula for the operators whose kind matches each pattern."""


def formula_of(operator: Operator) -> Callable[[_Shapes], int] | None:
    """Returns the function that counts an operator's multiply-adds, or None if there is none.

    An Einsum has none if it takes three operands or an ellipsis, since its cost then depends on their order or on
    broadcasting.
    """
    if operator.is_call or "." in operator.equation or operator.equation.count(",") > 1:
        return None
    return next((count for kinds, count in _MULTIPLY_ADDS.items() if re.fullmatch(kinds, operator.kind)), None)


def flops_of(operator: Operator, values: Mapping[str, Value]) -> int | None:
    """Returns an operator's FLOPs, or None if a shape or a formula is lacking."""
    multiply_adds = formula_of(operator)
    if multiply_adds is None:
        return None if operator.is_call or _WITHOUT_FORMULA.fullmatch(operator.kind) else 0
    try:
        return 2 * multiply_adds(_Shapes(operator, values))
    except LookupError:
        return None
