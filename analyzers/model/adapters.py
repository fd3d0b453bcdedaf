"""LoRA adapters: their names, their factors in pairs, and the scale that the config gives each pair."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice, product
from typing import Any

import msgspec
from msgspec import Struct

from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.roles import ADAPTER_FACTORS, Role
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.checkpoint import Component
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Shape, Tensor

_FACTOR_SUFFIX = re.compile(r"[._]lora[._].*", re.IGNORECASE)
_ADAPTER_NAME = re.compile(r"(?:(\.lora_(?:embedding_)?[AB])|\.modules_to_save)\.(?!weight$|bias$)[^.]+|\.default\b")
"""The name of a PEFT adapter: any name after a LoRA factor or `modules_to_save`, and `default` anywhere."""
_MLX_FACTOR = re.compile(r"(?<!\.weight)\.lora_[ab]$")
"""MLX's names. GGUF's end alike, after the name of the weight."""
_ALTERNATIVES = re.compile(r"\((?:\?:)?([^()]*)\)")
_MAX_ALTERNATIVES = 256
_READABLE_PATTERN = re.compile(r"\^?(?:\.\*|\\\.|\\d\+|[\w.]|\((?:\?:)?[\w|]*\))*\$?")
"""Matches the regular expressions that `names_module` understands."""
_ALPHA_KEYS = ("lora_alpha", "alpha", "ss_network_alpha")
"""Where a file's metadata holds one alpha for all modules. GGUF's is left out, since 0 means "unset" there."""
_DIFFUSERS_KEY = "lora_adapter_metadata"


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


def _is_stored_transposed(factor: Tensor) -> bool:
    """Whether a factor is stored the other way round, as PEFT does for an embedding and MLX for any matrix."""
    return len(factor.shape) == 2 and (is_embedding_factor(factor.name) or bool(_MLX_FACTOR.search(factor.name)))


def _is_a_stack(factor: Tensor) -> bool:
    """Whether this is MLX's factor for a layer's experts, with one matrix for each."""
    return len(factor.shape) == 3 and bool(_MLX_FACTOR.search(factor.name))


def ranks_of(anatomy: Anatomy, pair: FactorPair) -> Iterator[int]:
    """Yields the rank that each factor's shape implies."""
    for index, axis in ((pair.a, 0), (pair.b, 1)):
        if index is not None and len((factor := anatomy.tensors[index]).shape) > 1:
            yield factor.shape[1 - axis if _is_stored_transposed(factor) else axis + _is_a_stack(factor)]


def left_and_right(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the factors as the two sides of the product that is added to the weight."""
    return (views.transposed(b), views.transposed(a)) if _is_stored_transposed(a) and len(b.shape) == 2 else (b, a)


def matrix_shape(anatomy: Anatomy, pair: FactorPair) -> Shape | None:
    """Returns the shape of the factors' product; None if one is absent or is no matrix."""
    if pair.a is None or pair.b is None:
        return None
    a, b = anatomy.tensors[pair.a], anatomy.tensors[pair.b]
    if min(len(a.shape), len(b.shape)) < 2:
        return None
    if _is_a_stack(a):
        return *b.shape[:2], a.shape[2]
    return (b.shape[1], a.shape[0]) if _is_stored_transposed(a) else (b.shape[0], *a.shape[1:])


def adapts_experts(module: str) -> bool:
    """Whether PEFT adapts all of a layer's experts here, with their factors side by side."""
    return module.replace(".base_layer", "").endswith(".experts")


def has_task_head(component: Component) -> bool:
    """Whether an adapter's config says that it was trained on a class with a head."""
    stated = component.config.get("auto_mapping")
    trained_on = str(stated.get("base_model_class")) if isinstance(stated, dict) else ""
    task = component.config.get("task_type")
    return task not in (None, "FEATURE_EXTRACTION") or bool(re.search(r"For[A-Z]|LMHead", trained_on))


def has_own_ranks(component: Component) -> bool:
    """Whether modules may differ from the config's `r`: by a pattern, or because training chose their ranks."""
    return bool(component.config.get("rank_pattern") or component.config.get("init_r"))


def is_left_out(config: Mapping[str, Any], module: str) -> bool:
    """Whether PEFT would surely give this module no factors under this config. `module` has no wrapper's prefix."""
    targets, excluded, blocks = map(config.get, ("target_modules", "exclude_modules", "layers_to_transform"))
    numbers = [word for word in module.split(".") if word.isdecimal()]
    if config.get("target_parameters") or (config.get("ensure_weight_tying") and not numbers):
        return False  # these adapt modules that the config does not name

    def is_among(names: list[Any]) -> bool:
        return any(f".{module}".endswith(f".{name}") for name in names)

    if isinstance(excluded, list) and is_among(excluded):
        return True
    if isinstance(targets, str):
        is_readable = _READABLE_PATTERN.fullmatch(targets) and 2 ** targets.count("|") <= _MAX_ALTERNATIVES
        return bool(is_readable) and not names_module(targets, module)
    if not isinstance(targets, list) or module in targets:
        return False
    chosen = [blocks] if type(blocks) is int else blocks if isinstance(blocks, list) else []
    return not is_among(targets) or (bool(chosen) and set(map(str, chosen)).isdisjoint(numbers))


def stated_ranks(config: Mapping[str, Any]) -> list[int]:
    """Returns the ranks that a PEFT config gives to any module: `r`, and those in `rank_pattern`."""
    pattern = config.get("rank_pattern")
    ranks = [config.get("r"), *(pattern.values() if isinstance(pattern, dict) else ())]
    return [rank for rank in ranks if type(rank) is int] if type(ranks[0]) is int else []


def setting_for(config: Mapping[str, Any], module: str, key: str, pattern_key: str) -> float | None:
    """Returns PEFT's `r` or `lora_alpha` for one module, after applying its `rank_pattern` or `alpha_pattern`."""
    overrides = config.get(pattern_key)
    value = config.get(key)
    if isinstance(overrides, dict):
        value = next((v for ending, v in overrides.items() if names_module(ending, module)), value)
    return _number(value)


def _number(value: object) -> float | None:
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


class Strength(Struct, frozen=True):
    """The number that scales one module's update, and where it is stated."""

    value: float
    source: str
    is_alpha: bool = True
    """Whether it is still to be divided by the rank. MLX states the quotient."""
    is_rank_stabilised: bool = False


class Strengths:
    """Finds each module's alpha where a loader would: in a tensor, the config, or the file's metadata."""

    def __init__(self, anatomy: Anatomy, component: Component, metadata: Mapping[str, str]) -> None:
        self._anatomy, self._config, self._metadata = anatomy, component.config, metadata
        self._diffusers_configs = _diffusers_configs(metadata)

    def alpha_tensor(self, module: str) -> int | None:
        """Returns the index of the tensor that holds a module's alpha, which beats every setting."""
        index = self._anatomy.index_of.get(f"{module}.alpha")
        return index if index is not None and self._anatomy.tensors[index].count == 1 else None

    def stated(self, module: str) -> Strength | None:
        """Returns what the config or the metadata states for a module."""
        part_config = self._diffusers_configs.get(module.partition(".")[0]) or self._diffusers_configs.get("", {})
        for config, where in ((self._config, "the config"), (part_config, "the file's metadata")):
            if (alpha := setting_for(config, module, "lora_alpha", "alpha_pattern")) is not None:
                key = "lora_alpha" if alpha == config.get("lora_alpha") else "alpha_pattern"
                return Strength(alpha, f"{key} in {where}", is_rank_stabilised=bool(config.get("use_rslora")))
        mlx = self._config.get("lora_parameters")
        if isinstance(mlx, dict) and (scale := _number(mlx.get("scale"))) is not None:
            return Strength(scale, "lora_parameters.scale in the config", is_alpha=False)
        for key in _ALPHA_KEYS:
            with suppress(KeyError, ValueError):
                return Strength(float(self._metadata[key]), f"{key} in the file's metadata")
        return None

    def scale(self, module: str, rank: int, reader: Reader) -> float:
        """Returns what B·A is multiplied by.

        That is alpha over the rank, or over its square root for rsLoRA. It is 1 if nothing gives alpha.
        """
        strength = self.stated(module)
        if (index := self.alpha_tensor(module)) is not None:
            alpha = float(reader.values(self._anatomy.tensors[index], 0, 1)[0])
        elif strength is None or not strength.is_alpha:
            return 1.0 if strength is None else strength.value
        else:
            alpha = strength.value
        return alpha / (math.sqrt(rank) if strength and strength.is_rank_stabilised else rank)


def _diffusers_configs(metadata: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Returns the PEFT config that diffusers stored for each part of a pipeline; for a lone model, under no name."""
    configs: dict[str, dict[str, Any]] = {}
    with suppress(KeyError, msgspec.DecodeError, RecursionError, UnicodeError):
        for name, value in msgspec.json.decode(metadata[_DIFFUSERS_KEY], type=dict[str, Any]).items():
            part, _, key = name.rpartition(".")
            configs.setdefault(part, {})[key] = value
    return configs


def names_module(ending: object, module: str) -> bool:
    """Whether a target or pattern in a PEFT config applies to this module.

    PEFT matches the end of a module's name with a regular expression. One from a file could run for ever, so its common
    forms are read as globs: `.*`, `\\.`, `\\d+` and `(a|b)`.
    """
    glob = (
        str(ending).removeprefix("^").removesuffix("$").replace(".*", "*").replace("\\.", ".").replace("\\d+", "[0-9]*")
    )
    choices = product(
        *(part.split("|") if place % 2 else [part] for place, part in enumerate(_ALTERNATIVES.split(glob)))
    )
    return any(fnmatchcase(f".{module}", f"*.{''.join(parts)}") for parts in islice(choices, _MAX_ALTERNATIVES))
