"""Finds the model that each optimizer trains, and the weight of each of its parameters."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from msgspec import structs

from tfdebug.analyzers.commands.optimizer.parameter_names import can_supply, infer_names
from tfdebug.analyzers.commands.optimizer.rules import Parameter
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.matching import match_live_names
from tfdebug.loaders.checkpoints.optimizers.models import are_alike
from tfdebug.loaders.checkpoints.optimizers.state import StoredModel, StoredOptimizer


def find_weights(parameters: Sequence[Parameter], models: Sequence[StoredModel]) -> None:
    """Gives each parameter its weight and role: by name if the state has names, or else by order and shape."""
    anatomies: dict[StoredModel, Anatomy] = {}
    for _, members in groupby(parameters, key=lambda each: id(each.optimizer)):
        own = list(members)
        if (model := _model_of(own[0].optimizer, own, models)) is None:
            continue
        weights = model.checkpoint
        anatomy = anatomies[model] = anatomies.get(model) or Anatomy(weights.tensors, weights.components)
        if named := [each for each in own if each.state.name]:
            _match_by_name(named, anatomy)
        elif not (weights.is_damaged or weights.is_partition or weights.part_of or own[0].optimizer.is_partition):
            _match_by_order(own, model, anatomy)
        for each in own:
            each.role = anatomy.group_of(anatomy.index_of[each.weight.name]).role if each.weight else None
            if each.stats.name:
                each.stats.name = model.prefix + each.stats.name
    claims = Counter(each.stats.name for each in parameters)
    for each in parameters:
        if each.stats.name_is_inferred and claims[each.stats.name] > 1:
            each.weight = each.role = each.stats.name = None
            each.stats.name_is_inferred = False


def _model_of(
    optimizer: StoredOptimizer, parameters: Sequence[Parameter], models: Sequence[StoredModel]
) -> StoredModel | None:
    """Returns the model that has the optimizer's shapes. If several have, it is the one that is named like it."""
    whole = [model for model in models if not model.is_part]
    shapes = [each.stats.shape for each in parameters if each.stats.shape is not None]
    has_names = any(each.state.name for each in parameters)
    alike = [model for model in (whole if has_names else models) if are_alike(optimizer.tag, model.tag)]
    for candidates in (alike, whole):
        if len(fitting := [model for model in candidates if can_supply(model.checkpoint.tensors, shapes)]) == 1:
            return fitting[0]
    if optimizer.may_lack_model:
        return None
    fallback = whole if len(whole) == 1 else (alike or whole[:1]) if has_names else []
    return fallback[0] if fallback else None


def _match_by_name(parameters: Sequence[Parameter], anatomy: Anatomy) -> None:
    if not anatomy.tensors:
        return
    template = anatomy.tensors[0]
    live = [structs.replace(template, name=each.stats.label, shape=each.stats.shape or ()) for each in parameters]
    for index, other in match_live_names(live, anatomy.tensors).items():
        parameters[index].weight = anatomy.tensors[other]


def _match_by_order(parameters: Sequence[Parameter], model: StoredModel, anatomy: Anatomy) -> None:
    groups = [[each.stats.shape for each in group] for _, group in groupby(parameters, lambda each: each.state.group)]
    found = (tensor for group in infer_names(groups, model.checkpoint, anatomy) for tensor in group)
    for each, weight in zip(parameters, found, strict=True):
        if weight is not None:
            each.weight = weight
            each.stats.name = weight.name
            each.stats.name_is_inferred = True
