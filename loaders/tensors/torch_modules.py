"""Takes the weights, gradients and optimizer state from live torch objects. torch is never imported."""

import json
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import compress
from typing import Any

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.parameter_names import DATA_PARALLEL, PEFT_LAYER, PEFT_MODEL, WRAPPERS
from tfdebug.loaders.types import ModuleWeights

_RESERVED = frozenset(wrapper.attribute for wrapper in WRAPPERS if wrapper.is_reserved)
_PARALLEL = ("DataParallel", "DistributedDataParallel", "DeepSpeedEngine")


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def is_optimizer(value: object) -> bool:
    """Whether a value is a torch optimizer, or a wrapper that acts as one."""
    return hasattr(value, "param_groups") and callable(getattr(value, "state_dict", None))


def unwrapped_paths(model: Any) -> dict[str, str]:
    """Maps the path of each submodule to the path that it has without wrappers such as DDP or `torch.compile`."""
    modules = dict(model.named_modules(remove_duplicate=False))
    paths = {"": ""}
    for path in list(modules)[1:]:
        parent, _, own = path.rpartition(".")
        is_wrapped = own in _RESERVED or (own == DATA_PARALLEL.attribute and _is_a(modules[parent], *_PARALLEL))
        paths[path] = paths[parent] if is_wrapped else f"{paths[parent]}.{own}".removeprefix(".")
    return paths


def module_weights(model: Any) -> ModuleWeights:
    """Returns what a checkpoint of the module would hold, and its config if it has one that describes that."""
    rename = _renamer(model)
    weights = ModuleWeights((rename(name), tensor) for name, tensor in _tensors_in(model.state_dict()))
    inner = _unwrapped(model)
    weights.label = f"<{type(inner).__name__}>"
    weights.has_adapter = any(_is_a(each, "BaseTunerLayer", "PeftModel") for each in model.modules())
    weights.config = {} if weights.has_adapter else _config_of(inner)
    adapters = list(getattr(inner, "peft_config", {}).values()) if weights.has_adapter else []
    weights.adapter_config = _as_saved(adapters[0]) if len(adapters) == 1 else {}
    return weights


def adapter_weights(model: Any) -> ModuleWeights:
    """Returns what `save_pretrained` would write for a PEFT model's active adapter, or all of any other module."""
    whole, inner = module_weights(model), _unwrapped(model)
    if not whole.has_adapter:
        return whole
    layers = {path: each for path, each in inner.named_modules() if _is_a(each, "BaseTunerLayer")}
    name = _active_adapter(inner, layers.values(), whole.label)
    # PEFT's default for this would look the base model up on the Hub.
    adapts_table = any(path.endswith(("embed_tokens", "lm_head")) for path in layers)
    state = sys.modules["peft"].get_peft_model_state_dict(inner, adapter_name=name, save_embedding_layers=adapts_table)
    prefix = "" if _is_a(inner, "PeftModel") else PEFT_MODEL.prefix
    weights = ModuleWeights(
        (prefix + ".".join(part for part in key.split(".") if part not in _RESERVED), tensor)
        for key, tensor in _tensors_in(state)
    )
    weights.label, weights.has_adapter, weights.is_adapter = whole.label, True, True
    weights.config, weights.adapter_config = _as_saved(inner.peft_config[name]), {}
    return weights


def _as_saved(peft_config: Any) -> dict[str, Any]:
    """Returns a PEFT config as adapter_config.json would hold it."""
    text = json.dumps(peft_config.to_dict(), default=lambda v: sorted(v) if isinstance(v, set) else str(v))
    return dict(json.loads(text))


def _active_adapter(model: Any, layers: Collection[Any], label: str) -> str:
    """Returns the name of the one adapter that the model's adapted layers apply."""
    if not (configs := getattr(model, "peft_config", None)):
        raise TfdebugError(f"{label}: has no peft_config; give the PEFT model itself, or the adapter's saved folder")
    if not layers and not any(config.is_prompt_learning for config in configs.values()):
        raise TfdebugError(
            f"{label}: no longer holds its adapter, which merge_and_unload() removes; merge a copy.deepcopy() of the "
            "model, or give the adapter's saved folder"
        )
    active = [name for name in configs if not layers or any(name in layer.active_adapters for layer in layers)]
    if len(active) != 1:
        raise TfdebugError(f"{label}: has {len(active)} active adapters; choose one with set_adapter()")
    return str(active[0])


def trained_parameters(model: Any) -> dict[str, Any]:
    """Returns the parameters that are not frozen. A tied one keeps its first name."""
    rename = _renamer(model)
    return {rename(name): each for name, each in model.named_parameters() if each.requires_grad}


def module_gradients(model: Any) -> dict[str, Any]:
    """Returns the `.grad` of each parameter that has one."""
    gradients = {name: each.grad for name, each in trained_parameters(model).items() if each.grad is not None}
    if not gradients:
        raise TfdebugError(
            f"no parameter of this {type(_unwrapped(model)).__name__} has a gradient; "
            "check it after loss.backward() and before zero_grad()"
        )
    return gradients


def optimizer_state(optimizer: Any, model: Any = None) -> dict[str, Any]:
    """Returns an optimizer's `state_dict()`, without the frozen parameters, and with the names from `model`."""
    state: dict[str, Any] = optimizer.state_dict()
    if len(state.get("param_groups", ())) != len(optimizer.param_groups):
        return state
    names: dict[int, str] = {}
    if model is not None:
        rename = _renamer(model)
        names = {id(each): rename(name) for name, each in model.named_parameters()}
    groups = [
        _trained_part(saved, live["params"], names, state.get("state", {}))
        for saved, live in zip(state["param_groups"], optimizer.param_groups, strict=True)
    ]
    return state | {"param_groups": groups}


def _trained_part(
    group: dict[str, Any], parameters: list[Any], names: Mapping[int, str], slots: Mapping[Any, Any]
) -> dict[str, Any]:
    """Returns a saved group with names. A parameter that was frozen after it got state stays in it."""
    if len(ids := group.get("params", ())) != len(parameters):
        return group
    if any(found := [names.get(id(each)) for each in parameters]):
        group = group | {"param_names": found}
    kept = [each.requires_grad or key in slots for key, each in zip(ids, parameters, strict=True)]
    return group | {key: list(compress(group[key], kept)) for key in ("params", "param_names") if key in group}


def _is_a(module: Any, *class_names: str) -> bool:
    return any(each.__name__ in class_names for each in type(module).__mro__)


def _unwrapped(model: Any) -> Any:
    innermost = max((path for path, plain in unwrapped_paths(model).items() if not plain), key=len)
    return dict(model.named_modules(remove_duplicate=False))[innermost]


def _renamer(model: Any) -> Callable[[str], str]:
    """Returns the function that removes the wrappers from a tensor's name. PEFT's count too, since they are live."""
    paths = unwrapped_paths(model)
    is_peft = _is_a(_unwrapped(model), "PeftModel")
    has_adapter = any(_is_a(each, "BaseTunerLayer") for each in model.modules())

    def rename(name: str) -> str:
        owner = name.rpartition(".")[0]
        while owner not in paths:  # a hook of `state_dict` may have named it
            owner = owner.rpartition(".")[0]
        name = f"{paths[owner]}.{name.removeprefix(owner).removeprefix('.')}".removeprefix(".")
        name = name.removeprefix(PEFT_MODEL.prefix) if is_peft else name
        return name.replace(f".{PEFT_LAYER.prefix}", ".") if has_adapter else name

    return rename


def _tensors_in(state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the tensors of a `state_dict()`, which may also hold tuples of packed weights and a module's own notes."""
    for name, value in state.items():
        if isinstance(value, sys.modules["torch"].Tensor):
            yield name, value
        elif isinstance(value, tuple | list | Mapping):
            parts = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from _tensors_in({f"{name}.{key}": part for key, part in parts})


def _config_of(model: Any) -> dict[str, Any]:
    """Returns the config.json that `save_pretrained` would write for a model of transformers or diffusers."""
    try:
        if _is_a(model, "PreTrainedModel"):
            config: dict[str, Any] = json.loads(model.config.to_json_string())
            return config | {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
        return json.loads(model.to_json_string()) if _is_a(model, "ConfigMixin") else {}
    except (TypeError, ValueError):  # someone has stored an object in the config
        return {}
