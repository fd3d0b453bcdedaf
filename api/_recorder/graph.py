"""The graph of a forward pass, from autograd's record. A dispatch trace would see more, but can change the kernels."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor

from tfdebug._recorder.stats import dtype_name
from tfdebug.loaders.training.recording_format import Graph, GraphOperator, GraphValue


def nodes_behind(tensors: Iterable[Tensor], *stops: Collection[Any]) -> list[Any]:
    """Returns the autograd nodes that led to these tensors, without going through any node in `stops`."""
    found: dict[Any, None] = {}
    pending = [tensor.grad_fn for tensor in tensors]
    while pending:
        node = pending.pop()
        if node is not None and node not in found and not any(node in stop for stop in stops):
            found[node] = None
            pending += (earlier for earlier, _ in node.next_functions)
    return list(found)


def graph_of(roots: list[Tensor], owners: Mapping[Any, str], parameters: Mapping[str, Tensor]) -> Graph:
    """Returns the graph that led to `roots`. `owners` has the module that made each node."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    nodes = sorted(nodes_behind(roots), key=lambda node: -1 if hasattr(node, "variable") else node._sequence_nr())
    values: list[GraphValue] = []
    value_indices: dict[Any, list[int]] = {}
    for node in nodes:
        name = names.get(id(getattr(node, "variable", None)))
        first = len(values)
        # What a backward node takes in is what its operator gave out.
        values += (GraphValue(tuple(each.shape), dtype_name(each.dtype), name) for each in node._input_metadata)
        value_indices[node] = list(range(first, len(values)))
    operators = [
        GraphOperator(
            operator=re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2]),
            module=owners.get(node, ""),
            inputs=[
                None if earlier is None else value_indices[earlier][number] for earlier, number in node.next_functions
            ],
            outputs=value_indices[node],
        )
        for node in nodes
        if not hasattr(node, "variable")
    ]
    used = {value.parameter for value in values}
    return Graph(
        values=values,
        operators=operators,
        outputs=[value_indices[root.grad_fn][root.output_nr] for root in roots if root.grad_fn is not None],
        unused_parameters=[
            name for name, parameter in parameters.items() if parameter.requires_grad and name not in used
        ],
    )
