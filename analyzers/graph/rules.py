"""The rules of `graph`."""

from collections.abc import Iterator

from tfdebug.analyzers.defects import damaged_file
from tfdebug.analyzers.graph.fusion import find_fusable
from tfdebug.analyzers.graph.structure import Structure
from tfdebug.analyzers.rule import Hit, rule
from tfdebug.analyzers.wording import counted, listed


@rule("warning", "info")
def unused_weights(structure: Structure) -> Iterator[Hit]:
    """No output depends on a weight.

    In a recorded graph it is a parameter that gets no gradient, on which DistributedDataParallel fails. In an ONNX
    model it only takes up room, and gets a note.

    Remedy: connect the module to the loss, or freeze or remove it.
    """
    is_export = structure.graph.file.format == "onnx"
    for name in structure.unused_weights:
        yield Hit(
            message=f"{name} reaches no output.",
            advice="Export again, or prune the graph." if is_export else "Connect it to the loss, or freeze it.",
            tensors=[name],
            severity="info" if is_export else "warning",
            plural="weights are unused",
        )


@rule("info")
def unused_nodes(structure: Structure) -> Iterator[Hit]:
    """No output depends on a node.

    Runtimes drop such nodes, but they may be a branch that was meant to be connected.

    Remedy: check the outputs that were named at export.
    """
    if names := [each.name for place, each in enumerate(structure.operators) if place not in structure.used]:
        yield Hit(
            message=f"No output depends on {counted(len(names), 'node')}: {listed(names)}.",
            advice="Check the outputs that were named at export.",
            evidence={"count": len(names)},
        )


@rule("info")
def fusable_operators(structure: Structure) -> Iterator[Hit]:
    """A chain of operators could run as one kernel.

    That saves writing and reading the results in between. Many runtimes fuse these as they load a model, and a file
    cannot tell what it would gain.

    Remedy: turn on the runtime's graph optimisation, export with a newer opset, or use `torch.compile`.
    """
    if counts := {name: len(places) for name, places in find_fusable(structure).items()}:
        yield Hit(
            message=f"Could be fused: {', '.join(f'{name} ({count:,})' for name, count in counts.items())}.",
            advice="Turn on the runtime's graph optimisation, export with a newer opset, or use torch.compile.",
            evidence=counts,
        )


RULES = (damaged_file, unused_weights, unused_nodes, fusable_operators)
