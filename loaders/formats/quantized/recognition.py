"""Tries each scheme on each tensor, and keeps only the readings that leave no doubt."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Struct

from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.formats.json_files import read_json_object
from tfdebug.loaders.formats.quantized import (
    awq,
    bitsandbytes,
    comfyui,
    compressed_tensors,
    fp8,
    gptq,
    mlx,
    modelopt,
    mxfp4,
    torchao,
)
from tfdebug.loaders.formats.quantized.config import quantization_config
from tfdebug.loaders.formats.quantized.parts import (
    MAX_ROW,
    MissingScaleError,
    Parts,
    UnknownLayoutError,
    Weight,
    require,
)
from tfdebug.loaders.io import fs
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Component
from tfdebug.loaders.tensors.reader import Reader

_SCHEMES = (comfyui, torchao, mlx, gptq, awq, mxfp4, fp8, modelopt, compressed_tensors, bitsandbytes)

_OLD_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Where AutoGPTQ and AutoAWQ kept their settings before transformers took them into config.json."""

ACTIVATION_PART = re.compile(
    r"(input|output|[qkv]|kv|prob)_(global_)?(scale(_ub)?|zero_point)|(.*_)?activation_scale|scale_input"
    r"|qscale_act|.*_proj_input_scale|_.*_act_(quant_(scale|zero_point)|per_tensor_scale)"
)
_SOLE_PAYLOADS = ("weight", "qweight", "weight_packed")
_KNOWN_PARTS = (
    *("scales", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_global_scale"),
    *("weight_scale_2", "pre_quant_scale", "global_scale"),
)
_QUANTIZER_WORD = re.compile(r"weight|scale|zero|offset|shift|quant")


class Reading(Struct):
    """What the schemes made of a tensor that may be a payload."""

    parts: Parts
    weight: Weight | None = None
    missing: str | None = None
    """The name of a scale that it should have."""


def read_payloads(checkpoint: Checkpoint, reader: Reader) -> Iterator[Reading]:
    """Yields a reading of each tensor that may be a payload, unless its layout is unknown."""
    tensors = {tensor.name: tensor for tensor in checkpoint.tensors}
    configs = [(component.prefix, _config_of(component)) for component in checkpoint.components]
    leaves: dict[str, list[str]] = defaultdict(list)
    for name in tensors:
        module, dot, leaf = name.rpartition(".")
        leaves[module + dot].append(leaf)
    for name, tensor in tensors.items():
        if tensor.count and (tensor.dtype.kind == "int" or tensor.dtype.bits == 8 or f"{name}." in leaves):
            config = next((each for prefix, each in configs if (checkpoint.wrapper + name).startswith(prefix)), {})
            with suppress(UnknownLayoutError):
                reading = _read(partial(Parts, tensor, tensors, config, reader, checkpoint.metadata))
                parts = reading.parts
                # A part that no scheme asked for may change what the others mean.
                require(parts.leaf not in _SOLE_PAYLOADS or not _has_unused_parts(reading, leaves[parts.module]))
                yield reading


def _read(new_parts: Callable[[], Parts]) -> Reading:
    for scheme in _SCHEMES:
        parts = new_parts()
        try:
            weight = scheme.recognise(parts)
        except MissingScaleError as error:
            return Reading(parts, missing=str(error))
        if weight is not None:
            require(weight.decoder.unit <= MAX_ROW)
            require(weight.name == parts.payload.name or weight.name not in parts.tensors)
            return Reading(parts, weight)
    return Reading(new_parts())


def _has_unused_parts(reading: Reading, leaves: list[str]) -> bool:
    """Whether the module has a tensor that is named like a quantizer's, and that no scheme asked for."""
    expected = () if reading.weight else _KNOWN_PARTS  # its scheme may have stopped before it asked for them
    return any(
        _QUANTIZER_WORD.search(leaf) and not ACTIVATION_PART.fullmatch(leaf)
        for leaf in leaves
        if leaf not in reading.parts.found and leaf not in expected and leaf not in comfyui.MARKERS
    )


def _config_of(component: Component) -> Mapping[str, Any]:
    if config := quantization_config(component):
        return config
    for name, method in _OLD_CONFIGS.items():
        if component.folder is not None and fs.is_file(path := os.path.join(component.folder, name)):
            with suppress(DamagedFileError, TfdebugError):
                return {"quant_method": method} | read_json_object(path)
    return {}
