"""Restates the variables of a Keras optimizer as a torch optimizer's `state_dict()`."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tfdebug.loaders.formats.hdf5.keras_names import OPTIMIZER
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

Slots = dict[str, Tensor]

_METRIC = re.compile(r"(?:^|[/_])(?:metrics|loss_tracker)/")
_DEFAULTS = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7}


def keras_state(checkpoint: Checkpoint, reader: Reader) -> dict[str, Any] | None:
    """Returns the state of a checkpoint's Keras optimizer in torch's form, or None if it has none.

    Keras saves a counter, perhaps the rate, and then the slots. Only the class and its config say what they are.
    """
    saved = [t for t in checkpoint.other_tensors if t.name.startswith(OPTIMIZER) and not _METRIC.search(t.name)]
    scalars = [t for t in saved if not t.shape and not t.unreadable]
    counters = [int(reader.values(t, 0, 1)[0]) for t in scalars if t.dtype.kind == "int"]
    rates = [float(reader.values(t, 0, 1)[0]) for t in scalars if t.dtype.kind == "float"]
    if not counters:
        return None
    config = checkpoint.optimizer_config
    slots = [t for t in saved if t.shape]
    # A wrapper or a second optimizer brings another counter, and averaging or accumulation more slots.
    is_plain = len(counters) == 1 and not config.get("use_ema") and not config.get("gradient_accumulation_steps")
    known = _name_slots(config, slots, counters[0]) if is_plain else None
    parameters, settings = known or ([{"slot": slot} for slot in slots], {})
    rate = rates[0] if known and rates else config.get("learning_rate")
    return {
        "state": {str(id): own for id, own in enumerate(parameters)},
        "param_groups": [{"params": list(range(len(parameters))), "step": counters[0], "lr": rate, **settings}],
    }


def _name_slots(config: Mapping[str, Any], slots: list[Tensor], step: int) -> tuple[list[Slots], dict[str, Any]] | None:
    """Returns each parameter's slots and the settings, if the class is known and the shapes bear that out."""
    stated = {key: value for key in _DEFAULTS if isinstance(value := config.get(key), int | float)}
    beta1, beta2, eps = (_DEFAULTS | stated).values()
    is_stated = "learning_rate" in config
    columns: dict[str, Sequence[Tensor]]
    settings: dict[str, Any]
    match str(config.get("class_name")).lower().replace("_", ""):
        case "adam" | "adamw" if 0 <= beta2 < 1 and step > 0:
            kinds = ["exp_avg", "exp_avg_sq"]
            if config.get("amsgrad"):
                kinds.append("max_exp_avg_sq")
            columns = _kind_by_kind(slots, kinds)
            count = len(slots) // len(kinds)
            if not (slots and slots[0].name.endswith("/m")):  # since Keras 2.11, the two moments alternate
                columns |= {"exp_avg": slots[: 2 * count : 2], "exp_avg_sq": slots[1 : 2 * count : 2]}
            # Keras adds epsilon before the bias correction.
            settings = {"betas": [beta1, beta2], "eps": eps / math.sqrt(1 - beta2**step), "is_assumed": not is_stated}
            if not is_stated and _may_have_third_slot(slots):
                return None
        case "sgd" if is_stated and not config.get("momentum"):  # Keras 2 saves slots that it never uses
            return [], {}
        case "sgd" if is_stated:
            columns, settings = {"momentum_buffer": slots}, {"buffer_holds_rate": True}
        case "rmsprop" if is_stated:
            has = {"square_avg": True, "momentum_buffer": config.get("momentum"), "grad_avg": config.get("centered")}
            columns = _kind_by_kind(slots, [kind for kind in has if has[kind]])
            settings = {"alpha": config.get("rho"), "buffer_holds_rate": True}
        case "lion":
            columns, settings = {"exp_avg": slots}, {"betas": [beta1, beta2]}
        case _:
            return None
    if sum(map(len, columns.values())) != len(slots) or len({_shapes(each) for each in columns.values()}) > 1:
        return None
    return [dict(zip(columns, own, strict=True)) for own in zip(*columns.values(), strict=True)], settings


def _shapes(slots: Sequence[Tensor]) -> tuple[tuple[int, ...], ...]:
    return tuple(slot.shape for slot in slots)


def _kind_by_kind(slots: list[Tensor], kinds: list[str]) -> dict[str, Sequence[Tensor]]:
    """Splits slots that are stored one kind after another."""
    count = len(slots) // len(kinds)
    return {kind: slots[place * count : (place + 1) * count] for place, kind in enumerate(kinds)}


def _may_have_third_slot(slots: list[Tensor]) -> bool:
    """Whether Adam may have a third slot for each parameter, before or after its moments."""
    third, shapes = len(slots) // 3, _shapes(slots)
    return len(slots) % 3 == 0 and (shapes[:third] == shapes[third::2] or shapes[:-third:2] == shapes[-third:])
