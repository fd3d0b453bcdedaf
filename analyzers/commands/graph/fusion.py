"""Finds chains of operators that runtimes can fuse into one kernel."""

import re
from collections import Counter

from tfdebug.analyzers.commands.graph.structure import VIEW_OPERATORS, Structure

_PRODUCT = "(MatMul|Mm|Bmm) "
_ACTIVATION = "(Relu|LeakyRelu|Clip|Hardtanh|Gelu|Silu|Sigmoid|Tanh) "
_PATTERNS = {
    "attention": f"{_PRODUCT}((Mul|Div|Add|Where|MaskedFill|Cast|ToCopy) )*(Safe)?Softmax "
    f"((Mul|Cast|ToCopy) )*{_PRODUCT}",
    "layer or RMS norm": "Pow (ReduceMean|Mean) Add (Sqrt (Div|Reciprocal)|Rsqrt) ",
    "GELU": "(Div|Mul) Erf Add Mul |Pow Mul Add Mul Tanh Add Mul ",
    "convolution and batch norm": rf"Conv(olution)? \w*BatchNorm\w* ({_ACTIVATION})?",
    "product and bias": "(MatMul|Mm) Bias ",
    "layer and activation": f"(Conv|Convolution|Gemm|Addmm|MatMul|Mm) {_ACTIVATION}",
}
"""The fusable chains, as regular expressions over operator kinds that are each followed by a space."""
_MAX_CHAIN_LENGTH = 12


def count_fusable(structure: Structure) -> dict[str, int]:
    """Counts how often each fusable pattern occurs. No node is in two matches."""
    counts: Counter[str] = Counter()
    taken: set[int] = set()
    for index in sorted(structure.used):
        if structure.depths[index] and not VIEW_OPERATORS.fullmatch(structure.operators[index].kind):
            chain = _chain(structure, index)
            text = "".join(f"{_pattern_word(structure, each)} " for each in chain)
            for name, pattern in _PATTERNS.items():
                if match := re.match(pattern, text):
                    nodes = chain[: match[0].count(" ")]
                    if taken.isdisjoint(nodes):
                        counts[name] += 1
                        taken.update(nodes)
    return dict(counts)


def _chain(structure: Structure, index: int) -> list[int]:
    """Returns the nodes from this one on, for as long as only one node needs each result. Views are left out."""
    chain = [index]
    for _ in range(_MAX_CHAIN_LENGTH):
        consumers = [consumer for consumer in structure.consumers.get(index, ()) if structure.depths[consumer]]
        if len(consumers) != 1 or any(name in structure.graph.outputs for name in structure.operators[index].outputs):
            break
        index = consumers[0]
        if not VIEW_OPERATORS.fullmatch(structure.operators[index].kind):
            chain.append(index)
    return chain


def _pattern_word(structure: Structure, index: int) -> str:
    """Returns a node's word in the patterns: its kind, or `Bias` if it adds a vector that no node produces."""
    operator = structure.operators[index]
    values = structure.graph.values
    fixed = [values[name] for name in operator.inputs if name in values and name not in structure.producer]
    return "Bias" if operator.kind == "Add" and any(len(value.shape) == 1 for value in fixed) else operator.kind
