"""Finds the weights in a base model that an adapter's modules stand for."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property

from msgspec import Struct, structs

from tfdebug.analyzers.model.adapters import bare_module, has_task_head
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.architectures.table import architecture_named
from tfdebug.analyzers.model.config import ModelConfig
from tfdebug.analyzers.model.diffusion_names import DENOISER, TEXT_ENCODER, flat_name, split_part
from tfdebug.analyzers.model.matching import match_names
from tfdebug.analyzers.model.roles import (
    MATRICES,
    Role,
    leaf_of,
    module_of,
    names_a_token_table,
    names_a_vocabulary_head,
)
from tfdebug.analyzers.model.transformers_renames import Conversion, conversions_for
from tfdebug.loaders.tensors.checkpoint import Component
from tfdebug.loaders.tensors.dtypes import DTYPES
from tfdebug.loaders.tensors.parameter_names import PEFT_MODEL, without_wrappers
from tfdebug.loaders.tensors.tensor import Shape, Tensor

_TRUNKS = ("model", "transformer", "backbone")
"""What task classes call the model under their head, where they do not use its own name."""
_CONTAINERS = re.compile(r"(?<![^.])(model|language_model|text_model)\.|(?<=\.)(?<!model\.)vision_model\.")
"""The words whose nesting in a multimodal model differs between its classes, and between versions of transformers."""
_NUMBERED_EXPERT = re.compile(r"(?<=experts)\.[0-9]+\..*")
_MAX_CONVERSIONS = 6

Key = tuple[str | None, str]
"""A module's part of a pipeline, and its flat name."""


class Target(Struct):
    """What one adapted module stands for in the base."""

    weights: list[int]
    """Indices into the base's tensors. There are several for a layer's experts, or if the name is ambiguous."""
    has_other_prefix: bool = False
    """Whether the names agree only without a prefix that no loader would remove or add."""
    is_renamed: bool = False
    """Whether one of the two names is llama.cpp's for the other."""


class BaseModel:
    """A model's modules, under each name by which an adapter may know them."""

    def __init__(self, anatomy: Anatomy) -> None:
        self.anatomy = anatomy
        self.config = anatomy.components[0].config if len(anatomy.components) == 1 else {}
        self.shapes: dict[int, Shape] = {}
        """The shapes that weights were given before the adapter was trained, by index."""
        self._names: list[tuple[str | None, str, int]] = []
        for group in anatomy.groups:
            if group.role in MATRICES or group.role is Role.QUANTIZED:
                self._names += [(*self._locate(anatomy.tensors[i].name, group.component), i) for i in group.members]

    def weight(self, index: int) -> Tensor:
        """Returns a tensor's descriptor, in the shape that the adapter knows it in."""
        tensor = self.anatomy.tensors[index]
        return structs.replace(tensor, shape=self.shapes[index]) if index in self.shapes else tensor

    @staticmethod
    def _locate(name: str, component: Component) -> tuple[str | None, str]:
        """Returns the part that a tensor is in, and its name there."""
        if component.prefix:
            folder, _, rest = name.partition("/")
            return split_part(name)[0] or folder, rest
        if not component.config and (in_a_single_file := split_part(name))[0] and not name.startswith("transformer."):
            return in_a_single_file
        by_folder = split_part(os.path.basename(os.path.normpath(component.folder or ".")) + "/")[0]
        return by_folder or (TEXT_ENCODER if "model_type" in component.config else DENOISER), name

    @cached_property
    def parts(self) -> list[str | None]:
        """The parts of a pipeline that it has, the denoiser first. A lone model counts as the part that it could be."""
        return sorted(dict.fromkeys(part for part, _, _ in self._names), key=lambda part: part != DENOISER)

    @cached_property
    def conversions(self) -> list[Conversion]:
        return conversions_for(self.config)[:_MAX_CONVERSIONS]

    @cached_property
    def _spellings(self) -> list[tuple[str | None, str, int]]:
        """Each weight under its stored name, and under those that it may have once transformers has loaded it."""
        names = dict.fromkeys(self._names)
        for conversion in self.conversions:
            names |= dict.fromkeys([(part, conversion.rename(name), index) for part, name, index in names])
        return list(names)

    @cached_property
    def first_words(self) -> set[str]:
        return {name.partition(".")[0] for _, name, _ in self._names}

    def modules(self, respell: Callable[[str], str] = str) -> dict[Key, list[int]]:
        """Returns the weights of each module, named by `respell`."""
        found: dict[Key, dict[int, None]] = defaultdict(dict)
        for part, name, index in self._spellings:
            module = respell(name).rpartition(".")[0]
            for each in {module, _NUMBERED_EXPERT.sub("", module)}:
                found[part, flat_name(each)][index] = None
        return {key: self._main_weights(key[1], list(indices)) for key, indices in found.items()}

    def _main_weights(self, module: str, indices: list[int]) -> list[int]:
        names = [self.anatomy.tensors[index].name for index in indices]
        if module.endswith("experts"):
            return [index for index, name in zip(indices, names, strict=True) if not name.endswith("bias")]
        return [index for index, name in zip(indices, names, strict=True) if leaf_of(name) == "weight"] or indices


def keys_of(module: str, base: BaseModel) -> Iterator[Key]:
    """Yields the keys under which the base may have a module: as it is named, and then within the part it names."""
    bare = bare_module(module)
    yield from ((part, flat_name(bare)) for part in base.parts)
    if not module.startswith(PEFT_MODEL.prefix) and (split := split_part(bare))[0]:
        yield split[0], flat_name(split[1])


def find_targets(adapter: Component, shapes: Mapping[str, Shape], base: BaseModel) -> dict[str, Target]:
    """Returns the target of each module that has one, by the surest way of naming it that finds one.

    `shapes` has the modules, each with the shape of its update, or an empty one if that is not known.
    """
    targets: dict[str, Target] = {}
    for respell_base, respell_adapter in _respellings(adapter, base):
        if not (left := [module for module in shapes if module not in targets]):
            return targets
        modules = base.modules(respell_base)
        for module in left:
            keys = keys_of(respell_adapter(module), base)
            if weights := next(filter(None, map(modules.get, keys)), None):
                targets[module] = Target(weights)
    targets |= _tied([module for module in shapes if module not in targets], base)
    rest = {module: shape for module, shape in shapes.items() if shape and module not in targets}
    return targets | _by_loose_names(rest, base, targets)


def _respellings(adapter: Component, base: BaseModel) -> Iterator[tuple[Callable[[str], str], Callable[[str], str]]]:
    """Yields what to do to the base's names and to the adapter's, for each difference that a loader bridges."""
    model_type = str(base.config.get("model_type", ""))
    has_trunk = any(word in _TRUNKS or word in model_type for word in base.first_words)
    known = architecture_named(ModelConfig(base.config).architecture or "")

    def without_trunk(module: str) -> str:
        word, _, rest = (bare := bare_module(module)).partition(".")
        may_be_trunk = not has_trunk and (known is None or known.naming.prefix in ("", f"{word}."))
        is_trunk = word not in base.first_words and (word in model_type or may_be_trunk)
        return rest if is_trunk and without_wrappers(bare) == bare else module

    def without_containers(name: str) -> str:
        return _CONTAINERS.sub("", bare_module(name) if name.startswith(PEFT_MODEL.prefix) else name)

    yield str, str
    yield str, without_trunk  # the base was saved without its head
    if not has_task_head(adapter):  # the adapter was trained without one
        yield (lambda name: name.partition(".")[2] if name.count(".") > 1 else name), str
    if any(
        isinstance(value, dict) and key.endswith("_config") and "model_type" in value
        for key, value in base.config.items()
    ):
        yield without_containers, without_containers


def _tied(modules: Iterable[str], base: BaseModel) -> dict[str, Target]:
    """Finds the head, or an encoder's own embedding, in the one table that the base stores for all of them."""
    tables = base.anatomy.token_tables
    if len(tables) != 1:
        return {}
    is_head_tied = not base.anatomy.heads and base.config.get("tie_word_embeddings") is not False
    is_shared = module_of(base.anatomy.tensors[tables[0]].name) == "shared"
    words = {module: leaf_of(module) for module in modules if not re.search(r"\.[0-9]+\.", module)}
    return {
        module: Target(tables)
        for module, word in words.items()
        if (is_head_tied and names_a_vocabulary_head(word)) or (is_shared and names_a_token_table(word))
    }


def _by_loose_names(shapes: Mapping[str, Shape], base: BaseModel, found: dict[str, Target]) -> dict[str, Target]:
    """Pairs what is left as `compare` pairs two models: through llama.cpp's names, or without any common prefix."""
    sought = [Tensor(f"{bare_module(name)}.weight", DTYPES["float32"], shape, (), "") for name, shape in shapes.items()]
    taken = {index for target in found.values() for index in target.weights}
    free = [index for index in range(len(base.anatomy.tensors)) if index not in taken] if sought else []
    modules = list(shapes)
    matching = match_names(sought, [base.anatomy.tensors[index] for index in free])
    return {
        modules[index]: Target([free[other]], has_other_prefix=how == "prefix", is_renamed=how == "rename")
        for index, (other, how) in matching.pairs.items()
    }
