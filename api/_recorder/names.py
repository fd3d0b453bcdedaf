"""The names that a model has without its wrappers, which are those of its checkpoints."""

from typing import Any

from tfdebug.loaders.tensors.torch_modules import unwrapped_paths


def modules_of(model: Any) -> dict[str, Any]:
    """Returns the model's modules by name. The model itself is "", and a wrapped module takes its wrapper's name."""
    paths = unwrapped_paths(model)
    return {paths[path]: module for path, module in model.named_modules()}


def tensors_of(modules: dict[str, Any], *, buffers: bool = False) -> dict[str, Any]:
    """Returns the parameters by name, and if asked the buffers that a checkpoint would hold.

    A tied one keeps its first name.
    """
    found: dict[int, tuple[str, Any]] = {}
    for prefix, module in modules.items():
        own = list(module.named_parameters(recurse=False))
        if buffers:
            own += module.named_buffers(recurse=False)
        for name, tensor in own:
            if name not in module._non_persistent_buffers_set:
                found.setdefault(id(tensor), (f"{prefix}.{name}".removeprefix("."), tensor))
    return dict(found.values())
