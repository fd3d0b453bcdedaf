"""The names that a model has without its wrappers, which are those of its checkpoints."""

from typing import Any

import torch

_WRAPPED = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def modules_of(model: Any) -> dict[str, Any]:
    """The model itself is named "". A wrapper yields its name to what it wraps."""
    names, modules = {"": ""}, {"": model}
    for path, module in list(model.named_modules())[1:]:
        parent, _, own = path.rpartition(".")
        is_wrapped = own in _WRAPPED or (own == "module" and isinstance(model.get_submodule(parent), _PARALLEL))
        names[path] = names[parent] if is_wrapped else f"{names[parent]}.{own}".removeprefix(".")
        modules[names[path]] = module
    return modules


def tensors_of(modules: dict[str, Any], *, buffers: bool = False) -> dict[str, Any]:
    """Parameters, and if asked the buffers that a checkpoint would hold. A tied one keeps its first name."""
    found: dict[int, tuple[str, Any]] = {}
    for prefix, module in modules.items():
        for name, tensor in (
            *module.named_parameters(recurse=False),
            *(module.named_buffers(recurse=False) if buffers else ()),
        ):
            if name not in module._non_persistent_buffers_set:
                found.setdefault(id(tensor), (f"{prefix}.{name}".removeprefix("."), tensor))
    return dict(found.values())
