"""Pairs a model's numbered experts with their slices of the stacks that MLX makes of them."""

import re
from collections import defaultdict
from collections.abc import Iterator

from msgspec import structs

from tfdebug.analyzers.commands.compare.pairs import ComparedModel, Pair, pair_of
from tfdebug.analyzers.model.matching import Matching, canonical_name
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.tensor import Tensor

_EXPERT = re.compile(r"(?P<layer>.*)\.experts\.(?P<number>[0-9]{1,9})\.(?P<kind>\w+)\.(?P<leaf>\w+)")
_KINDS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def expert_pairs(side_a: ComparedModel, matching: Matching) -> Iterator[Pair]:
    """Yields a pair for each expert of each stack that the other side has in full, and takes them out of `free`."""
    for own, other in ((0, 1), (1, 0)):
        stacks = [index for index in matching.free[own] if ".switch_mlp." in matching.tensors[own][index].name]
        by_stack = _experts_by_stack(matching, other) if stacks else {}
        for index in stacks:
            stack = matching.tensors[own][index]
            members = by_stack.get(canonical_name(stack.name), {})
            shapes = {(len(members), *matching.tensors[other][member].shape) for member in members.values()}
            if shapes != {stack.shape} or max(members) >= len(members):
                continue
            del matching.free[own][index], by_stack[canonical_name(stack.name)]
            for number, member in members.items():
                del matching.free[other][member]
                expert, part = matching.tensors[other][member], _slice(stack, number)
                a, b = (expert, part) if own else (part, expert)
                pair = pair_of(side_a, member if own else index, a, b, "fusion")
                pair.explain(f"MLX stores it as {part.name}")
                yield pair


def _experts_by_stack(matching: Matching, side: int) -> dict[str, dict[int, int]]:
    """Returns, by the name of the stack that they would make, the indices of the unpaired experts by their numbers."""
    stacks: dict[str, dict[int, int]] = defaultdict(dict)
    for index in matching.free[side]:
        if found := _EXPERT.fullmatch(matching.tensors[side][index].name):
            kind = _KINDS.get(found["kind"], found["kind"])
            stacks[canonical_name(f"{found['layer']}.switch_mlp.{kind}.{found['leaf']}")][int(found["number"])] = index
    return stacks


def _slice(stack: Tensor, number: int) -> Tensor:
    shape = stack.shape[1:]
    view = stack if stack.unreadable else views.reshaped(views.window(stack, (1, *shape), (number,)), shape)
    return structs.replace(view, name=f"{stack.name}[{number}]", shape=shape)
