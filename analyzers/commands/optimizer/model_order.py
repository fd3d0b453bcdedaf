"""Recovers the order in which a model defined its weights, as far as that is known. safetensors sorts them by name.

`scripts/write_module_orders.py` writes the table, which lists the children of each module for each type of model. An
adapter, or weights without a config, take the order on which all types with those modules agree. The name of an
adapter's base chooses among them, and failing that `model.layers` are taken to have Llama's order.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from tfdebug.analyzers.model.adapters import without_adapter_name
from tfdebug.analyzers.model.transformers_renames import conversions_for
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.parameter_names import without_wrappers
from tfdebug.loaders.tensors.tensor import Tensor

Order = list[list[Tensor]]
"""Chains of tensors. The order is known within each, and not between them."""

_Path = tuple[str, ...]
_Module = tuple[str, frozenset[str]]
"""A module's own name, which is empty for the model, and the names of its children."""
_Layout = dict[str, list[list[str]]]
"""For each name of a module, its children in order. One name may be used for several kinds of module."""

_IN_ANY_LAYER = ["weight", "bias", "lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector"]
_NUMBER = re.compile(r"[0-9]{1,9}")
_MAX_WRAPPERS = 2
"""How many modules of a script's own may enclose a known model."""
_MAX_NAME_LENGTH = 500
"""Longer names are left as they are, since some renames take quadratic time."""


def possible_orders(tensors: Sequence[Tensor], weights: Checkpoint) -> list[Order]:
    """Returns each order that the model may have had. There is one, unless no config says which model it is."""
    formats = {stored.format for stored in weights.files} - {"shard index"}
    if formats <= {"torch"} and not _has_bias_first(tensors):
        return [[list(tensors)]]
    if not formats <= {"torch", "safetensors", "torch distributed"} or len(weights.components) > 1:
        return [[[tensor] for tensor in tensors]]
    config = weights.components[0].config if weights.components else {}
    paths = _live_paths(tensors, config)
    if "auto_map" in config:  # its code is its own, whatever its type
        return [_order(tensors, paths, {})]
    if declared := [name for name in _declared_types(config) if name in _table()]:
        return [_order(tensors, paths, _layout_of(*declared))]
    for _ in range(_MAX_WRAPPERS + 1):
        if layouts := _layouts_that_fit(paths, config):
            return [_order(tensors, paths, layout) for layout in layouts]
        if len({path[0] for path in paths}) != 1 or min(map(len, paths)) < 3:
            break
        paths = [path[1:] for path in paths]
    return [_order(tensors, paths, {})]


def _has_bias_first(tensors: Sequence[Tensor]) -> bool:
    """Whether the names are sorted, with a bias before its weight: a sign that they passed through safetensors."""
    names = [tensor.name for tensor in tensors]
    biases = {name.removesuffix("bias") for name in names if name.endswith(".bias")}
    return names == sorted(names) and any(name.removesuffix("weight") in biases for name in names)


def _live_paths(tensors: Sequence[Tensor], config: dict[str, Any]) -> list[_Path]:
    """Returns the words of the name that each tensor has in a running model."""
    names = [without_wrappers(without_adapter_name(tensor.name)) for tensor in tensors]
    for conversion in conversions_for(config):
        names = [conversion.rename(name) if len(name) <= _MAX_NAME_LENGTH else name for name in names]
    return [tuple(name.split(".")) for name in names]


def _declared_types(config: dict[str, Any]) -> Iterator[str]:
    for section in (config, *(each for each in config.values() if isinstance(each, dict))):
        yield from (section[key] for key in ("model_type", "_class_name") if isinstance(section.get(key), str))


def _modules(paths: Sequence[_Path]) -> dict[_Path, _Module]:
    children: dict[_Path, set[str]] = defaultdict(set)
    for path in paths:
        for depth, word in enumerate(path):
            children[path[:depth]].add(word)
    return {
        path: (next((word for word in reversed(path) if not _NUMBER.fullmatch(word)), ""), frozenset(words))
        for path, words in children.items()
    }


def _known_orders(module: _Module, layout: _Layout) -> list[list[str]]:
    """Returns the orders that may be a module's. The saved model may be any module of the one in the table."""
    lists = layout.get(module[0], []) if module[0] else [each for lists in layout.values() for each in lists]
    return [*lists, _IN_ANY_LAYER]


def _places(module: _Module, layout: _Layout) -> dict[str, int]:
    """Returns the places of those children whose order is known."""
    _, children = module
    if len(children) == 1:
        return dict.fromkeys(children, 0)
    if numbered := {word: int(word) for word in children if _NUMBER.fullmatch(word)}:
        return numbered
    orders = {tuple(word for word in each if word in children) for each in _known_orders(module, layout)}
    most = max(map(len, orders))
    best, *rivals = (each for each in orders if len(each) == most)
    return {} if rivals else {word: place for place, word in enumerate(best)}


def _order(tensors: Sequence[Tensor], paths: Sequence[_Path], layout: _Layout) -> Order:
    """Sorts the tensors. Those below a child without a known place form a chain of their own, across the blocks."""
    modules = _modules(paths)
    places = {module: _places(module, layout) for module in set(modules.values())}
    chains: dict[_Path, list[tuple[list[int], Tensor]]] = defaultdict(list)
    for tensor, path in zip(tensors, paths, strict=True):
        own = [places[modules[path[:depth]]].get(word) for depth, word in enumerate(path)]
        unknown = max((depth + 1 for depth, place in enumerate(own) if place is None), default=0)
        chain = tuple("*" if _NUMBER.fullmatch(word) else word for word in path[:unknown])
        chains[chain].append(([place or 0 for place in own], tensor))
    return [[tensor for _, tensor in sorted(chain, key=lambda pair: pair[0])] for chain in chains.values()]


def _layouts_that_fit(paths: Sequence[_Path], config: dict[str, Any]) -> list[_Layout]:
    """Returns the layouts that have every one of these modules, leaving out those that would order them alike."""
    named = {
        (name, frozenset(word for word in children if not _NUMBER.fullmatch(word)))
        for name, children in _modules(paths).values()
    }
    words = {word for _, children in named for word in children}.difference(_IN_ANY_LAYER)
    if len(words) < 3:  # a script's own `fc1` and `fc2` are no sign of any model
        return []
    fitting = {}
    for model_type, lines in _table().items():
        if words <= set(" ".join(lines).split()):
            layout = _layout_of(model_type)
            if all(any(module[1].issubset(each) for each in _known_orders(module, layout)) for module in named):
                fitting[model_type] = layout
    likely = _likely_types(list(fitting), paths, config)
    distinct = {str([_places(module, fitting[name]) for module in named]): fitting[name] for name in likely}
    return list(distinct.values())


def _likely_types(fitting: list[str], paths: Sequence[_Path], config: dict[str, Any]) -> list[str]:
    """Narrows the types down by the name of an adapter's base, such as `facebook/xglm-564M`.

    Failing that, Llama's `model.layers` are taken to have Llama's order, as they do in nearly all types that have them.
    """
    base = _letters(str(config.get("base_model_name_or_path", "")))
    if named := [name for name in fitting if _letters(name) in base]:
        return [name for name in named if not any(name != other and name in other for other in named)]
    is_like_llama = "llama" in fitting and any(path[:2] == ("model", "layers") for path in paths)
    return ["llama"] if is_like_llama else fitting


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _layout_of(*model_types: str) -> _Layout:
    layout: _Layout = defaultdict(list)
    for line in (line for model_type in model_types for line in _table()[model_type]):
        name, _, children = line.partition(":")
        layout[name].append(children.split())
    return layout


@cache
def _table() -> dict[str, list[str]]:
    return msgspec.json.decode(Path(__file__).with_name("module_orders.json").read_bytes(), type=dict[str, list[str]])
