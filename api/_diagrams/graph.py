"""A graph as DOT or SVG text. Nodes that work on weights and shapes alone are left out."""

from collections import Counter
from collections.abc import Iterator
from xml.sax.saxutils import escape

from tfdebug.analyzers.commands.graph.report import GraphReport, NodeStats
from tfdebug.analyzers.core.wording import printable

_WIDTH, _HEIGHT, _ACROSS, _DOWN = 170, 34, 200, 54
_LEGEND = "Blue: has FLOPs. Grey: unused. Red line: the longest path."


def _drawn(report: GraphReport) -> dict[int, NodeStats]:
    return {place: node for place, node in enumerate(report.nodes) if node.depth}


def _edges(report: GraphReport) -> Iterator[tuple[int, int, str]]:
    nodes, path = _drawn(report), report.summary.longest_path
    before = dict(zip(path[1:], path, strict=False))
    for place, node in nodes.items():
        for earlier in filter(nodes.__contains__, node.after):
            yield earlier, place, "#c62828" if before.get(place) == earlier else "#8c939d"


def _fill(node: NodeStats) -> str:
    return "#d0d4d9" if not node.is_used else "#ffffff" if node.flops == 0 else "#bfe0f2"


def _shape(node: NodeStats) -> str:
    return "x".join(map(str, node.shape or ()))


def draw_dot(report: GraphReport) -> str:
    lines = ["digraph computation {", f'  label="{_LEGEND}";', "  node [shape=box, style=filled];"]
    for place, node in _drawn(report).items():
        texts = (printable(text) for text in (node.operator, node.name, _shape(node)) if text)
        label = "\\n".join(text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for text in texts)
        lines.append(f'  n{place} [label="{label}", fillcolor="{_fill(node)}"];')
    lines += [f'  n{earlier} -> n{later} [color="{colour}"];' for earlier, later, colour in _edges(report)]
    return "\n".join([*lines, "}", ""])


def draw_svg(report: GraphReport) -> str:
    """A row for each depth, with the longest path down the left. An edge that skips rows bows to the right."""
    nodes, on_path = _drawn(report), set(report.summary.longest_path)
    filled, corners = Counter[int](), dict[int, tuple[int, int]]()
    for place in sorted(nodes, key=lambda place: place not in on_path):
        depth = nodes[place].depth
        corners[place] = 10 + filled[depth] * _ACROSS, depth * _DOWN - 20
        filled[depth] += 1
    parts = [f'<text x="10" y="20">{_LEGEND}</text>']
    for earlier, later, colour in _edges(report):
        (x1, y1), (x2, y2) = corners[earlier], corners[later]
        course = f"M{x1 + _WIDTH // 2} {y1 + _HEIGHT}L{x2 + _WIDTH // 2} {y2}"
        if y2 - y1 > _DOWN:
            bow, y1, y2 = max(x1, x2) + _WIDTH + min((y2 - y1) // 8 + 10, _ACROSS), y1 + _HEIGHT // 2, y2 + _HEIGHT // 2
            course = f"M{x1 + _WIDTH} {y1}C{bow} {y1} {bow} {y2} {x2 + _WIDTH} {y2}"
        parts.append(f'<path d="{course}" fill="none" stroke="{colour}"/>')
    for place, (x, y) in corners.items():
        node = nodes[place]
        parts.append(
            f'<g transform="translate({x} {y})"><title>{escape(printable(node.name))}</title>'
            f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="4" fill="{_fill(node)}" stroke="#57606a"/>'
            f'<text x="6" y="14">{escape(printable(node.operator)[:22])}</text>'
            f'<text x="6" y="28" fill="#57606a">{_shape(node)}</text></g>'
        )
    size = f'width="{(max(filled.values(), default=0) + 2) * _ACROSS}" height="{(max(filled, default=0) + 1) * _DOWN}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="12">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>", ""])
