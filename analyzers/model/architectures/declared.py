"""Finds the architecture that a config declares, and the sizes that it gives.

The architecture counts as unknown if its class is not in the table, if the config makes a choice that the table's
script did not try, such as another type of tower, or if the model brings its own code. The rules then fall back to what
any transformer needs.
"""

from msgspec import Struct

from tfdebug.analyzers.model.architectures.formulas import Sizes
from tfdebug.analyzers.model.architectures.gguf import gguf_architecture
from tfdebug.analyzers.model.architectures.table import Architecture, architecture_named, base_class_of, flat_config
from tfdebug.analyzers.model.config import ModelConfig
from tfdebug.loaders.tensors.checkpoint import Component


class Declared(Struct, frozen=True):
    """An architecture, with the sizes that one config gives it."""

    name: str
    architecture: Architecture
    sizes: Sizes


def declared_architecture(component: Component) -> Declared | str:
    """Returns what a component must be, or the reason why that is not known."""
    config = ModelConfig(component.config)
    model_type = component.config.get("model_type")
    name = config.architecture or (base_class_of(model_type) if isinstance(model_type, str) else None)
    if name is None or component.is_adapter:
        return "no config declares the architecture"
    if not component.follows_config:
        return f"these are not the files that a loader of {name} reads"
    values = flat_config(component.config)
    if config.gguf_architecture:
        if not {"block_count", "embedding_length"} <= values.keys():
            return f"the metadata of {name} gives no depth and width"
        architecture = gguf_architecture(config)
        return Declared(name, architecture, Sizes(values, architecture.fallbacks))
    if "auto_map" in component.config:
        return f"{name} uses custom code from its repository"
    found = architecture_named(name)
    if found is None or model_type is None:
        return f"tfdebug does not know the tensors of {name}; `inspect --load` asks its library"
    for key, tried in found.requires.items():
        if values.get(key) not in (None, *tried):
            return f"tfdebug does not know the tensors of {name} with this {key}; `inspect --load` asks its library"
    for key in list(values):  # a size that some blocks override is no size of the stack
        section, is_override, override = key.partition("per_layer_config.")
        if is_override:
            values[section + override.partition(".")[2]] = ""
    for key, void in found.voids.items():
        if values.get(key) is not None:
            values |= dict.fromkeys(void, "")
    if isinstance(labels := component.config.get("id2label"), dict) and labels:
        values.setdefault("num_labels", len(labels))
    return Declared(name, found, Sizes(values, found.fallbacks))
