"""Holds each pair of an adapter's factors against the base, by names and shapes, for `--base`."""

from math import prod
from typing import Literal

from msgspec import Struct

from tfdebug.analyzers.model.adapter_absences import Absences
from tfdebug.analyzers.model.adapter_placement import place_updates
from tfdebug.analyzers.model.adapter_settings import is_left_out, stated_ranks
from tfdebug.analyzers.model.adapter_targets import BaseModel, Target, find_targets
from tfdebug.analyzers.model.adapter_updates import Update, find_updates
from tfdebug.analyzers.model.adapters import FactorPair, adapts_experts, bare_module, ranks_of
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.experts import expert_count
from tfdebug.analyzers.model.roles import Role, leaf_of, names_a_task_head
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.parameter_names import PEFT_LAYER, PEFT_MODEL
from tfdebug.loaders.tensors.tensor import Shape

ConfigCause = Literal["no prefix", "not targeted", "other rank", "other method"]
"""The causes for which PEFT would not load factors that do fit the base."""
Cause = Literal["other prefix", "other width", "other vocabulary", "fewer blocks", "other model"] | ConfigCause

_CONV1D = ("c_attn", "q_attn", "c_proj", "c_fc")
"""GPT-2's layers, whose weights are inputs by outputs."""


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
    updates = [each for part in adapter.components for each in find_updates(adapter, part, checkpoint.metadata)]
    if not updates:
        if checkpoint.is_damaged or any(component.is_adapter for component in checkpoint.components):
            return []
        raise TfdebugError(f"{label}: holds no LoRA factors; --base is for an adapter, so use `compare` for two models")
    fitter = _Fitter(adapter, BaseModel(Anatomy(base.tensors, base.components)), updates)
    fits = [fitter.fit(update) for update in updates]
    if not is_loaded and fitter.component.follows_config and fitter.component.config.get("peft_type") == "LORA":
        for fit, update in zip(fits, updates, strict=True):
            fit.cause = fit.cause or fitter.against_config(update)
        fits += fitter.misshapen_weights()
    return fits + fitter.resized_tables()


class _Fitter:
    """An adapter and a base, with the weights that its modules have there."""

    def __init__(self, adapter: Anatomy, base: BaseModel, updates: list[Update]) -> None:
        self.adapter, self.base = adapter, base
        self.component = adapter.components[0]
        self.targets = find_targets(self.component, {update.module: update.shape for update in updates}, base)
        self.absences = Absences(self.component, base, self.targets)
        elsewhere = place_updates([each for each in updates if each.module not in self.targets], self.component, base)
        self.in_stacks = {each.update.module for each in elsewhere if each.is_in_a_stack}
        """The modules of single experts that fit the stack in which the base holds them."""

    def fit(self, update: Update) -> ModuleFit:
        fit = ModuleFit(
            update.module, [self.adapter.tensors[index].name for index in update.pair.indices], update.shape
        )
        if not fit.shape:
            fit.why_unknown = "the shapes of the LoRA factors do not fit each other"
        elif target := self.targets.get(update.module):
            self._hold_against(fit, update.pair, target)
        elif update.module not in self.in_stacks:
            absence = self.absences.explain(update.module, update.shape)
            fit.cause, fit.why_unknown = absence.cause, absence.why_unknown
        return fit

    def against_config(self, update: Update) -> ConfigCause | None:
        """Returns why PEFT, which builds the adapter from its config, would have no place for these factors."""
        config, pair = self.component.config, update.pair
        if not pair.module.startswith(PEFT_MODEL.prefix):
            return "no prefix"
        if adapts_experts(pair.module):
            return None
        # In a MultiheadAttention, the output's factors lie within the layer that is targeted.
        if is_left_out(config, bare_module(pair.module.partition(f".{PEFT_LAYER.prefix}")[0])):
            return "not targeted"
        if (ranks := stated_ranks(config)) and not set(ranks_of(self.adapter, pair)).issubset(ranks):
            return "other rank"
        return "other method" if bool(config.get("use_dora")) != ("magnitude" in update.extras) else None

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
        """Returns a weight's shape; None if it is packed codes that are not decoded."""
        tensor, group = self.base.anatomy.tensors[index], self.base.anatomy.group_of(index)
        return tensor.shape if group.role is not Role.QUANTIZED or tensor.dtype.name.startswith("float8") else None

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
