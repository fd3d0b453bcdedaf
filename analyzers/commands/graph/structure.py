"""Works out how a graph's operators depend on each other."""

import heapq
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from tfdebug.loaders.errors import DamagedFileError
from tfdebug.loaders.tensors.graph import ComputationGraph, Operator

VIEW_OPERATORS = re.compile(
    r"Reshape|Flatten|Identity|Squeeze|Unsqueeze|(Unsafe)?View|ReshapeAlias|Alias|T|Transpose|Permute|Expand|AsStrided"
    r"|Slice|Select|Split(WithSizes)?|Unbind"
)
"""Matches the operators that can return a view of their input, and so need no memory of their own."""


class Structure:
    """The dependencies among a graph's operators.

    Operators are indexed in an order in which they can run, which is the file's own order if that is one.
    """

    def __init__(self, graph: ComputationGraph) -> None:
        self.graph = graph
        self.operators = _topological_order(graph)
        self.producer = {name: index for index, each in enumerate(self.operators) for name in each.outputs if name}
        """The index of the operator that produces each value."""
        self.predecessors = [_producers_of(each, self.producer) for each in self.operators]
        self.consumers: dict[int, list[int]] = defaultdict(list)
        self.depths: list[int] = []
        """The length of the longest path that ends in each operator; 0 if it needs only weights and shapes."""
        inputs = set(graph.inputs)
        for index, each in enumerate(self.operators):
            for earlier in self.predecessors[index]:
                self.consumers[earlier].append(index)
            depth = max((self.depths[earlier] for earlier in self.predecessors[index]), default=0)
            takes_data = not inputs.isdisjoint([*each.inputs, *each.captured])
            # Autograd leaves out the data, so there only a view of a weight is known not to depend on it.
            takes_data |= graph.file.format != "onnx" and not VIEW_OPERATORS.fullmatch(each.kind)
            depends_on_data = (depth or takes_data) and each.kind not in ("Shape", "Size")
            self.depths.append(depth + 1 if depends_on_data else 0)
        self.used = {self.producer[name] for name in graph.outputs if name in self.producer}
        """The indices of the operators on which an output depends."""
        for index in reversed(range(len(self.operators))):
            if index in self.used:
                self.used.update(self.predecessors[index])

    @property
    def unused_weights(self) -> list[str]:
        used = [self.operators[index] for index in self.used]
        read = {name for each in used for name in (*each.inputs, *each.captured)}.union(self.graph.outputs)
        return [name for name in self.graph.weights if name not in read]

    def longest_path(self) -> list[int]:
        """Returns the indices of the longest chain of dependent operators that leads to an output."""
        path: list[int] = []
        choices = sorted(self.used)
        while choices:
            deepest = max(choices, key=self.depths.__getitem__)
            if not self.depths[deepest]:
                break
            path.append(deepest)
            choices = self.predecessors[deepest]
        return path[::-1]

    def activation_bytes(self, index: int) -> int | None:
        """Returns the bytes that an operator's outputs add, or None if a shape is unknown."""
        operator = self.operators[index]
        values = self.graph.values
        if not self.depths[index] or VIEW_OPERATORS.fullmatch(operator.kind):
            return 0
        names = [name for name in operator.outputs if name]
        return sum(values[name].nbytes for name in names) if all(name in values for name in names) else None

    def peak_bytes(self, sizes: Sequence[int]) -> int:
        """Returns the most bytes that are live at once, given the size of each operator's outputs."""
        end = len(sizes)
        last_use = [max(self.consumers.get(index, [index])) for index in range(end)]
        for name in self.producer.keys() & self.graph.outputs:
            last_use[self.producer[name]] = end
        changes = [*sizes, 0, 0]
        for index in reversed(range(end)):
            changes[last_use[index] + 1] -= sizes[index]
            operator = self.operators[index]
            if operator.inputs and VIEW_OPERATORS.fullmatch(operator.kind):  # a view keeps its base alive
                base = self.producer.get(operator.inputs[0])
                if base is not None:
                    last_use[base] = max(last_use[base], last_use[index])
        return max(accumulate(changes))


def _producers_of(operator: Operator, producer: dict[str, int]) -> list[int]:
    return sorted({producer[name] for name in (*operator.inputs, *operator.captured) if name in producer})


def _topological_order(graph: ComputationGraph) -> list[Operator]:
    """Returns the operators in an order in which they can run, and raises if the graph is malformed."""
    operators = graph.operators
    producer = {name: index for index, each in enumerate(operators) for name in each.outputs if name}
    for index, each in enumerate(operators):
        if repeated := [name for name in each.outputs if name and producer[name] != index]:
            raise DamagedFileError(f"two of its nodes output {repeated[0]}")
    defined = {"", *producer, *graph.inputs, *graph.weights}
    for name in (*(name for each in operators for name in each.inputs), *graph.outputs):
        if name not in defined:
            raise DamagedFileError(f"it uses {name}, which is not an input, a weight or a node's output")
    consumers: dict[int, list[int]] = defaultdict(list)
    waiting = [0] * len(operators)
    for index, each in enumerate(operators):
        for earlier in _producers_of(each, producer):
            consumers[earlier].append(index)
            waiting[index] += 1
    ready = [index for index, count in enumerate(waiting) if not count]
    ordered: list[Operator] = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(operators[index])
        for consumer in consumers[index]:
            waiting[consumer] -= 1
            if not waiting[consumer]:
                heapq.heappush(ready, consumer)
    if len(ordered) < len(operators):
        raise DamagedFileError("its nodes form a cycle")
    return ordered
