"""LoRA adapters: their names, their factors in pairs, and the scale that the config gives each pair."""

import math
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from msgspec import Struct

from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.roles import ADAPTER_FACTORS, Role
from tfdebug.loaders.tensors.checkpoint import Component
from tfdebug.loaders.tensors.reader import Reader

_FACTOR_SUFFIX = re.compile(r"[._]lora[._].*", re.IGNORECASE)
_ADAPTER_NAME = re.compile(r"(?:(\.lora_(?:embedding_)?[AB])|\.modules_to_save)\.(?!weight$|bias$)[^.]+|\.default\b")
"""The name of a PEFT adapter: any name after a LoRA factor or `modules_to_save`, and `default` anywhere."""


class FactorPair(Struct):
    """The factors that adapt one module, as indices into the model's tensors. Either may be absent."""

    module: str
    a: int | None = None
    b: int | None = None


def has_adapter_name(name: str) -> bool:
    """Whether a parameter's name holds its PEFT adapter's, as in a live model."""
    return bool(_ADAPTER_NAME.search(name))


def without_adapter_name(name: str) -> str:
    """Returns the name as PEFT saves it: `lora_A.weight` for the live model's `lora_A.default.weight`."""
    return _ADAPTER_NAME.sub(r"\1", name)


def is_embedding_factor(name: str) -> bool:
    """Whether this LoRA factor adapts an embedding, whose factors PEFT stores the other way round."""
    return "lora_embedding" in name


def find_pairs(anatomy: Anatomy, component: Component) -> list[FactorPair]:
    """Finds the A and B factors of each adapted module."""
    pairs: dict[str, FactorPair] = {}
    for group in anatomy.groups_in(component):
        if group.role not in ADAPTER_FACTORS:
            continue
        for index in group.members:
            module = _FACTOR_SUFFIX.sub("", anatomy.tensors[index].name)
            pair = pairs.setdefault(module, FactorPair(module))
            if group.role is Role.ADAPTER_A:
                pair.a = index
            else:
                pair.b = index
    return list(pairs.values())


def ranks_of(anatomy: Anatomy, pair: FactorPair) -> Iterator[int]:
    """Yields the rank that each factor's shape implies. An embedding's factors are stored the other way round."""
    for index, axis in ((pair.a, 0), (pair.b, 1)):
        if index is not None and len(shape := anatomy.tensors[index].shape) > 1:
            yield shape[1 - axis if is_embedding_factor(anatomy.tensors[index].name) else axis]


def has_own_ranks(component: Component) -> bool:
    """Whether modules may differ from the config's `r`: by a pattern, or because training chose their ranks."""
    return bool(component.config.get("rank_pattern") or component.config.get("init_r"))


def setting_for(component: Component, module: str, key: str, pattern_key: str) -> float | None:
    """Returns PEFT's `r` or `lora_alpha` for one module, after applying its `rank_pattern` or `alpha_pattern`."""
    overrides = component.config.get(pattern_key)
    value = component.config.get(key)
    if isinstance(overrides, dict):
        value = next((v for ending, v in overrides.items() if names_module(ending, module)), value)
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def scale_of(anatomy: Anatomy, component: Component, module: str, rank: int, reader: Reader) -> float:
    """Returns what B·A is multiplied by.

    That is alpha over the rank, or over its square root for rsLoRA. It is 1 if nothing gives alpha.
    """
    alpha = setting_for(component, module, "lora_alpha", "alpha_pattern")
    if (stored := anatomy.index_of.get(f"{module}.alpha")) is not None and anatomy.tensors[stored].count == 1:
        alpha = float(reader.values(anatomy.tensors[stored], 0, 1)[0])
    if alpha is None:
        return 1.0
    return alpha / (math.sqrt(rank) if component.config.get("use_rslora") else rank)


def names_module(ending: object, module: str) -> bool:
    """Whether a target or pattern in a PEFT config applies to this module.

    PEFT matches the end of a module's name with a regular expression. One from a file could run for ever, so its common
    forms are read as a glob: `.*`, `\\.` and `\\d+`.
    """
    glob = str(ending).removeprefix("^").replace(".*", "*").replace("\\.", ".").replace("\\d+", "[0-9]*")
    return fnmatchcase(f".{module}", f"*.{glob}")
