"""Gives the state of bitsandbytes' optimizers torch's names, and decodes what is in 8 bits."""

from typing import Any

import numpy as np
from msgspec import Struct, structs

from tfdebug.loaders.tensors.decoded import Decode, decoded_tensor
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

_NESTED = "__bnb_optimizer_quant_state__"
_BLOCK_SIZES = (256, 2048)
"""Today's, and that of earlier versions."""


def is_bitsandbytes(own: dict[str, Any]) -> bool:
    return _NESTED in own or "state1" in own


def in_torch_names(own: dict[str, Any]) -> dict[str, Any]:
    """Returns one parameter's state with `exp_avg` and `exp_avg_sq` for its two tensors, whatever the algorithm."""
    own = dict(own)
    if isinstance(own.get(_NESTED), dict):
        own |= own.pop(_NESTED)
    for number, name in ((1, "exp_avg"), (2, "exp_avg_sq")):
        if isinstance(stored := own.pop(f"state{number}", None), Tensor):
            table, scales = own.pop(f"qmap{number}", None), own.pop(f"absmax{number}", None)
            own[name] = _decoded(stored, table, scales) if stored.dtype.name == "uint8" else stored
    return own


def _decoded(codes: Tensor, table: object, scales: object) -> Tensor:
    if (
        isinstance(table, Tensor)
        and isinstance(scales, Tensor)
        and table.count == 256
        and not (codes.unreadable or table.unreadable or scales.unreadable)
    ):
        stacked = scales.shape[0] if len(scales.shape) == 2 else 1  # AdEMAMix stacks two moments
        length = codes.count // max(stacked, 1)
        for block in _BLOCK_SIZES:
            if scales.count == stacked * -(-length // block) and length * stacked == codes.count > 0:
                return decoded_tensor(
                    "", codes.shape, _Blocks(codes, table, scales, block, length), codes.path, "8-bit"
                )
    return structs.replace(codes, boxes=(), unreadable="8-bit state in a layout that is not decoded")


class _Blocks(Struct, frozen=True):
    """Decodes 8-bit state: each byte picks from a table, scaled by its block's largest magnitude."""

    codes: Tensor
    table: Tensor
    scales: Tensor
    block: int
    length: int
    """The elements of one moment. The blocks start afresh with each."""
    unit: int = 1

    def open(self, reader: Reader) -> Decode:
        table = reader.values(self.table, 0, self.table.count)
        blocks = -(-self.length // self.block)

        def decode(start: int, stop: int) -> Any:
            values = table[reader.read(self.codes, start, stop)]
            for moment in range(start // self.length, -(-stop // self.length)):
                base = moment * self.length
                first, last = max(start - base, 0), min(stop - base, self.length)
                at = moment * blocks
                scales = reader.values(self.scales, at + first // self.block, at - (-last // self.block))
                spread = np.repeat(scales, self.block)[first % self.block :][: last - first]
                values[base + first - start : base + last - start] *= spread
            return values

        return decode
