"""Finds the part of a base's weight that each update is added to, and which way round."""

import re
from collections.abc import Sequence
from math import prod

from msgspec import Struct

from tfdebug.analyzers.model.adapter_targets import BaseModel, find_targets
from tfdebug.analyzers.model.adapter_updates import Product, Update, as_matrix, layer_of
from tfdebug.analyzers.model.adapters import is_embedding_factor
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.checkpoint import Component
from tfdebug.loaders.tensors.tensor import Shape, Tensor

_OF_ONE_EXPERT = re.compile(r"(.*experts)\.([0-9]{1,6})\.(\w+)(?:\.weight)?")
_HALVES = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}
"""Where transformers puts an expert's own matrices in `gate_up_proj`."""
_DOWN = re.compile(r"down|w2|fc2|output_linear")
_TRANSPOSED_STACKS = ("gpt_oss", "aria")
"""The model types whose stacks are inputs by outputs, for an adapter whose shapes do not show it."""


class Placement(Struct, frozen=True):
    """A product, and the block of a weight that it is added to."""

    product: Product
    weight: int
    """An index into the base's tensors."""
    expert: int | None = None
    """The expert that the product is for, if the update has one for each."""
    layer: int | None = None
    """The index along the first axis of a weight that is a stack."""
    origin: tuple[int, int] = (0, 0)
    """The block's first row and column."""


class Placed(Struct):
    """Where an update goes."""

    update: Update
    weights: list[int]
    """The tensors of the base that the module stands for; none if it has no such module."""
    placements: list[Placement] = []
    """Empty if the update is unknown, or fits none of the weights."""
    doubt: str | None = None
    """Why the placements may be wrong, if so."""

    @property
    def is_in_a_stack(self) -> bool:
        return any(each.layer is not None for each in self.placements)


def block_of(tensor: Tensor, layer: int | None, origin: tuple[int, int], shape: tuple[int, int]) -> Tensor:
    """Returns a view of a block of a weight, as a matrix."""
    matrix = tensor if layer is None else layer_of(tensor, layer)
    return as_matrix(matrix, shape[0]) if matrix.count == shape[0] * shape[1] else views.window(matrix, shape, origin)


def place_updates(updates: Sequence[Update], adapter: Component, base: BaseModel) -> list[Placed]:
    """Finds where in the base each update goes."""
    targets = find_targets(adapter, {update.module: update.shape for update in updates}, base)
    owners = {u.module: found[1] for u in updates if (found := _OF_ONE_EXPERT.fullmatch(u.module))}
    stacks = find_targets(adapter, {owner: () for module, owner in owners.items() if module not in targets}, base)
    placed, ways = [], []
    for update in updates:
        target = targets.get(update.module) or stacks.get(owners.get(update.module, ""))
        placed.append(Placed(update, target.weights if target else []))
        if target and target.is_renamed:
            placed[-1].doubt = "one side has llama.cpp's names, and its converter reorders rows"
        is_in_a_stack = target is not None and update.module not in targets
        ways.append([_place(placed[-1], base, is_in_a_stack, flip) if update.stacked else [] for flip in (False, True)])

    # A square update fits either way round, and goes the way that the others of its kind must.
    forced: dict[object, set[bool]] = {}
    for each, (straight, flipped) in zip(placed, ways, strict=True):
        if bool(straight) != bool(flipped):
            forced.setdefault(_kind(each, base), set()).add(bool(flipped))
    for each, (straight, flipped) in zip(placed, ways, strict=True):
        is_flipped = bool(flipped)
        if straight and flipped:
            is_flipped = _is_square_flipped(each, forced.get(_kind(each, base), set()), adapter, base)
        each.placements = flipped if is_flipped else straight
    return placed


def _kind(placed: Placed, base: BaseModel) -> tuple[bool, bool]:
    """Returns whether an update is of experts, and whether it is in a block. Each kind is stored in one way."""
    return placed.update.experts is not None, bool(base.anatomy.numbers[placed.weights[0]])


def _is_square_flipped(placed: Placed, forced: set[bool], adapter: Component, base: BaseModel) -> bool:
    update = placed.update
    if is_embedding_factor(update.product().left.name):
        return False
    if len(forced) == 1:
        return True in forced
    if update.experts is None:
        return bool(adapter.config.get("fan_in_fan_out"))
    if update.parameter:
        placed.doubt = "the experts are square, and the update's orientation cannot be determined"
    return base.config.get("model_type") in _TRANSPOSED_STACKS


def _place(placed: Placed, base: BaseModel, is_in_a_stack: bool, flip: bool) -> list[Placement]:
    """Returns the placements of an update as it is, or transposed; none if it does not fit so."""
    update = placed.update
    weights = {index: base.weight(index) for index in placed.weights}
    if is_in_a_stack:
        return _one_expert_in_a_stack(update, weights, flip)
    if update.experts is None:
        product = _oriented(update.product(), flip)
        fitting = (index for index, weight in weights.items() if _is_shaped(weight.shape, product.shape, flip))
        return [Placement(product, index) for index in fitting][:1]
    if update.parameter:
        is_down = bool(_DOWN.search(update.parameter))
        weights = {i: w for i, w in weights.items() if _is_down(w) == is_down} or weights
    products = [_oriented(update.product(expert), flip) for expert in range(update.experts)]
    for index, weight in weights.items():
        if weight.shape == (update.experts, *products[0].shape):
            return [Placement(product, index, expert, expert) for expert, product in enumerate(products)]
    return _stack_in_single_experts(products, weights)


def _oriented(product: Product, flip: bool) -> Product:
    return product.transposed() if flip else product


def _is_shaped(weight: Shape, matrix: tuple[int, int], flip: bool) -> bool:
    """Whether a weight is this matrix, or a kernel that flattens to it."""
    return len(weight) >= 2 and (weight[0], prod(weight[1:])) == matrix and not (flip and len(weight) > 2)


def _is_down(weight: Tensor) -> bool:
    return bool(_DOWN.search(".".join(weight.name.split(".")[-2:])))


def _one_expert_in_a_stack(update: Update, weights: dict[int, Tensor], flip: bool) -> list[Placement]:
    """Places the update of one expert's own module in the stack that holds all of them."""
    found = _OF_ONE_EXPERT.fullmatch(update.module)
    assert found is not None
    expert, word = int(found[2]), found[3]
    product = _oriented(update.product(), flip)
    for index, weight in weights.items():
        if len(weight.shape) != 3 or expert >= weight.shape[0] or _is_down(weight) != bool(_DOWN.search(word)):
            continue
        rows, columns = product.shape
        if "gate_up" in weight.name and word in _HALVES:
            if weight.shape[1:] == ((rows, 2 * columns) if flip else (2 * rows, columns)):
                origin = (0, _HALVES[word] * columns) if flip else (_HALVES[word] * rows, 0)
                return [Placement(product, index, None, expert, origin)]
        elif weight.shape[1:] == (rows, columns) and (_is_down(weight) or word in weight.name):
            return [Placement(product, index, None, expert)]
    return []


def _stack_in_single_experts(products: list[Product], weights: dict[int, Tensor]) -> list[Placement]:
    """Places the updates of a stack in the weights of each expert, which the stack joins as gate and then up."""
    parts: dict[int, list[tuple[int, int]]] = {}
    for index, weight in weights.items():
        if (found := _OF_ONE_EXPERT.fullmatch(weight.name)) and len(weight.shape) == 2:
            parts.setdefault(int(found[2]), []).append((_HALVES.get(found[3], 0), index))
    if sorted(parts) != list(range(len(products))):
        return []
    placements = []
    for expert, product in enumerate(products):
        rows, columns = product.shape[0] // len(parts[expert]), product.shape[1]
        for place, (half, index) in enumerate(sorted(parts[expert])):
            if weights[index].shape != (rows, columns) or (half != place and len(parts[expert]) > 1):
                return []
            placements.append(Placement(product.rows(place * rows, rows), index, expert))
    return placements
