"""GPTQ: `qweight` [in × bits / 32, out], `qzeros` [groups, out × bits / 32], `scales` [groups, out] and `g_idx`.

Without a config, asymmetric 8-bit `gptq_v2` is read as version 1, and asymmetric 3-bit `gptq_p` as not planar. 64-bit
words are not read, and nor are embeddings that are planar or in activation order.
"""

import re

import numpy as np
from msgspec import structs

from tfdebug.loaders.formats.quantized.affine import Affine, Tiling
from tfdebug.loaders.formats.quantized.gptq_words import PLANES, with_added, with_planes_joined
from tfdebug.loaders.formats.quantized.matrices import Levels, PackedAcross, PackedDown, integers
from tfdebug.loaders.formats.quantized.parts import (
    MAX_ROW,
    Parts,
    UnknownLayoutError,
    Weight,
    require,
    scale_matrix,
    tiling_of,
)
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.tensors.views import transposed, window

_WORDS = ("int32", "int16", "int8")
_EMBEDDING = re.compile(r"(^|[./])(embed_tokens(_per_layer)?|embed_in|wte|(word_|tok_)?embeddings?)\.$")
"""Matches the modules that are tables of tokens. GPTQModel packs one as a layer that takes the tokens as inputs."""

_MIN_GROUP_SIZE = 16
"""The smallest group without `g_idx`. Smaller ones mean that the shapes of another layout fit by chance."""

_SAMPLED_CODES = 2**16
_OFF_CENTRE = 0.25
"""The mean, in steps of the code, from which weights are off centre. A sample's mean strays by a few hundredths."""


def recognise(parts: Parts) -> Weight | None:
    codes = parts.payload
    if parts.leaf != "qweight" or not parts.allows("gptq") or parts.find("qzeros") is None:
        return None
    zeros, scales, column_groups = parts.scale("qzeros"), parts.scale("scales"), parts.find("g_idx")
    require(all(len(each.shape) == 2 and each.count for each in (codes, zeros, scales)))
    groups, outputs = scales.shape
    if codes.shape[1] != outputs:
        return None
    require(codes.dtype == zeros.dtype and codes.dtype.name in _WORDS and zeros.shape[0] == groups)
    bits, inputs = _bits_and_inputs(parts, zeros, column_groups)
    rows, version = transposed(codes), _stated_version(parts) or _evident_version(parts, zeros, bits)
    if is_planar := bits in PLANES and (bits > 4 or version == "gptq_p"):
        require(codes.dtype.bits == 32 and inputs % 32 == outputs % 32 == 0)
        rows, zeros = with_planes_joined(rows, bits), with_planes_joined(zeros, bits)
    decoder = Affine(
        _tiling(parts, (outputs, inputs), groups, column_groups),
        PackedAcross(rows, inputs, integers(bits)),
        scale_matrix(transposed(scales), groups),
        PackedDown(transposed(zeros), integers(bits)),
    )
    is_first_version = version == "gptq" if version else bits not in (5, 6, 7) and not _is_centred(parts, decoder, bits)
    levels, added = _first_version(bits, zeros.dtype.bits) if is_first_version else (integers(bits), 0)
    if _EMBEDDING.search(parts.module):  # whose rows are the inputs
        decoder = Affine(
            Tiling((inputs, outputs), _rows_in_a_group(parts, decoder.tiling), 1),
            PackedDown(codes, integers(bits)),
            scale_matrix(scales, outputs),
            PackedAcross(with_added(zeros, added), outputs, levels),
        )
        require(decoder.tiling.tiles_down == groups and not is_planar)
    else:
        decoder = structs.replace(decoder, zero_points=PackedDown(transposed(zeros), levels, added=added))
    return Weight(parts.module + "weight", decoder.tiling.shape, f"gptq-int{bits}", decoder)


def _bits_and_inputs(parts: Parts, zeros: Tensor, column_groups: Tensor | None) -> tuple[int, int]:
    """Returns the one width of a code that fits the shapes, and the number of inputs. A last word may be padded."""
    (words, outputs), word_bits = parts.payload.shape, zeros.dtype.bits
    fitting = {}
    for bits in range(2, 9):
        inputs = column_groups.count if column_groups else words * word_bits // bits
        if (-(-inputs * bits // word_bits), -(-outputs * bits // word_bits)) == (words, zeros.shape[1]):
            fitting[bits] = inputs
    if len(fitting) > 1:
        fitting = {bits: inputs for bits, inputs in fitting.items() if bits == parts.config.get("bits")}
    require(len(fitting) == 1)
    ((bits, inputs),) = fitting.items()
    require(word_bits % bits == 0 or (word_bits == 32 and inputs % 32 == 0))
    return bits, inputs


def _tiling(parts: Parts, shape: tuple[int, int], groups: int, column_groups: Tensor | None) -> Tiling:
    if column_groups is None:
        size = parts.config.get("group_size")
        tiling = tiling_of(shape, (shape[0], groups), [[1, size]] if size else [])
        require(groups == 1 or (tiling.width >= _MIN_GROUP_SIZE and not parts.config.get("desc_act")))
        return tiling
    tiling = Tiling(shape, 1, -(-shape[1] // groups), column_groups)
    require(column_groups.dtype.name in ("int32", "int64") and column_groups.shape == shape[1:])
    require(tiling.tiles_across == groups)
    return tiling


def _rows_in_a_group(parts: Parts, tiling: Tiling) -> int:
    """Returns the size of an embedding's groups, which have to be in order."""
    if (stated := tiling.column_groups) is None:
        return tiling.width
    require(not stated.unreadable and stated.count <= MAX_ROW)
    try:
        groups = parts.reader.read(stated, 0, stated.count)
    except UnreadableDataError as error:
        raise UnknownLayoutError from error
    size = int(np.count_nonzero(groups == 0))
    require(size and np.array_equal(groups, np.arange(len(groups)) // size))
    return size


def _stated_version(parts: Parts) -> str | None:
    """Returns the version of the format by the config. Writers default to the first, `gptq`."""
    if not parts.config:
        return None
    version = str(parts.config.get("checkpoint_format") or parts.config.get("format") or "gptq").lower()
    require(version in ("gptq", "gptq_v2", "gptq_p"))
    return version


def _evident_version(parts: Parts, zeros: Tensor, bits: int) -> str | None:
    """Returns the version that symmetric zero points show, or None if they are not symmetric."""
    first = parts.read(window(zeros, (1, min(zeros.shape[1], 16 * bits))))
    length = min(8 * first.nbytes, parts.payload.shape[1] * bits)
    middle = sum(1 << (place + bits - 1) for place in range(0, length, bits))
    if (int.from_bytes(first.tobytes(), "little") - middle) % (1 << length) == 0:
        return "gptq_v2"
    if bits == 3 and first[:3].tolist() == [0, 0, -1]:  # the low plane of 32 fours, and their high one
        return "gptq_p"
    return "gptq" if len(first) > 1 and len(set(first.tolist())) == 1 else None


def _is_centred(parts: Parts, decoder: Affine, bits: int) -> bool:
    """Whether a sample of the weights is centred on zero.

    The wrong version puts them all a step off. In 8 bits a step is too fine to tell.
    """
    if bits > 4 or any(part.unreadable for part in parts.found.values()) or decoder.unit > _SAMPLED_CODES:
        return False
    try:
        steps = decoder.unscaled(parts.reader, 0, min(decoder.tiling.rows, _SAMPLED_CODES // decoder.unit))
    except UnreadableDataError:  # measuring the weight meets it again, and reports it
        return False
    return bool(abs(steps.mean()) < _OFF_CENTRE)


def _first_version(bits: int, word_bits: int) -> tuple[Levels, int]:
    """Returns the levels of the first version's zero points, and what to add to each word.

    It stores each less one. GPTQModel subtracts by the word where it can, so a 0 borrows from its neighbour.
    """
    if word_bits % bits:
        return (*integers(bits)[1:], 0), 0
    return integers(bits), (2**word_bits - 1) // (2**bits - 1)
