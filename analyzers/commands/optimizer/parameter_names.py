"""Names the parameters that an optimizer knows only by position, where that is safe.

A wrong name is worse than none.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from tfdebug.analyzers.commands.optimizer.model_order import Order, possible_orders
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.roles import RUNNING_STATS, Role, names_frequencies
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.tensor import Shape, Tensor

Group = Sequence[Shape | None]
"""The shapes of a group's parameters. One that has no state yet has None."""
_Names = dict[tuple[int, int], Tensor]
"""The weights that are certain, by group and place within it."""


def infer_names(groups: Sequence[Group], weights: Checkpoint, anatomy: Anatomy) -> list[list[Tensor | None]]:
    """Returns the weight that each parameter of one optimizer must be.

    A group keeps the model's order, but may skip any weights. A parameter is named only if every way to fit the group
    into that order agrees on it. Without an order that fits, only a shape that occurs once gives a name.
    """
    unique = {tensor.boxes: tensor for tensor in reversed(weights.tensors)}  # the first of tied names
    candidates = [t for t in weights.tensors if (not t.boxes or unique[t.boxes] is t) and _is_parameter(t, anatomy)]
    uses = Counter(shape for group in groups for shape in group if shape is not None)
    holders = Counter(tensor.shape for tensor in candidates)
    lacking = uses - holders
    names: _Names = {}
    if can_supply(candidates, uses.elements()):
        usable = [tensor for tensor in candidates if tensor.shape not in lacking]
        fits = [_fit_groups(groups, order, is_whole=not lacking) for order in possible_orders(usable, weights)]
        first, *others = [each for each in fits if each is not None] or [{}]
        names = {place: tensor for place, tensor in first.items() if all(each.get(place) is tensor for each in others)}
    alone = {tensor.shape: tensor for tensor in candidates if holders[tensor.shape] == uses[tensor.shape] == 1}
    if 2 * lacking.total() > uses.total():  # it trained another model, so a shape matches by chance
        alone = {}
    return [
        [
            names.get((number, place)) or (None if shape is None else alone.get(shape))
            for place, shape in enumerate(group)
        ]
        for number, group in enumerate(groups)
    ]


def can_supply(tensors: Iterable[Tensor], shapes: Iterable[Shape]) -> bool:
    """Whether there is a tensor for each vector and matrix. Stacked experts are often saved one by one."""
    return not Counter(shape for shape in shapes if len(shape) in (1, 2)) - Counter(each.shape for each in tensors)


def _is_parameter(tensor: Tensor, anatomy: Anatomy) -> bool:
    role = anatomy.group_of(anatomy.index_of[tensor.name]).role
    return role not in (*RUNNING_STATS, Role.MASK, Role.INDEX) and not names_frequencies(tensor.name)


def _fit_groups(groups: Sequence[Group], order: Order, *, is_whole: bool) -> _Names | None:
    """Returns what is certain if the model had this order, or None if it cannot have had it.

    `is_whole` says that each parameter is among the order's tensors.
    """
    used = {shape for group in groups for shape in group}
    chains_of: dict[Shape | None, set[int]] = defaultdict(set)
    for number, chain in enumerate(order):
        for tensor in chain:
            chains_of[tensor.shape].add(number)
    if is_whole and len(order) == 1:
        chains_of[None] = {0}
    members: dict[tuple[int, int], list[int]] = defaultdict(list)
    for number, group in enumerate(groups):
        for place, shape in enumerate(group):
            if len(chains_of[shape]) == 1:  # nothing says which chain a shape of several is from
                members[number, min(chains_of[shape])].append(place)
    names: _Names = {}
    for _ in range(2 if len(groups) > 1 else 1):  # what one group is sure to hold, the others cannot
        owners = {tensor.name: number for (number, _), tensor in names.items()}
        for (number, chain_number), places in members.items():
            free = [
                tensor
                for tensor in order[chain_number]
                if owners.get(tensor.name, number) == number and (None in used or tensor.shape in used)
            ]
            if (found := _fit_both_ways([groups[number][place] for place in places], free)) is None:
                return None
            names |= {(number, place): tensor for place, tensor in zip(places, found, strict=True) if tensor}
    return names


def _fit_both_ways(shapes: Group, chain: Sequence[Tensor]) -> list[Tensor | None] | None:
    """Returns the tensors on which the earliest and the latest fit agree, or None if the shapes do not fit."""
    earliest = _fit(shapes, chain)
    if len(earliest) < len(shapes):
        return None
    latest = _fit(shapes[::-1], chain[::-1])[::-1]
    return [first if first is last else None for first, last in zip(earliest, latest, strict=True)]


def _fit(shapes: Group, chain: Sequence[Tensor]) -> list[Tensor]:
    """Gives each shape the next tensor in `chain` that has it. The result is short if they do not all fit."""
    remaining = iter(chain)
    found = []
    for shape in shapes:
        if (tensor := next((each for each in remaining if shape in (None, each.shape)), None)) is None:
            break
        found.append(tensor)
    return found
