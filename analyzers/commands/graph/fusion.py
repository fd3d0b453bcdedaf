"""Chains of operators that runtimes have one kernel for."""

import re
from collections import Counter

from tfdebug.analyzers.commands.graph.structure import VIEWS, Structure

_PRODUCT, _ACTIVATION = "(MatMul|Mm|Bmm) ", "(Relu|LeakyRelu|Clip|Hardtanh|Gelu|Silu|Sigmoid|Tanh) "
_PATTERNS = {
    "attention": f"{_PRODUCT}((Mul|Div|Add|Where|MaskedFill|Cast|ToCopy) )*(Safe)?Softmax "
    f"((Mul|Cast|ToCopy) )*{_PRODUCT}",
    "layer or RMS norm": "Pow (ReduceMean|Mean) Add (Sqrt (Div|Reciprocal)|Rsqrt) ",
    "GELU": "(Div|Mul) Erf Add Mul |Pow Mul Add Mul Tanh Add Mul ",
    "convolution and batch norm": rf"Conv(olution)? \w*BatchNorm\w* ({_ACTIVATION})?",
    "product and bias": "(MatMul|Mm) Bias ",
    "layer and activation": f"(Conv|Convolution|Gemm|Addmm|MatMul|Mm) {_ACTIVATION}",
}
_LONGEST_CHAIN = 12


def count_fusable(structure: Structure) -> dict[str, int]:
    """How often each pattern occurs. No node is in two matches."""
    found, taken = Counter[str](), set[int]()
    for place in sorted(structure.used):
        if structure.depths[place] and not VIEWS.fullmatch(structure.operators[place].kind):
            chain = _chain(structure, place)
            text = "".join(f"{_word(structure, each)} " for each in chain)
            for name, pattern in _PATTERNS.items():
                if (match := re.match(pattern, text)) and taken.isdisjoint(own := chain[: match[0].count(" ")]):
                    found[name] += 1
                    taken.update(own)
    return dict(found)


def _chain(structure: Structure, place: int) -> list[int]:
    """Goes on while only one node needs the result. Views are passed over."""
    chain = [place]
    for _ in range(_LONGEST_CHAIN):
        users = [user for user in structure.users.get(place, ()) if structure.depths[user]]
        if len(users) != 1 or any(name in structure.graph.outputs for name in structure.operators[place].outputs):
            break
        place = users[0]
        chain += [] if VIEWS.fullmatch(structure.operators[place].kind) else [place]
    return chain


def _word(structure: Structure, place: int) -> str:
    operator, values = structure.operators[place], structure.graph.values
    fixed = [values[name] for name in operator.inputs if name in values and name not in structure.maker]
    return "Bias" if operator.kind == "Add" and any(len(value.shape) == 1 for value in fixed) else operator.kind
