"""Tells why a base lacks a module that an adapter has: it is the wrong base, or a loader may yet find the module."""

import re
from collections.abc import Collection
from functools import cached_property
from typing import Literal

from msgspec import Struct

from tfdebug.analyzers.model.adapter_targets import BaseModel, Key, keys_of
from tfdebug.analyzers.model.adapters import bare_module, has_task_head
from tfdebug.analyzers.model.diffusion_names import split_part
from tfdebug.analyzers.model.roles import leaf_of, names_a_task_head, names_an_expert, names_an_optional_part
from tfdebug.loaders.tensors.checkpoint import Component
from tfdebug.loaders.tensors.parameter_names import PEFT_MODEL
from tfdebug.loaders.tensors.tensor import Shape

_PROJECTION = re.compile(r"[._](qkv|out|to_[qkv]|to_out[._]0)$")


class Absence(Struct, frozen=True):
    """Why the base lacks a module. Neither field is set if the task's class adds the module to the base."""

    cause: Literal["fewer blocks", "other model"] | None = None
    why_unknown: str | None = None


class Absences:
    """An adapter and a base, with the names of the modules that the base does have."""

    def __init__(self, component: Component, base: BaseModel, found: Collection[str]) -> None:
        self.component, self.base, self.found = component, base, found

    def explain(self, module: str, shape: Shape) -> Absence:
        """Returns the likely cause for a module that the base lacks, unless a loader may yet find it."""
        if self.component.config.get("layer_replication"):
            return Absence(why_unknown="the adapter repeats blocks of the base")
        bare = bare_module(module)
        part = None if module.startswith(PEFT_MODEL.prefix) else split_part(bare)[0]
        is_outside_blocks = not re.search(r"[._][0-9]+[._]", bare)
        is_new_head = has_task_head(self.component) and names_a_task_head(bare) and "lm_head" not in bare
        if is_outside_blocks and self.found and (is_new_head or names_an_optional_part(bare)):
            return Absence()
        if self._is_of_a_known_kind(module):
            return Absence("fewer blocks")
        if any(leaf_of(bare) in conversion.rebuilt for conversion in self.base.conversions):
            why = "transformers builds such a weight from others as it loads; `inspect --load` checks that it fits"
        elif names_an_expert(bare) and self._has_experts:
            why = "the base stores its experts in another layout"
        elif part and part not in self.base.parts and len(self.base.anatomy.components) == 1 and self.found:
            why = f"the base has no {part}; give the whole pipeline"
        elif self._may_be_converted(bare, part) and self._widths.issuperset(shape[1:2]):
            why = "the base names its modules in another layout, which some loaders convert"
        else:
            return Absence("other model")
        return Absence(why_unknown=why)

    def _may_be_converted(self, module: str, part: str | None) -> bool:
        """Whether this may be the name that a diffusion model's authors use, where the base has diffusers', or back.

        Such layouts share no name, or differ only in how they fuse and name the attention's projections.
        """
        if part not in self.base.parts or "peft_type" in self.component.config:
            return False
        return part not in self._found_parts or bool(_PROJECTION.search(module))

    def _is_of_a_known_kind(self, module: str) -> bool:
        """Whether the base has this module under other block numbers."""
        keys = {(part, _without_numbers(name)) for part, name in keys_of(module, self.base)}
        return _without_numbers(module) in self._found_kinds or not keys.isdisjoint(self._base_kinds)

    @cached_property
    def _found_parts(self) -> set[str | None]:
        return {split_part(module)[0] for module in self.found}

    @cached_property
    def _found_kinds(self) -> set[str]:
        return set(map(_without_numbers, self.found))

    @cached_property
    def _base_kinds(self) -> set[Key]:
        return {(part, _without_numbers(name)) for part, name in self.base.modules()}

    @cached_property
    def _has_experts(self) -> bool:
        return any(names_an_expert(group.pattern) for group in self.base.anatomy.groups)

    @cached_property
    def _widths(self) -> set[int]:
        return self.base.anatomy.sizes_in(self.base.anatomy.groups)


def _without_numbers(name: str) -> str:
    return re.sub(r"(?<![^._])[0-9]+(?![^._])", "*", name)
