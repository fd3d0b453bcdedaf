"""Holds each pair of an adapter's factors against the base, by names and shapes, for `--base`."""

import re
from functools import cached_property
from math import prod
from typing import Literal

from msgspec import Struct

from tfdebug.analyzers.model.adapter_targets import BaseModel, Key, Target, bare_module, find_targets, keys_of
from tfdebug.analyzers.model.adapters import (
    FactorPair,
    adapts_experts,
    find_pairs,
    has_task_head,
    is_left_out,
    matrix_shape,
    ranks_of,
    stated_ranks,
)
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.diffusion_names import split_part
from tfdebug.analyzers.model.experts import expert_count
from tfdebug.analyzers.model.roles import (
    Role,
    leaf_of,
    names_a_task_head,
    names_an_expert,
    names_an_optional_part,
    sibling,
)
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats.quantized.config import quantization_config
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.parameter_names import PEFT_LAYER, PEFT_MODEL
from tfdebug.loaders.tensors.tensor import Shape

ConfigCause = Literal["no prefix", "not targeted", "other rank", "other method"]
"""The causes for which PEFT would not load factors that do fit the base."""
Cause = Literal["other prefix", "other width", "other vocabulary", "fewer blocks", "other model"] | ConfigCause

_CONV1D = ("c_attn", "q_attn", "c_proj", "c_fc")
"""GPT-2's layers, whose weights are inputs by outputs."""
_PROJECTION = re.compile(r"[._](qkv|out|to_[qkv]|to_out[._]0)$")


class ModuleFit(Struct):
    """How one adapted module fits the base. It does if neither `cause` nor `why_unknown` is set."""

    module: str
    tensors: list[str]
    shape: Shape
    """The outputs and the inputs of the weight that the adapter needs."""
    cause: Cause | None = None
    why_unknown: str | None = None
    base_name: str | None = None
    base_shape: Shape | None = None


def fit_adapter(checkpoint: Checkpoint, base: Checkpoint, label: str, *, is_loaded: bool) -> list[ModuleFit]:
    """Returns how each module fits; none for an adapter that is damaged, or is no LoRA.

    `is_loaded` says that PEFT itself has been asked, so that what it would make of the config need not be inferred.
    """
    adapter = Anatomy(checkpoint.tensors, checkpoint.components)
    pairs = [pair for component in adapter.components for pair in find_pairs(adapter, component)]
    if not pairs:
        if checkpoint.is_damaged or any(component.is_adapter for component in checkpoint.components):
            return []
        raise TfdebugError(f"{label}: holds no LoRA factors; --base is for an adapter, and `compare` for two models")
    fitter = _Fitter(adapter, BaseModel(Anatomy(base.tensors, base.components)), pairs)
    fits = [fitter.fit(pair) for pair in pairs]
    if not is_loaded and fitter.component.follows_config and fitter.component.config.get("peft_type") == "LORA":
        for fit, pair in zip(fits, pairs, strict=True):
            fit.cause = fit.cause or fitter.against_config(pair)
        fits += fitter.misshapen_weights()
    return fits + fitter.resized_tables()


class _Fitter:
    """An adapter and a base, with the weights that its modules have there."""

    def __init__(self, adapter: Anatomy, base: BaseModel, pairs: list[FactorPair]) -> None:
        self.adapter, self.base = adapter, base
        self.component = adapter.components[0]
        self.targets = find_targets(adapter, pairs, base)

    def fit(self, pair: FactorPair) -> ModuleFit:
        names = [self.adapter.tensors[index].name for index in (pair.a, pair.b) if index is not None]
        fit = ModuleFit(pair.module, names, matrix_shape(self.adapter, pair) or ())
        if not fit.shape:
            fit.why_unknown = "the factors do not make a matrix"
        elif self.component.config.get("layer_replication") and pair.module not in self.targets:
            fit.why_unknown = "the adapter repeats blocks of the base"
        elif target := self.targets.get(pair.module):
            self._hold_against(fit, pair, target)
        else:
            self._explain_absence(fit)
        return fit

    def against_config(self, pair: FactorPair) -> ConfigCause | None:
        """Returns why PEFT, which builds the adapter from its config, would have no place for these factors."""
        config = self.component.config
        if not pair.module.startswith(PEFT_MODEL.prefix):
            return "no prefix"
        if adapts_experts(pair.module):
            return None
        # In a MultiheadAttention, the output's factors lie within the layer that is targeted.
        if is_left_out(config, bare_module(pair.module.partition(f".{PEFT_LAYER.prefix}")[0])):
            return "not targeted"
        if (ranks := stated_ranks(config)) and not set(ranks_of(self.adapter, pair)).issubset(ranks):
            return "other rank"
        return "other method" if bool(config.get("use_dora")) != (pair.module in self._with_magnitudes) else None

    def misshapen_weights(self) -> list[ModuleFit]:
        """Returns the tensors in the blocks that the adapter saves whole, with another shape than the base's."""
        anatomy, fits = self.base.anatomy, []
        for tensor in self.adapter.tensors:
            index = anatomy.index_of.get(tensor.name.removeprefix(PEFT_MODEL.prefix))
            if index is None or not anatomy.numbers[index] or names_a_task_head(anatomy.group_of(index).pattern):
                continue
            if (shape := self._decoded_shape(index)) and shape != tensor.shape:
                name = anatomy.tensors[index].name
                fits.append(ModuleFit(tensor.name, [tensor.name], tensor.shape, "other width", None, name, shape))
        return fits

    def resized_tables(self) -> list[ModuleFit]:
        """Returns the token tables and heads that the adapter saves whole, with another vocabulary than the base's."""
        anatomy = self.base.anatomy
        if len(anatomy.token_tables) != 1 or anatomy.group_of(anatomy.token_tables[0]).role is Role.QUANTIZED:
            return []
        table = anatomy.tensors[anatomy.token_tables[0]]
        saved = (
            tensor for tensor in self.adapter.tensors if tensor.name.endswith(".weight") and len(tensor.shape) == 2
        )
        words = {bare_module(table.name).rpartition(".")[2], "lm_head"}
        return [
            ModuleFit(tensor.name, [tensor.name], tensor.shape, "other vocabulary", None, table.name, table.shape)
            for tensor in saved
            if leaf_of(bare_module(tensor.name)) in words
            and tensor.shape[1] == table.shape[-1]
            and tensor.shape[0] != table.shape[0]
        ]

    def _hold_against(self, fit: ModuleFit, pair: FactorPair, target: Target) -> None:
        anatomy = self.base.anatomy
        first = target.weights[0]
        fit.base_name, fit.base_shape = anatomy.tensors[first].name, anatomy.tensors[first].shape
        shapes = [shape for index in target.weights if (shape := self._decoded_shape(index))]
        if target.has_other_prefix:
            fit.cause = "other prefix"
        elif not shapes:
            fit.why_unknown = "the base's quantized codes do not show the weight's shape"
        elif adapts_experts(pair.module):
            fit.cause = None if self._fits_experts(pair, fit.shape, shapes, first) else "other width"
        elif not any(self._fits(fit, shape, anatomy.is_token_table(first)) for shape in shapes):
            fit.base_shape = shapes[0]
            is_table = anatomy.is_token_table(first) or first in anatomy.heads
            fit.cause = "other vocabulary" if is_table and shapes[0][-1] in fit.shape else "other width"

    def _decoded_shape(self, index: int) -> Shape | None:
        """Returns a weight's shape. That of MLX's packed codes follows from their scales."""
        anatomy = self.base.anatomy
        tensor, group = anatomy.tensors[index], anatomy.group_of(index)
        if group.role is not Role.QUANTIZED or tensor.dtype.name.startswith("float8"):
            return tensor.shape
        settings = group.component.config.get("quantization") or quantization_config(group.component)
        scales = anatomy.index_of.get(sibling(tensor.name, "scales"))
        if tensor.dtype.name != "uint32" or scales is None or not isinstance(settings, dict):
            return None
        own = settings.get(tensor.name.removesuffix(".weight"))
        group_size = (own if isinstance(own, dict) else settings).get("group_size")
        shape = anatomy.tensors[scales].shape
        return (*shape[:-1], shape[-1] * group_size) if shape and isinstance(group_size, int) else None

    def _fits(self, fit: ModuleFit, weight: Shape, is_table: bool) -> bool:
        """Whether the update has the weight's shape. A kernel may be flattened, or left to a third factor."""
        if fit.shape == weight or (len(fit.shape) != 3 and fit.shape[:2] == weight[:2] and prod(fit.shape[2:]) == 1):
            return True
        if fit.shape[:1] == weight[:1] and prod(fit.shape) == prod(weight):
            return True
        is_transposed = is_table or self.component.config.get("fan_in_fan_out") or leaf_of(fit.module) in _CONV1D
        return bool(is_transposed) and fit.shape == weight[::-1]

    def _fits_experts(self, pair: FactorPair, shape: Shape, weights: list[Shape], first: int) -> bool:
        """Whether the factors suit one of the layer's stacks of experts, which a file may hold one by one.

        PEFT lays each expert's factors side by side, so their rank is a multiple of the number of experts.
        """
        sizes = [sorted(weight[-2:]) for weight in weights]
        sizes += [sorted((2 * weight[0], weight[1])) for weight in weights if len(weight) == 2]  # gate and up, fused
        experts = expert_count(self.base.anatomy, first) or 1
        return sorted(shape) in sizes and all(rank % experts == 0 for rank in ranks_of(self.adapter, pair))

    def _explain_absence(self, fit: ModuleFit) -> None:
        """Sets the likely cause for a module that the base lacks, unless a loader may yet find it."""
        bare = bare_module(fit.module)
        part = None if fit.module.startswith(PEFT_MODEL.prefix) else split_part(bare)[0]
        is_outside_blocks = not re.search(r"[._][0-9]+[._]", bare)
        is_new_head = has_task_head(self.component) and names_a_task_head(bare) and "lm_head" not in bare
        if is_outside_blocks and self.targets and (is_new_head or names_an_optional_part(bare)):
            return  # the task's class adds it to the base
        if self._is_of_a_known_kind(fit.module):
            fit.cause = "fewer blocks"
        elif any(leaf_of(bare) in conversion.rebuilt for conversion in self.base.conversions):
            fit.why_unknown = "transformers builds such a weight from others as it loads; --load checks it"
        elif (names_an_expert(bare) or "switch_mlp" in bare) and self._has_experts:
            fit.why_unknown = "the base stores its experts in another layout"
        elif part and part not in self.base.parts and len(self.base.anatomy.components) == 1 and self.targets:
            fit.why_unknown = f"the base has no {part}; give --base the whole pipeline"
        elif self._may_be_converted(bare, part) and self._widths.issuperset(fit.shape[1:2]):
            fit.why_unknown = "the base names its modules in another layout, which some loaders convert"
        else:
            fit.cause = "other model"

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
    def _with_magnitudes(self) -> set[str]:
        """The modules that have DoRA's vector."""
        splits = (tensor.name.partition(".lora_magnitude_vector") for tensor in self.adapter.tensors)
        return {module for module, found, _ in splits if found}

    @cached_property
    def _found_parts(self) -> set[str | None]:
        return {split_part(module)[0] for module in self.targets}

    @cached_property
    def _found_kinds(self) -> set[str]:
        return set(map(_without_numbers, self.targets))

    @cached_property
    def _base_kinds(self) -> set[Key]:
        return {(part, _without_numbers(name)) for part, name in self.base.modules()}

    @cached_property
    def _has_experts(self) -> bool:
        return any(
            names_an_expert(group.pattern) or "switch_mlp" in group.pattern for group in self.base.anatomy.groups
        )

    @cached_property
    def _widths(self) -> set[int]:
        return self.base.anatomy.sizes_in(self.base.anatomy.groups)


def _without_numbers(name: str) -> str:
    return re.sub(r"(?<![^._])[0-9]+(?![^._])", "*", name)
