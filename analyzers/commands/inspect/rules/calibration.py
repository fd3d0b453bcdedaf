"""The rule on the scales by which a quantized model's activations are rounded."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress

from tfdebug.analyzers.common.measured_model import MeasuredModel, needs_values
from tfdebug.analyzers.core.rule import Hit, Skip, rule
from tfdebug.loaders.formats.quantized.config import has_static_activations
from tfdebug.loaders.io.sources import UnreadableDataError

_INPUT_SCALE = re.compile(r"(input_(global_)?scale|activation_scale|scale_input|(?<!_fake_quantizer\.)qscale_act)$")
"""Mistral's `qscale_act` is the key-value cache's where it lies under a `fake_quantizer`."""
_MAX_VALUES = 4096
"""A scale has one value, or one for each expert. A longer tensor of this name is something else."""


@rule("warning")
def uncalibrated_scale(model: MeasuredModel) -> Iterator[Hit | Skip]:
    """Some layers' activation scales are still exactly 1, the value that a quantizer starts from.

    Calibration sets each scale from the activations that it sees, so it never reached these layers. That is common for
    experts to which no sample was routed. Their inputs will be clipped or rounded away. If every scale is 1, that is
    reported only when the config says that the scales are static. Scales that are all powers of two are not reported,
    and nor are those of the key-value cache, where 1 is a usual choice.

    Remedy: calibrate again with more varied samples, or quantize the activations dynamically.
    """
    scales = [
        tensor
        for tensor in (*model.tensors, *model.checkpoint.other_tensors)
        if "scale" in tensor.name[-12:] and _INPUT_SCALE.search(tensor.name)
        if tensor.dtype.kind == "float" and 0 < tensor.count <= _MAX_VALUES and not tensor.unreadable
    ]
    if not scales:
        return
    if reason := needs_values(model):
        yield Skip(reason)
        return
    from tfdebug.loaders.tensors.extents import expecting_all_of  # imports the remote stores

    values: dict[str, list[float]] = {}
    with expecting_all_of(scales):
        for tensor in scales:
            with suppress(UnreadableDataError):  # `bad-scale` reports it
                values[tensor.name] = model.reader.values(tensor, 0, tensor.count).tolist()
    others = {value for each in values.values() for value in each} - {1.0}
    are_calibrated = any(math.frexp(value)[0] != 0.5 for value in others)
    is_static = any(map(has_static_activations, model.anatomy.components))
    ones = [tensor for tensor in scales if 1.0 in values.get(tensor.name, ())]
    if ones and (are_calibrated or (is_static and not others)):
        yield Hit(
            message=f"{len(ones):,} of {len(scales):,} activation scales are still exactly 1, such as {ones[0].name}.",
            advice="Calibration never reached these layers. Calibrate again with more varied samples or with every "
            "expert active, or quantize the activations dynamically.",
            tensors=[tensor.name for tensor in ones],
            files=list(dict.fromkeys(tensor.path for tensor in ones)) if model.checkpoint.files else [],
            evidence={"uncalibrated": len(ones), "scales": len(scales)},
        )
