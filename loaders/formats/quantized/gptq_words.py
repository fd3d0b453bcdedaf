"""Presents GPTQ's packed words as plain runs of codes, where they are stored in another way."""

from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.loaders.formats.quantized.matrices import read_rows
from tfdebug.loaders.tensors.decoded import Decode, decoded_tensor
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

PLANES = {3: (2, 1), 5: (4, 1), 6: (4, 2), 7: (4, 2, 1)}
"""How `gptq_p` splits a code's bits, lowest first. Of 32 codes it stores one plane after another."""


class _Words(Struct, frozen=True):
    """A `Decoder` whose unit is a row of words."""

    stored: Tensor
    added: int = 0
    planes: tuple[int, ...] = ()

    @property
    def unit(self) -> int:
        return self.stored.shape[1]

    def open(self, reader: Reader) -> Decode:
        starts = np.cumsum([0, *self.planes]) * 32
        by_plane = [np.arange(32 * width).reshape(32, width) + starts[at] for at, width in enumerate(self.planes)]

        def decode(start: int, stop: int) -> NDArray[Any]:
            stored = read_rows(reader, self.stored, self.unit, start, stop)
            words = stored.view(f"u{stored.itemsize}") + self.added
            if by_plane:
                order = np.hstack(by_plane).ravel()
                bits = np.unpackbits(words.view(np.uint8), bitorder="little").reshape(-1, len(order))
                words = np.packbits(bits.take(order, axis=1), bitorder="little")
            return np.asarray(words).view(stored.dtype)

        return decode


def with_planes_joined(words: Tensor, bits: int) -> Tensor:
    """Returns rows of `gptq_p` as rows in which each code's bits lie together."""
    return decoded_tensor(words.name, words.shape, _Words(words, planes=PLANES[bits]), words.path, None, words.dtype)


def with_added(words: Tensor, added: int) -> Tensor:
    """Returns the words, each with a number added."""
    return decoded_tensor(words.name, words.shape, _Words(words, added), words.path, None, words.dtype)
