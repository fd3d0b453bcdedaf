"""The conventions of GGUF and ONNX, each with the view that applies it to a source's tensor."""

from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.analyzers.commands.compare.pairs import Convention
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.decoded import Decode, decoded_tensor
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

ROTARY = Convention("the rotary permutation", "permuted")
REGROUPED = Convention("the regrouping of heads into Q, K and V", "permuted")
TRANSPOSED = Convention("the transposition", "transposed")
PLUS_ONE = Convention("the addition of 1")
CUT = Convention("the cut to the tokenizer's size")
LEFT_OUT = Convention("left out by design")
COMPUTED = Convention("a constant of the graph")


def rotary_permuted(tensor: Tensor, head_size: int) -> Tensor:
    """Returns a view in which the two halves of each head's rows are interleaved."""
    return _with_rows_regrouped(tensor, (tensor.shape[0] // head_size, 2, head_size // 2), (0, 2, 1))


def qkv_regrouped(tensor: Tensor, heads: int) -> Tensor:
    """Returns a view of a fused QKV that goes head by head, with all queries first, then the keys, then the values."""
    return _with_rows_regrouped(tensor, (heads, 3, tensor.shape[0] // heads // 3), (1, 0, 2))


def _with_rows_regrouped(tensor: Tensor, grid: tuple[int, int, int], axes: tuple[int, int, int]) -> Tensor:
    split = views.reshaped(tensor, (*grid, tensor.count // tensor.shape[0]))
    return views.reshaped(views.transposed(split, (*axes, 3)), tensor.shape)


class _PlusOne(Struct, frozen=True):
    """A `Decoder` that adds 1 in float32, as llama.cpp's converter does."""

    stored: Tensor

    @property
    def unit(self) -> int:
        return 1

    def open(self, reader: Reader) -> Decode:
        def decode(start: int, stop: int) -> NDArray[Any]:
            return reader.values(self.stored, start, stop).astype(np.float32) + np.float32(1)

        return decode


def plus_one(tensor: Tensor) -> Tensor:
    return decoded_tensor(tensor.name, tensor.shape, _PlusOne(tensor), tensor.path, tensor.quantization)
