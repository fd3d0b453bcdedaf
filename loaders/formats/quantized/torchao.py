"""torchao: tensor subclasses in a pickle, or their parts in safetensors, where the metadata describes each.

There, `fc.weight` is stored as `fc._weight_qdata`, `fc._weight_scale` and so on.
"""

from collections.abc import Mapping
from contextlib import suppress
from math import prod
from typing import Any

import msgspec
from msgspec import Struct, field, structs

from tfdebug.loaders.formats.quantized.affine import Affine, affine_of
from tfdebug.loaders.formats.quantized.config import TORCHAO
from tfdebug.loaders.formats.quantized.parts import (
    MAX_ROW,
    Parts,
    UnknownLayoutError,
    Weight,
    require,
    stated_for,
    with_input_factor,
)
from tfdebug.loaders.formats.quantized.torchao_layouts import LAYOUTS, Data, Settings
from tfdebug.loaders.tensors.decoded import decoded_tensor
from tfdebug.loaders.tensors.nested import Tree
from tfdebug.loaders.tensors.tensor import Shape, Tensor

_OLD_NAMES = {"int_data": "qdata", "float8_data": "qdata"}
_FLOAT_ZERO_POINTS = {"args": [2]}
"""`ZeroPointDomain.FLOAT` as a pickle gives it. Such zero points are added to the scaled codes."""


class _Entry(Struct):
    """What the metadata says of one weight."""

    kind: str = field(name="_type")
    attributes: dict[str, Any] = field(name="_data")
    parts: list[str] = field(name="_tensor_data_names", default_factory=list)


def recognise(parts: Parts) -> Weight | None:
    if not (parts.leaf.startswith("_") and parts.leaf.endswith("_qdata")):
        return None
    start = parts.leaf.removesuffix("qdata")
    name = parts.module + start[1:-1]
    try:
        entry = msgspec.json.decode(stated_for(name, parts.metadata) or "", type=_Entry)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise UnknownLayoutError from error
    require(entry.kind in LAYOUTS)
    data = {each: parts.scale(start + each) for each in ("qdata", "scale", *entry.parts) if not _is_for_inputs(each)}
    settings = {key: each.get("_data") if isinstance(each, dict) else each for key, each in entry.attributes.items()}
    return _weight(name, entry.kind, data, settings)


def from_subclass(class_name: str, outer: Tensor, attributes: dict[str, Tree]) -> Tensor:
    """Describes a pickled tensor subclass of torchao. `outer` has its shape, and is returned if it is not decoded."""
    kind = class_name.rpartition(".")[2]
    data = {
        _OLD_NAMES.get(key, key): structs.replace(each, name=f"{kind}.{key}")
        for key, each in attributes.items()
        if isinstance(each, Tensor)
    }
    if reason := next((each.unreadable for each in data.values() if each.unreadable), None):
        return structs.replace(outer, unreadable=reason)
    with suppress(UnknownLayoutError):
        if kind == "LinearActivationQuantizedTensor":  # only its inputs are quantized by this class
            inner = data.get("original_weight_tensor", outer)
            return structs.replace(inner, name="") if inner.shape == outer.shape else outer
        if kind == "AffineQuantizedTensor":
            weight = _from_implementation(data.get("tensor_impl", outer), attributes)
        else:
            weight = _weight("", kind, data, attributes)
        require(weight.shape == outer.shape and 0 < weight.decoder.unit <= MAX_ROW)
        return decoded_tensor("", weight.shape, weight.decoder, outer.path, weight.encoding)
    return outer


def _is_for_inputs(part: str) -> bool:
    return part.startswith("act_") and part != "act_pre_scale"


def _weight(name: str, kind: str, data: Data, attributes: Mapping[str, Any]) -> Weight:
    require(all(each.boxes for each in data.values()))
    try:
        stated = {key: attributes[key] for key in Settings.__struct_fields__ if key in attributes}
        encoding, decoder = LAYOUTS[kind](data, msgspec.convert(stated, Settings))
    except (KeyError, msgspec.ValidationError) as error:
        raise UnknownLayoutError from error
    shape = (*data["qdata"].shape[:-1], decoder.unit)
    return Weight(name, shape, TORCHAO + encoding, with_input_factor(decoder, data.get("act_pre_scale")))


def _from_implementation(inner: Tensor, attributes: Mapping[str, Any]) -> Weight:
    """Completes the weight within an `AffineQuantizedTensor`, the class that older versions had for every scheme.

    The inner class was decoded by its shapes alone, and the outer one has the settings.
    """
    decoder, encoding = affine_of(inner), inner.encoding
    if decoder is None or encoding is None or attributes.get("zero_point_domain") == _FLOAT_ZERO_POINTS:
        raise UnknownLayoutError
    require(attributes.get("block_size") == _block_of(decoder, inner.shape))
    low, high = attributes.get("quant_min"), attributes.get("quant_max")
    if decoder.levels and type(low) is type(high) is int and -128 <= low < high <= 127:
        decoder = structs.replace(decoder, levels=tuple(range(low, high + 1)))
        encoding = f"{TORCHAO}int{(high - low).bit_length()}"
    return Weight("", inner.shape, encoding, decoder)


def _block_of(decoder: Affine, shape: Shape) -> list[int]:
    tiling = decoder.tiling
    if tiling.height * tiling.width == prod(shape):
        return list(shape)
    return [*(1 for _ in shape[:-2]), tiling.height, tiling.width]
