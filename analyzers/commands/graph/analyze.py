"""Reads, measures and judges a computation graph."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from tfdebug.analyzers.commands.graph.flops import flops_of, formula_of
from tfdebug.analyzers.commands.graph.fusion import count_fusable
from tfdebug.analyzers.commands.graph.options import GraphOptions
from tfdebug.analyzers.commands.graph.report import GraphReport, GraphSummary, NodeStats, OperatorStats
from tfdebug.analyzers.commands.graph.rules import RULES, Files, Graph
from tfdebug.analyzers.commands.graph.structure import Structure
from tfdebug.analyzers.common.rules.files import damaged_file
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate, count_findings
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.report import Skipped
from tfdebug.analyzers.core.wording import counted, listed, quantity
from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.formats.probe import defect_from_error
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.training.graph_files import load_graph

_MAX_JSON_INTEGER = 2**63 - 1
"""The largest integer that a reader of JSON can be trusted with."""


def analyze(options: GraphOptions, gate: Gate, pool: Pool) -> GraphReport:
    """Counts the FLOPs and activation bytes of each node of a graph, and runs the rules."""
    inputs = Inputs(options.labels, gate)
    path = options.path
    report = GraphReport(inputs=inputs.labels)
    try:
        graph = load_graph(path, options.dim or {})
        structure = Structure(graph)
    except DamagedFileError as error:
        inputs.add(Checkpoint(defects=[defect_from_error(path, error)]))
        inputs.finish(report, [damaged_file], Files(inputs.checkpoints, pool))
        report.summary.headline = "The graph could not be read."
        return report
    if not graph.operators:
        raise TfdebugError(f"{path}: its graph has no nodes")
    inputs.add(Checkpoint(files=[graph.file]))
    report.nodes = list(_node_stats(structure))
    summary = report.summary = _summary(structure, report.nodes)
    report.skipped = list(_skipped_checks(structure, report.nodes))
    inputs.finish(report, RULES, Graph(checkpoints=[], pool=pool, structure=structure, fusable=summary.fusable))
    flops = "FLOPs unknown" if summary.flops is None else f"{quantity(summary.flops)} FLOPs per forward pass"
    summary.headline = f"{count_findings(report).capitalize()} in {counted(len(report.nodes), 'node')}; {flops}."
    return report


def _node_stats(structure: Structure) -> Iterator[NodeStats]:
    values = structure.graph.values
    for index, each in enumerate(structure.operators):
        shape = next((values[name].shape for name in each.outputs[:1] if name in values), None)
        flops = _total([flops_of(each, values)])
        nbytes = _total([structure.activation_bytes(index)])
        is_used = index in structure.used
        yield NodeStats(
            each.name, each.kind, shape, flops, nbytes, structure.depths[index], structure.predecessors[index], is_used
        )


def _skipped_checks(structure: Structure, nodes: list[NodeStats]) -> Iterator[Skipped]:
    """Yields the reasons why some nodes have no FLOPs or no activation bytes."""
    no_shapes = structure.graph.no_shapes or "its shapes are unknown"
    kinds: dict[tuple[str, str], list[str]] = defaultdict(list)
    for operator, node in zip(structure.operators, nodes, strict=True):
        if node.flops is None:
            kinds["flops", no_shapes if formula_of(operator) else "no formula is known"].append(node.operator)
        if node.activation_bytes is None:
            kinds["activation-bytes", no_shapes].append(node.operator)
    for (check, reason), affected in sorted(kinds.items(), reverse=True):
        distinct = list(dict.fromkeys(affected))
        yield Skipped(check, f"unknown for {counted(len(affected), 'node')} ({listed(distinct)}): {reason}")


def _total(counts: Iterable[int | None]) -> int | None:
    """Returns the sum, or None if a count is unknown or the sum is too large for JSON."""
    total = sum(_MAX_JSON_INTEGER + 1 if count is None else count for count in counts)
    return total if total <= _MAX_JSON_INTEGER else None


def _summary(structure: Structure, nodes: list[NodeStats]) -> GraphSummary:
    by_kind: dict[str, list[NodeStats]] = defaultdict(list)
    for node in nodes:
        by_kind[node.operator].append(node)
    operators = [
        OperatorStats(
            operator=kind,
            count=len(members),
            flops=_total(node.flops for node in members),
            activation_bytes=_total(node.activation_bytes for node in members),
        )
        for kind, members in by_kind.items()
    ]
    graph = structure.graph
    sizes = [node.activation_bytes or 0 for node in nodes]
    total_bytes = _total(node.activation_bytes for node in nodes)
    return GraphSummary(
        flops=_total(node.flops for node in nodes),
        activation_bytes=total_bytes,
        peak_activation_bytes=None if total_bytes is None else structure.peak_bytes(sizes),
        weights=len(graph.weights),
        weight_bytes=sum(graph.values[name].nbytes for name in graph.weights if name in graph.values),
        longest_path=structure.longest_path(),
        operators=sorted(operators, key=lambda each: (-(each.flops or 0), -(each.activation_bytes or 0), -each.count)),
        fusable=count_fusable(structure),
    )
