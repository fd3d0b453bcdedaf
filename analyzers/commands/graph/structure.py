"""How a graph's operators depend on each other."""

import heapq
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from tfdebug.loaders.errors import DamagedFileError
from tfdebug.loaders.tensors.graph import ComputationGraph, Operator

VIEWS = re.compile(
    r"Reshape|Flatten|Identity|Squeeze|Unsqueeze|(Unsafe)?View|ReshapeAlias|Alias|T|Transpose|Permute|Expand|AsStrided"
    r"|Slice|Select|Split(WithSizes)?|Unbind"
)
"""Operators that need copy nothing."""


class Structure:
    """Operators are numbered in an order in which they can run: the file's own, if that is one."""

    def __init__(self, graph: ComputationGraph) -> None:
        self.graph = graph
        self.operators = _in_order(graph)
        self.maker = {name: place for place, each in enumerate(self.operators) for name in each.outputs if name}
        self.after = [_makers(each, self.maker) for each in self.operators]
        self.users: dict[int, list[int]] = defaultdict(list)
        self.depths: list[int] = []
        inputs = set(graph.inputs)
        for place, each in enumerate(self.operators):
            for earlier in self.after[place]:
                self.users[earlier].append(place)
            depth = max((self.depths[earlier] for earlier in self.after[place]), default=0)
            takes_data = not inputs.isdisjoint([*each.inputs, *each.captured])
            # Autograd leaves out the data, so there only a view of a weight is known not to depend on it.
            takes_data |= graph.file.format != "onnx" and not VIEWS.fullmatch(each.kind)
            self.depths.append(depth + 1 if (depth or takes_data) and each.kind not in ("Shape", "Size") else 0)
        self.used = {self.maker[name] for name in graph.outputs if name in self.maker}
        for place in reversed(range(len(self.operators))):
            if place in self.used:
                self.used.update(self.after[place])

    @property
    def unused_weights(self) -> list[str]:
        used = [self.operators[place] for place in self.used]
        read = {name for each in used for name in (*each.inputs, *each.captured)}.union(self.graph.outputs)
        return [name for name in self.graph.weights if name not in read]

    def longest_path(self) -> list[int]:
        path, choices = list[int](), sorted(self.used)
        while choices and self.depths[deepest := max(choices, key=self.depths.__getitem__)]:
            path.append(deepest)
            choices = self.after[deepest]
        return path[::-1]

    def activation_bytes(self, place: int) -> int | None:
        operator, values = self.operators[place], self.graph.values
        if not self.depths[place] or VIEWS.fullmatch(operator.kind):
            return 0
        names = [name for name in operator.outputs if name]
        return sum(values[name].nbytes for name in names) if all(name in values for name in names) else None

    def peak_bytes(self, sizes: Sequence[int]) -> int:
        end = len(sizes)
        last_use = [max(self.users.get(place, [place])) for place in range(end)]
        for name in self.maker.keys() & self.graph.outputs:
            last_use[self.maker[name]] = end
        changes = [*sizes, 0, 0]
        for place in reversed(range(end)):
            changes[last_use[place] + 1] -= sizes[place]
            operator = self.operators[place]
            for name in operator.inputs[:1] if VIEWS.fullmatch(operator.kind) else ():  # a view keeps its base alive
                if (base := self.maker.get(name)) is not None:
                    last_use[base] = max(last_use[base], last_use[place])
        return max(accumulate(changes))


def _makers(operator: Operator, maker: dict[str, int]) -> list[int]:
    return sorted({maker[name] for name in (*operator.inputs, *operator.captured) if name in maker})


def _in_order(graph: ComputationGraph) -> list[Operator]:
    operators = graph.operators
    maker = {name: place for place, each in enumerate(operators) for name in each.outputs if name}
    for place, each in enumerate(operators):
        if twice := [name for name in each.outputs if name and maker[name] != place]:
            raise DamagedFileError(f"two of its nodes give out {twice[0]}")
    defined = {"", *maker, *graph.inputs, *graph.weights}
    for name in (*(name for each in operators for name in each.inputs), *graph.outputs):
        if name not in defined:
            raise DamagedFileError(f"it uses {name}, which is no input, weight or node's output")
    users, waiting = defaultdict[int, list[int]](list), [0] * len(operators)
    for place, each in enumerate(operators):
        for earlier in _makers(each, maker):
            users[earlier].append(place)
            waiting[place] += 1
    ready, ordered = [place for place, count in enumerate(waiting) if not count], list[Operator]()
    while ready:
        ordered.append(operators[place := heapq.heappop(ready)])
        for user in users[place]:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, user)
    if len(ordered) < len(operators):
        raise DamagedFileError("its nodes form a cycle")
    return ordered
