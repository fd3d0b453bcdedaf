"""Reads what an adapter's config, or its file's metadata, sets for one module: alpha, the rank and the targets.

Alpha comes from the first of these that is present. Without any, the update is not scaled.

- The module's own `.alpha` tensor, which `adapter_updates` reads.
- `alpha_pattern`, then `lora_alpha`, in adapter_config.json or in the metadata that diffusers writes.
- MLX's `lora_parameters.scale`, which is already divided by the rank.
- One alpha for all modules in the file's metadata, as kohya and GGUF store it.

A config's patterns are regular expressions. One that could take too long to match is not run, and whatever depends on
it is not checked.
"""

import math
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Struct

from tfdebug.analyzers.model.adapters import bare_module, ends_with_any
from tfdebug.loaders.tensors.checkpoint import Component
from tfdebug.loaders.types import LORA_METADATA

_ALPHA_KEYS = ("lora_alpha", "alpha", "ss_network_alpha")
"""Where a file's metadata holds one alpha for all modules."""
_GGUF_ALPHA = "adapter.lora.alpha"

_MAX_MATCH_ATTEMPTS = 10**8
"""The ways in which a regular expression may have to be tried on a name. Python's matcher cannot be stopped."""
_ONE_CHARACTER = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]", re.DOTALL)
_PLAIN_NAME = re.compile(r"[\w.-]+")
_REPEAT = re.compile(r"[*+]\??|\{[0-9,]*\}\??")


class CostlyPatternError(Exception):
    """A regular expression in a config is invalid, or matching it could take too long."""


class Strength(Struct, frozen=True):
    """The number that scales one module's update, and where it is stated."""

    value: float
    source: str
    is_alpha: bool = True
    """Whether it is still to be divided by the rank. MLX states the quotient."""


class _Overrides:
    """A `rank_pattern` or an `alpha_pattern`. The first pattern that matches a name's end, from a dot on, decides.

    One may name each of many thousand modules. So plain names, whose dots match any character, are looked up: by their
    length, and then by what lies between their dots.
    """

    def __init__(self, patterns: dict[str, object]) -> None:
        self._values = list(patterns.values())
        self._expressions: list[tuple[int, str]] = []
        self._names: dict[int, dict[tuple[int, ...], dict[str, int]]] = {}
        for place, pattern in enumerate(map(str, patterns)):
            if _PLAIN_NAME.fullmatch(pattern):
                dots = tuple(at for at, character in enumerate(pattern) if character == ".")
                self._names.setdefault(len(pattern), {}).setdefault(dots, {})[pattern] = place
            else:
                self._expressions.append((place, rf"(.*\.)?({pattern})"))

    def value_for(self, name: str, default: object) -> object:
        first = len(self._values)
        for start in (0, *(at + 1 for at, character in enumerate(name) if character == ".")):
            for dots, places in self._names.get(len(name) - start, {}).items():
                ending = list(name[start:])
                for at in dots:
                    ending[at] = "."
                first = min(first, places.get("".join(ending), first))
        first = next((place for place, each in self._expressions if place < first and _matches(each, name)), first)
        return self._values[first] if first < len(self._values) else default


class AdapterSettings:
    """Finds each module's settings where a loader would: in the config, or else in the file's metadata."""

    def __init__(self, component: Component, metadata: Mapping[str, str]) -> None:
        self._config, self._metadata = component.config, metadata
        self._diffusers_configs = _diffusers_configs(metadata)
        self._overrides: dict[int, _Overrides] = {}

    def config_of(self, module: str) -> tuple[Mapping[str, Any], str]:
        """Returns the PEFT config that applies to a module, and the module's name as that config knows it."""
        part, _, within = module.partition(".")
        if "lora_alpha" in self._config or not self._diffusers_configs:
            return self._config, bare_module(module)
        if part in self._diffusers_configs:
            return self._diffusers_configs[part], within
        return self._diffusers_configs.get("", self._config), module

    def setting_for(self, config: Mapping[str, Any], name: str, key: str, pattern_key: str) -> float | None:
        """Returns PEFT's `r` or `lora_alpha` for one module, after applying its `rank_pattern` or `alpha_pattern`."""
        if not isinstance(patterns := config.get(pattern_key), dict):
            return as_number(config.get(key))
        if id(patterns) not in self._overrides:
            self._overrides[id(patterns)] = _Overrides(patterns)
        return as_number(self._overrides[id(patterns)].value_for(name, config.get(key)))

    def strength(self, config: Mapping[str, Any], name: str) -> Strength | None:
        """Returns what scales the update of the module or parameter `name`, if anything states it."""
        if (alpha := self.setting_for(config, name, "lora_alpha", "alpha_pattern")) is not None:
            key = "lora_alpha" if alpha == config.get("lora_alpha") else "alpha_pattern"
            where = "the config" if config is self._config else "the file's metadata"
            return Strength(alpha, f"{key} in {where}")
        mlx = self._config.get("lora_parameters")
        if isinstance(mlx, dict) and (scale := as_number(mlx.get("scale"))) is not None:
            return Strength(scale, "lora_parameters.scale in the config", is_alpha=False)
        for key in (*_ALPHA_KEYS, _GGUF_ALPHA):
            with suppress(KeyError, ValueError):
                if (alpha := float(self._metadata[key])) or key != _GGUF_ALPHA:  # to llama.cpp, 0 means unset
                    return Strength(alpha, f"{key} in the file's metadata")
        return None


def _diffusers_configs(metadata: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Returns the PEFT config that diffusers stored for each part of a pipeline; for a lone model, under no name."""
    configs: dict[str, dict[str, Any]] = {}
    with suppress(KeyError, msgspec.DecodeError, RecursionError, UnicodeError):
        for name, value in msgspec.json.decode(metadata[LORA_METADATA], type=dict[str, Any]).items():
            part, _, key = name.rpartition(".")
            configs.setdefault(part, {})[key] = value
    return configs


def as_number(value: object) -> float | None:
    """Returns a config's value if it is a number that a float can hold."""
    return value if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**1023 else None


def stated_ranks(config: Mapping[str, Any]) -> list[int]:
    """Returns the ranks that a PEFT config gives to any module: `r`, and those in `rank_pattern`."""
    pattern = config.get("rank_pattern")
    ranks = [config.get("r"), *(pattern.values() if isinstance(pattern, dict) else ())]
    return [rank for rank in ranks if type(rank) is int] if type(ranks[0]) is int else []


def is_left_out(config: Mapping[str, Any], module: str) -> bool:
    """Whether PEFT would surely give this module no factors under this config. `module` has no wrapper's prefix."""
    targets, excluded, blocks = map(config.get, ("target_modules", "exclude_modules", "layers_to_transform"))
    numbers = [word for word in module.split(".") if word.isdecimal()]
    if config.get("target_parameters") or (config.get("ensure_weight_tying") and not numbers):
        return False  # these adapt modules that the config does not name
    if isinstance(excluded, list) and ends_with_any(module, excluded):
        return True
    with suppress(CostlyPatternError):
        if isinstance(excluded, str) and _matches(excluded, module):
            return True
        if isinstance(targets, str) and targets.lower() != "all-linear":
            return not _matches(targets, module)
    if not isinstance(targets, list) or module in targets:
        return False
    chosen = [blocks] if type(blocks) is int else blocks if isinstance(blocks, list) else []
    return not ends_with_any(module, targets) or (bool(chosen) and set(map(str, chosen)).isdisjoint(numbers))


def _matches(pattern: str, name: str) -> bool:
    """Whether a regular expression from a file matches the whole name."""
    regex, repeats, choices = _compile(pattern)
    if choices * math.comb(len(name) + repeats, repeats) > _MAX_MATCH_ATTEMPTS:
        raise CostlyPatternError
    return bool(regex.fullmatch(name))


@lru_cache(maxsize=2**12)
def _compile(pattern: str) -> tuple[re.Pattern[str], int, int]:
    """Returns a compiled pattern, with the number of its repeats and of the ways through its alternatives."""
    outline = _REPEAT.sub("*", _ONE_CHARACTER.sub("x", pattern)).replace("(?:", "(")
    if ")*" in outline or "(?" in re.sub(r"\(\?<?[=!]", "", outline):
        raise CostlyPatternError  # a repeated group can take exponential time, and a flag can hide one
    choices = 2 ** outline.count("?") * math.prod(part.count("|") + 1 for part in re.split(r"[()]", outline))
    try:
        with warnings.catch_warnings(action="ignore"):
            return re.compile(pattern), outline.count("*"), choices
    except (re.error, OverflowError, RecursionError) as error:
        raise CostlyPatternError from error
