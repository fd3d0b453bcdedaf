"""The rules of `graph`."""

from collections.abc import Iterator
from dataclasses import dataclass

from tfdebug.analyzers.commands.graph.structure import Structure
from tfdebug.analyzers.common.rules.files import damaged_file
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.rule import Hit, Skip, rule
from tfdebug.analyzers.core.wording import counted, listed
from tfdebug.loaders.tensors.checkpoint import Checkpoint


@dataclass
class Files:
    """What `damaged-file` judges, which is all there is when the graph cannot be read."""

    checkpoints: list[Checkpoint]
    pool: Pool


@dataclass
class Graph(Files):
    """What the rules of `graph` judge."""

    structure: Structure
    fusable: dict[str, int]


@rule("warning", "info")
def unused_weights(graph: Graph) -> Iterator[Hit | Skip]:
    """No output depends on a weight.

    In a recorded graph it is a parameter that gets no gradient, on which DistributedDataParallel fails. In an ONNX
    model it only takes up room, and gets a note.

    Remedy: connect the module to the loss, or freeze or remove it.
    """
    if any(each.kind == "CheckpointFunction" for each in graph.structure.operators):
        yield Skip("checkpointing hides the weights of its blocks; record with use_reentrant=False")
        return
    is_export = graph.structure.graph.file.format == "onnx"
    for name in graph.structure.unused_weights:
        yield Hit(
            message=f"No output depends on {name}.",
            advice="Export again, or prune the graph." if is_export else "Connect it to the loss, or freeze it.",
            tensors=[name],
            severity="info" if is_export else "warning",
            plural="weights are unused",
        )


@rule("info")
def unused_nodes(graph: Graph) -> Iterator[Hit]:
    """No output depends on a node.

    Runtimes drop such nodes, but they may be a branch that was meant to be connected.

    Remedy: check the outputs that were named at export.
    """
    structure = graph.structure
    if names := [each.name for index, each in enumerate(structure.operators) if index not in structure.used]:
        yield Hit(
            message=f"No output depends on {counted(len(names), 'node')}: {listed(names)}.",
            advice="Check the outputs that were named at export.",
            evidence={"count": len(names)},
        )


@rule("info")
def fusable_operators(graph: Graph) -> Iterator[Hit]:
    """A chain of operators could run as one kernel.

    That saves writing and reading the results in between. Many runtimes fuse these as they load a model, and a file
    cannot tell what it would gain.

    Remedy: turn on the runtime's graph optimisation, export with a newer opset, or use `torch.compile`.
    """
    if counts := graph.fusable:
        yield Hit(
            message=f"Could be fused: {', '.join(f'{name} ({count:,})' for name, count in counts.items())}.",
            advice="Turn on the runtime's graph optimisation, export with a newer opset, or use torch.compile.",
            evidence=counts,
        )


RULES = (damaged_file, unused_weights, unused_nodes, fusable_operators)
