"""Tells which algorithm saved a parameter's state. torch does not save the class, so slots and settings must.

Many optimizers keep other things under the names of Adam's slots. So one is known only by settings that its own
implementation writes, and anything else is unknown.
"""

import re
from functools import lru_cache

from tfdebug.analyzers.commands.optimizer.report import Algorithm
from tfdebug.loaders.checkpoints.optimizers.state import ParameterState

MASTER_SLOTS = frozenset({"fp32_param", "param", "master_param"})
"""The float32 copy of a weight, which Megatron keeps among the slots."""

_MOMENTS = frozenset({"exp_avg", "exp_avg_sq"})
_ADAM_MARKS = frozenset({"amsgrad", "bias_correction", "correct_bias", "use_muon"})
"""Written by torch's and timm's Adam; the fused ones of Apex and DeepSpeed; transformers 4's; the Adam beside Muon."""
_PLAIN_SETTINGS = re.compile(r"betas|eps|step|weight_decay|(\w+_)?(lr|name)|(lr|wd)_(scale|mult)|is_\w+|\w+_momentum")
"""Adam's own settings, and those that schedulers and scripts add to any group."""
_OTHER_ALGORITHMS = re.compile(
    r"trust_\w+|always_adapt|max_coeff|max_unorm|grad_averaging|max_grad_norm"  # LAMB, LARS and NovoGrad
    r"|clip_exp|clip_lambda|decoupled"  # ADOPT
    r"|update_proj_gap|scale_type|wd_ratio|final_lr|momentum_decay"  # GaLore, APOLLO, AdamP, AdaBound, NAdam
    r"|weight_decouple|fixed_decay"  # pytorch-optimizer, whose classes keep most of their switches out of the groups
)


def algorithm_of(state: ParameterState) -> Algorithm | None:
    """Returns the algorithm, or None for a parameter that has no state yet."""
    if not state.slots:
        return None
    slots, settings = frozenset(state.slots.keys() - MASTER_SLOTS), state.settings.keys()
    if slots == {"momentum_buffer"} and ("ns_steps" in settings or state.settings.get("use_muon") is True):
        return "muon"
    if state.library == "keras":
        return _of_keras(slots)
    if state.library == "bitsandbytes":
        return _of_bitsandbytes(state, slots)
    if _names_another_algorithm(tuple(settings)) or state.other_keys - {"RMS"}:
        return "unknown"
    if slots - {"max_exp_avg_sq"} == _MOMENTS and state.betas and "eps" in settings:
        return _of_two_moments(state)
    if slots in ({"row_var", "col_var"}, {"variance"}) and settings >= {"beta2_decay", "d"}:
        return "adafactor"
    factors = slots - {"RMS", "exp_avg"}
    if factors in ({"exp_avg_sq_row", "exp_avg_sq_col"}, {"exp_avg_sq"}) and settings >= {"clip_threshold", "beta1"}:
        return "adafactor"
    if slots - {"momentum_buffer", "grad_avg"} == {"square_avg"} and settings >= {"alpha", "centered"}:
        return "rmsprop"
    if slots == {"momentum_buffer"} and settings >= {"momentum", "dampening"}:
        return "sgd"
    return "lion" if slots == {"exp_avg"} and _has_lions_settings(state) else "unknown"


def assumption_about(state: ParameterState, algorithm: Algorithm | None) -> str | None:
    """Returns what had to be assumed, or could not be told, because several optimizers save the same keys."""
    if state.settings.get("is_assumed"):
        return "this Keras file states no betas or epsilon; Adam's defaults were assumed"
    if algorithm == "adam" and may_be_radam(state):
        return "Adam was assumed; timm's RAdamLegacy saves these same keys, so no update is computed for early steps"
    if algorithm == "adam" and not state.library and _has_only_plain_settings(state):
        return "the groups hold only the settings that Adam shares with its variants; Adam was assumed"
    return None


def may_be_radam(state: ParameterState) -> bool:
    """Whether a state is saved as both a script's own Adam and timm's RAdamLegacy save it."""
    is_plain = "weight_decay" in state.settings and _has_only_plain_settings(state)
    return is_plain and not (state.library or state.step_is_tensor)


@lru_cache(maxsize=64)
def _names_another_algorithm(settings: tuple[str, ...]) -> bool:
    return any(map(_OTHER_ALGORITHMS.fullmatch, settings))


def _has_only_plain_settings(state: ParameterState) -> bool:
    return all(map(_PLAIN_SETTINGS.fullmatch, state.settings))


def _of_two_moments(state: ParameterState) -> Algorithm:
    if not _ADAM_MARKS.isdisjoint(state.settings):
        return "adam"
    if state.settings.keys() >= {"foreach", "differentiable"}:  # torch's own, and all of its Adams have `amsgrad`
        return "radam"
    return "adam" if _has_only_plain_settings(state) else "unknown"


def _has_lions_settings(state: ParameterState) -> bool:
    """Whether it has two betas and no epsilon. bitsandbytes' SGD keeps its dampening as a second, smaller beta."""
    return state.betas is not None and 0 < state.betas[0] <= state.betas[1] and not state.setting("eps")


def _of_bitsandbytes(state: ParameterState, slots: frozenset[str]) -> Algorithm:
    """Its LAMB has a third slot, and its AdEMAMix a third beta."""
    if slots == _MOMENTS and state.betas:
        return "adam"
    return "lion" if slots == {"exp_avg"} and _has_lions_settings(state) else "unknown"


def _of_keras(slots: frozenset[str]) -> Algorithm:
    """Keras saves its class, from which the loader has named the slots."""
    by_slot: dict[str, Algorithm] = {"exp_avg_sq": "adam", "square_avg": "rmsprop", "momentum_buffer": "sgd"}
    by_slot["exp_avg"] = "lion"
    return next((algorithm for slot, algorithm in by_slot.items() if slot in slots), "unknown")
