"""Draws a computation graph as DOT or SVG text. Nodes that work on weights and shapes alone are left out."""

from collections import Counter
from collections.abc import Iterator
from xml.sax.saxutils import escape

from tfdebug.analyzers.commands.graph.report import GraphReport, NodeStats
from tfdebug.analyzers.core.wording import printable

_WIDTH, _HEIGHT = 170, 34
"""The size of a node's box."""
_COLUMN_WIDTH, _ROW_HEIGHT = 200, 54
_LEGEND = "Blue: has FLOPs. Grey: unused. Red line: the longest path."


def _drawn_nodes(report: GraphReport) -> dict[int, NodeStats]:
    """Returns the nodes to draw, by their index in the report."""
    return {index: node for index, node in enumerate(report.nodes) if node.depth}


def _edges(report: GraphReport) -> Iterator[tuple[int, int, str]]:
    """Yields the source, the target and the colour of each edge."""
    nodes = _drawn_nodes(report)
    path = report.summary.longest_path
    before = dict(zip(path[1:], path, strict=False))
    for index, node in nodes.items():
        for earlier in filter(nodes.__contains__, node.after):
            yield earlier, index, "#c62828" if before.get(index) == earlier else "#8c939d"


def _fill(node: NodeStats) -> str:
    if not node.is_used:
        return "#d0d4d9"
    return "#ffffff" if node.flops == 0 else "#bfe0f2"


def _shape(node: NodeStats) -> str:
    return "x".join(map(str, node.shape or ()))


def draw_dot(report: GraphReport) -> str:
    lines = ["digraph computation {", f'  label="{_LEGEND}";', "  node [shape=box, style=filled];"]
    for index, node in _drawn_nodes(report).items():
        texts = (printable(text) for text in (node.operator, node.name, _shape(node)) if text)
        label = "\\n".join(text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for text in texts)
        lines.append(f'  n{index} [label="{label}", fillcolor="{_fill(node)}"];')
    lines += [f'  n{earlier} -> n{later} [color="{colour}"];' for earlier, later, colour in _edges(report)]
    return "\n".join([*lines, "}", ""])


def draw_svg(report: GraphReport) -> str:
    """Draws a row for each depth, with the longest path down the left. An edge that skips rows bows to the right."""
    nodes = _drawn_nodes(report)
    on_path = set(report.summary.longest_path)
    filled: Counter[int] = Counter()
    corners: dict[int, tuple[int, int]] = {}
    for index in sorted(nodes, key=lambda index: index not in on_path):
        depth = nodes[index].depth
        corners[index] = 10 + filled[depth] * _COLUMN_WIDTH, depth * _ROW_HEIGHT - 20
        filled[depth] += 1
    parts = [f'<text x="10" y="20">{_LEGEND}</text>']
    for earlier, later, colour in _edges(report):
        (x1, y1), (x2, y2) = corners[earlier], corners[later]
        line = f"M{x1 + _WIDTH // 2} {y1 + _HEIGHT}L{x2 + _WIDTH // 2} {y2}"
        if y2 - y1 > _ROW_HEIGHT:
            bow = max(x1, x2) + _WIDTH + min((y2 - y1) // 8 + 10, _COLUMN_WIDTH)
            y1 += _HEIGHT // 2
            y2 += _HEIGHT // 2
            line = f"M{x1 + _WIDTH} {y1}C{bow} {y1} {bow} {y2} {x2 + _WIDTH} {y2}"
        parts.append(f'<path d="{line}" fill="none" stroke="{colour}"/>')
    for index, (x, y) in corners.items():
        node = nodes[index]
        parts.append(
            f'<g transform="translate({x} {y})"><title>{escape(printable(node.name))}</title>'
            f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="4" fill="{_fill(node)}" stroke="#57606a"/>'
            f'<text x="6" y="14">{escape(printable(node.operator)[:22])}</text>'
            f'<text x="6" y="28" fill="#57606a">{_shape(node)}</text></g>'
        )
    width = (max(filled.values(), default=0) + 2) * _COLUMN_WIDTH
    height = (max(filled, default=0) + 1) * _ROW_HEIGHT
    size = f'width="{width}" height="{height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="12">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>", ""])
