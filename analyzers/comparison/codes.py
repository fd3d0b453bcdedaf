"""Keeps quantized codes that are not decoded from being measured against real weights."""

from collections.abc import Sequence
from itertools import compress

from msgspec import structs

from tfdebug.analyzers.comparison.pairs import Pair, Side
from tfdebug.analyzers.roles import Role

_NOT_DECODED = "its quantized codes are not decoded"


def set_aside_codes(sides: tuple[Side, Side], pairs: Sequence[Pair]) -> None:
    """Between two models that are quantized alike, the codes are compared as they are stored."""
    in_a, in_b = map(_names_of_codes, sides)
    if not (in_a or in_b) or any(pair.a and pair.b and pair.a.name in in_a and pair.b.name in in_b for pair in pairs):
        return
    for pair in pairs:
        if pair.a and pair.a.name in in_a:
            pair.a, pair.undecoded = structs.replace(pair.a, unreadable=_NOT_DECODED), "A"
        elif pair.b and pair.b.name in in_b:
            pair.b, pair.undecoded = structs.replace(pair.b, unreadable=_NOT_DECODED), "B"


def _names_of_codes(side: Side) -> set[str]:
    """A vector with this role is a zero point or a note, which a model in training may hold too."""
    tensors = compress(side.anatomy.tensors, side.anatomy.having(Role.QUANTIZED).tolist())
    return {tensor.name for tensor in tensors if len(tensor.shape) > 1}
