"""Finds the architecture that a config declares, and the sizes that it gives."""

from tfdebug.analyzers.model.architectures.formulas import Sizes
from tfdebug.analyzers.model.architectures.gguf import gguf_architecture
from tfdebug.analyzers.model.architectures.table import Architecture, architecture_named, flat_config
from tfdebug.analyzers.model.config import ModelConfig
from tfdebug.loaders.tensors.checkpoint import Component


def declared_architecture(component: Component) -> tuple[Architecture, Sizes] | str:
    """Returns the architecture and the sizes that a component must have, or the reason why they are not known."""
    config = ModelConfig(component.config)
    name = config.architecture
    if name is None or component.is_adapter:
        return "no config declares the architecture"
    if not component.follows_config:
        return f"these are not the files that a loader of {name} reads"
    values = flat_config(component.config)
    if config.gguf_architecture:
        if not {"block_count", "embedding_length"} <= values.keys():
            return f"the metadata of {name} gives no depth and width"
        architecture = gguf_architecture(config)
        return architecture, Sizes(values, architecture.fallbacks)
    if "auto_map" in component.config:
        return f"{name} comes with code of its own"
    found = architecture_named(name)
    if found is None or "model_type" not in values:
        return f"the tensors of {name} are not known; --load asks its library"
    for key, tried in found.requires.items():
        if values.get(key) not in (None, *tried):
            return f"the tensors of {name} are not known for its {key}; --load asks its library"
    for key in list(values):  # a size that some blocks override is no size of the stack
        section, is_override, override = key.partition("per_layer_config.")
        if is_override:
            values[section + override.partition(".")[2]] = ""
    return found, Sizes(values, found.fallbacks)
