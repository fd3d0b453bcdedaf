"""The names that a model has without its wrappers, which are those of its checkpoints."""

from typing import Any

import torch

from tfdebug.loaders.tensors.parameter_names import DATA_PARALLEL, WRAPPERS

_RESERVED = frozenset(wrapper.attribute for wrapper in WRAPPERS if wrapper.is_reserved)
_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def modules_of(model: Any) -> dict[str, Any]:
    """Returns the model's modules by name. The model itself is "", and a wrapped module takes its wrapper's name."""
    names = {"": ""}
    modules = {"": model}
    for path, module in list(model.named_modules())[1:]:
        parent, _, own = path.rpartition(".")
        is_replica = own == DATA_PARALLEL.attribute and isinstance(model.get_submodule(parent), _PARALLEL)
        is_wrapped = own in _RESERVED or is_replica
        names[path] = names[parent] if is_wrapped else f"{names[parent]}.{own}".removeprefix(".")
        modules[names[path]] = module
    return modules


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
