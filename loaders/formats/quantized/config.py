"""Tells whether a checkpoint may be quantized. Only this module is imported for one that is not."""

from collections.abc import Mapping
from typing import Any

from tfdebug.loaders.tensors.checkpoint import Checkpoint, Component

_QUANTIZED_NAME_ENDINGS = (
    *("qweight", "weight_packed", "blocks", "SCB", ".absmax", "bitsandbytes__nf4", "bitsandbytes__fp4"),
    *("weight_scale", "_scale_inv", "scale_weight", "qscale_weight", ".scales", ".biases", "_qdata", "comfy_quant"),
)
_SETTINGS_KEYS = ("quantization_config", "compression_config")

TORCHAO = "torchao-"
"""The start of the encoding of each weight that torchao quantized."""


def quantization_config(component: Component) -> dict[str, Any]:
    """Returns a model's quantization settings, which are empty unless its config says that it is quantized."""
    mlx = component.config.get("quantization")  # MLX reads this first, and may leave its source's settings beside it
    if isinstance(mlx, dict) and mlx.keys() >= {"bits", "group_size"}:
        return mlx
    for config in (component.config, component.config.get("text_config")):
        for key in _SETTINGS_KEYS:
            if isinstance(config, dict) and isinstance(found := config.get(key), dict):
                return found
    return {}


def quantization_keys(component: Component) -> list[str]:
    """Returns the dotted keys under which a config holds quantization settings."""
    sections = {"": component.config, "text_config.": component.config.get("text_config")}
    return [
        prefix + key
        for prefix, config in sections.items()
        for key in ("quantization", *_SETTINGS_KEYS)
        if isinstance(config, dict) and isinstance(config.get(key), dict)
    ]


def without_quantization(metadata: Mapping[str, str]) -> dict[str, str]:
    """Returns safetensors metadata without the entries by which ComfyUI and torchao take the file to be quantized."""
    return {
        key: text
        for key, text in metadata.items()
        if key not in ("_quantization_metadata", "tensor_names") and not text.startswith('{"_type"')
    }


def may_be_quantized(checkpoint: Checkpoint) -> bool:
    """Whether a config or a tensor suggests a quantization scheme."""
    return any(map(quantization_config, checkpoint.components)) or any(
        tensor.name.endswith(_QUANTIZED_NAME_ENDINGS) or (tensor.encoding and tensor.encoding.startswith(TORCHAO))
        for tensor in checkpoint.tensors
    )


def has_static_activations(component: Component) -> bool:
    """Whether the config says that activations are quantized with stored scales, and not with each batch's own."""
    settings = quantization_config(component)
    groups = settings.get("config_groups")
    groups = groups.values() if isinstance(groups, dict) else ()
    inputs = [each.get("input_activations") for each in groups if isinstance(each, dict)]
    is_static = any(isinstance(each, dict) and each.get("dynamic") is not True for each in inputs)
    return is_static or settings.get("activation_scheme") == "static"
