"""Finds the quantized weights whose codes were wiped. In many schemes a code of 0 does not decode to zero."""

from tfdebug.analyzers.common.measured_model import MeasuredModel
from tfdebug.analyzers.compute.measure.scan import measure
from tfdebug.analyzers.model.roles import MATRICES
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.tensors.views import window

_CORNER = 2
"""How many stored elements are read along each axis, to clear a weight without reading it again."""


def with_wiped_codes(model: MeasuredModel) -> list[int]:
    """Returns the weights whose codes are all zero bytes, so that their values vary only as their scales do."""
    suspects = model.where(model.stats["min"] < model.stats["max"], *MATRICES)
    if not (suspects := [index for index in suspects if model.tensors[index].quantization]):
        return []
    from tfdebug.loaders.formats.quantized.affine import affine_of

    decoders = ((index, affine_of(model.tensors[index])) for index in suspects)
    codes = {index: decoder.codes.tensor for index, decoder in decoders if decoder and decoder.may_shift_zero}
    corners = {index: window(each, tuple(min(size, _CORNER) for size in each.shape)) for index, each in codes.items()}
    return _all_zero(model, {index: codes[index] for index in _all_zero(model, corners)})


def _all_zero(model: MeasuredModel, tensors: dict[int, Tensor]) -> list[int]:
    found = measure(list(tensors.values()), model.pool)
    is_zero = found.measured & (found.stats["zeros"] == found.stats["count"])
    return [index for index, holds in zip(tensors, is_zero, strict=True) if holds]
