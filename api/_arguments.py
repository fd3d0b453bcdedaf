"""Checks the arguments of a command's function, and turns modules and optimizers into the mappings that commands read.

The command line needs none of this, since Typer has parsed its values.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

import numpy as np

from tfdebug.analyzers.core.command import Command
from tfdebug.analyzers.core.options import Argument, Option, declared_options
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors import torch_modules
from tfdebug.loaders.types import LogSource, Weights, checked_path, is_path, type_phrase

_A_MAPPING = "a mapping of names to NumPy arrays or torch tensors"


class _TensorInput(NamedTuple):
    """What an option that names tensors takes, besides a path or a mapping."""

    taken: str
    from_module: Callable[[Any], Mapping[str, Any]] | None = None


def _weights_to_write(model: Any) -> Mapping[str, Any]:
    weights = torch_modules.module_weights(model)
    if weights.has_adapter:
        raise TfdebugError(
            f"{weights.label}: has an adapter that is not merged; give its merge_and_unload(), "
            "or the folder that its save_pretrained() writes"
        )
    return weights


_WEIGHTS = _TensorInput(f"a path, a torch.nn.Module, or {_A_MAPPING}", torch_modules.module_weights)
_GRADIENTS = _WEIGHTS._replace(from_module=torch_modules.module_gradients)
_ADAPTER = _WEIGHTS._replace(from_module=torch_modules.adapter_weights)
_OUTPUTS = _TensorInput(f"the path of a recording or a dump, or {_A_MAPPING}")
_TENSOR_INPUTS = {
    ("compare", "adapter"): _ADAPTER,
    ("spectrum", "source"): _ADAPTER,
    ("gradients", "dumps"): _GRADIENTS,
    ("gradients", "weights"): _WEIGHTS._replace(from_module=torch_modules.trained_parameters),
    ("optimizer", "source"): _TensorInput("a path, a torch optimizer, or its state_dict()"),
    ("fix", "source"): _WEIGHTS._replace(from_module=_weights_to_write),
    ("export", "source"): _WEIGHTS._replace(from_module=_weights_to_write),
    ("saliency", "gradients"): _GRADIENTS,
    ("saliency", "input_gradients"): _OUTPUTS,
    ("attention", "maps"): _OUTPUTS,
    ("activations", "dump"): _OUTPUTS,
    ("activations", "other"): _OUTPUTS,
}
"""The options of type `Weights` that take something other than a model's weights, by command and name."""

_SCALARS: dict[type, tuple[Any, str]] = {
    bool: (bool | np.bool_ | int, "True or False"),
    int: (Integral, "an integer"),
    float: (Real, "a number"),
}
"""For each type that an option may declare, the types that it takes and what an error calls them."""


def checked_arguments(command: Command, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments as the command's options take them. One of the wrong type is a `TfdebugError`."""
    values = _with_linked_arguments(command.name, dict(arguments))
    options = {option.name: option for each in command.option_classes for option in declared_options(each)}
    for name, option in options.items():
        if name not in values or (values[name] is None and option.default is not MISSING):
            continue
        if option.is_sequence:
            values[name] = [_checked(command.name, option, each) for each in _items_of(option, values[name])]
        else:
            values[name] = _checked(command.name, option, values[name])
    return values


def _with_linked_arguments(command: str, values: dict[str, Any]) -> dict[str, Any]:
    """Handles the arguments that bear on a second one."""
    if command == "run" and isinstance(paths := values["path"], list | tuple):
        if not paths:
            raise TfdebugError("no folder was given")
        return values | {"path": paths[0], "more": (*paths[1:], *values["more"])}
    if command == "inspect" and values["base"] is not None and torch_modules.is_module(values["source"]):
        return values | {"source": torch_modules.adapter_weights(values["source"])}
    if command == "optimizer" and torch_modules.is_optimizer(values["source"]):
        model = values["weights"] if torch_modules.is_module(values["weights"]) else None
        return values | {"source": torch_modules.optimizer_state(values["source"], model)}
    if command == "gradients" and values["weights"] is None:  # a module's weights show which gradients are absent
        return values | {"weights": next(filter(torch_modules.is_module, values["dumps"][-1:]), None)}
    return values


def _items_of(option: Option, value: Any) -> list[Any]:
    """Returns the items of an option that takes several. One may stand alone, and `*inputs` may be given a list."""
    if isinstance(option.spec, Argument):
        return [each for item in value for each in (item if isinstance(item, list | tuple) else [item])]
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]


def _checked(command: str, option: Option, value: Any) -> Any:
    kind = get_args(option.type)[0] if option.is_sequence else option.type
    if is_path(value) and (_names_a_path(option) or kind in (Weights, Weights | None, LogSource, LogSource | None)):
        checked_path(value, _name_of(command, option))
    if kind in (LogSource, LogSource | None):
        return value  # its loader checks each row as it reads it
    if kind in (Weights, Weights | None):
        tensors = _TENSOR_INPUTS.get((command, option.name), _WEIGHTS)
        if tensors.from_module and torch_modules.is_module(value):
            return tensors.from_module(value)
        if is_path(value) or isinstance(value, Mapping):
            return value
        raise _refusal(command, option, tensors.taken, value)
    kinds = [each for each in get_args(kind) if each is not NoneType] if _is_union(kind) else [kind]
    if int in kinds and isinstance(value, float | np.floating) and value.is_integer():  # such as 5e9
        return int(value)
    for each in kinds:
        if _is_of(each, value):
            return each(value) if each in _SCALARS else value
    raise _refusal(command, option, " or ".join(_phrase_for(option, each) for each in kinds), value)


def _is_union(kind: Any) -> bool:
    return get_origin(kind) in (Union, UnionType)


def _is_of(kind: Any, value: Any) -> bool:
    if kind in _SCALARS:
        return isinstance(value, _SCALARS[kind][0])
    if get_origin(kind) is Mapping:
        key, item = get_args(kind)
        return isinstance(value, Mapping) and all(_is_of(key, k) and _is_of(item, v) for k, v in value.items())
    return is_path(value)  # the options check a choice among strings themselves


def _phrase_for(option: Option, kind: Any) -> str:
    if kind in _SCALARS:
        return _SCALARS[kind][1]
    if get_origin(kind) is Mapping:
        return "a mapping of names to integers"
    if get_origin(kind) is Literal:
        return f"one of {', '.join(map(repr, get_args(kind)))}"
    noun = "a path" if _names_a_path(option) else "a string"
    return f"{noun} or a list of them" if option.is_sequence else noun


def _names_a_path(option: Option) -> bool:
    return isinstance(option.spec, Argument) or option.spec.is_path


def _name_of(command: str, option: Option) -> str:
    name = (option.spec.first_name or option.name) if isinstance(option.spec, Argument) else f"{option.name}="
    return f"{command}(): {name}"


def _refusal(command: str, option: Option, taken: str, value: Any) -> TfdebugError:
    hint = "; tfdebug.optimizer() checks an optimizer" if torch_modules.is_optimizer(value) else ""
    return TfdebugError(f"{_name_of(command, option)} must be {taken}; got {type_phrase(value)}{hint}")
