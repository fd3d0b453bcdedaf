"""The view of `graph`: the totals, the cost of each kind of operator, and the costliest nodes."""

from operator import attrgetter

from tfdebug.analyzers.commands.graph.report import GraphReport, NodeStats, OperatorStats
from tfdebug.analyzers.core.wording import byte_size, counted, quantity
from tfdebug.cli.views import Presentation, ranking
from tfdebug.cli.views.sections import Cell, Column, Facts, Page, Section, Table, ranked_columns, shape_text

_MAX_OPERATORS = 10
_TOP_NODES = 4
SORT_KEYS: ranking.SortKeys = {key: attrgetter(key) for key in ("flops", "activation_bytes", "depth")}


def page(report: GraphReport, presentation: Presentation) -> Page:
    summary = report.summary
    is_full = presentation.spacious or ranking.is_asked_for(presentation.listing)
    if not report.nodes:
        return Page([], [])
    totals = [
        ("weights", f"{byte_size(summary.weight_bytes)} in {counted(summary.weights, 'tensor')}"),
        ("activations", _size(summary.activation_bytes)),
        ("peak activations", _size(summary.peak_activation_bytes)),
        ("longest path", counted(len(summary.longest_path), "node")),
    ]
    shown = summary.operators[: None if is_full else _MAX_OPERATORS]
    note = ranking.note_on_rest(len(shown), len(summary.operators))
    rows = [[each.operator, each.count, *_costs(each)] for each in shown]
    columns = list(map(Column, ("Operator", "Count", "FLOPs", "Activations")))
    sections: list[Section] = [Facts("Totals", totals), Table("Operators", columns, rows, note)]
    if is_full or summary.flops:
        listing = ranking.top_unless_asked(presentation, _TOP_NODES)
        order, note = ranking.ranked(report.nodes, listing, SORT_KEYS, default="flops")
        columns = ranked_columns("Node", "FLOPs", "Activations", "Operator", "Shape", "Depth")
        sections.append(Table("Nodes", columns, ranking.cells_in_order(report.nodes, order, _node_cells), note))
    return Page([], sections)


def _size(count: int | None) -> str:
    return "unknown" if count is None else byte_size(count)


def _costs(row: NodeStats | OperatorStats) -> list[Cell]:
    flops: Cell = None
    if row.flops is None:
        flops = "unknown"
    elif row.flops:
        flops = quantity(row.flops)
    return [flops, None if row.activation_bytes == 0 else _size(row.activation_bytes)]


def _node_cells(row: NodeStats) -> list[Cell]:
    return [row.name, *_costs(row), row.operator, None if row.shape is None else shape_text(row.shape), row.depth]
