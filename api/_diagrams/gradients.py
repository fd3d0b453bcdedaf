"""Draws the flow of gradients through the blocks, as SVG or DOT text."""

import math
from typing import Literal
from xml.sax.saxutils import escape

from tfdebug.analyzers.commands.gradients.report import FlowNode, GradientsSummary
from tfdebug.analyzers.core.wording import number, printable

FlowFormat = Literal["svg", "dot"]

_COLOURS = {
    "flowing": "#4590b9",
    "exploding": "#c62828",
    "vanishing": "#d69e00",
    "stopped": "#8c939d",
    "non-finite": "#8250df",
}
_ROW_HEIGHT = 20
_MAX_BAR_LENGTH = 360
_CHARACTER_WIDTH = 7.3


def draw_flow(summary: GradientsSummary, format: FlowFormat) -> str:
    return _svg(summary) if format == "svg" else _dot(summary)


def _caption(node: FlowNode) -> str:
    rms = "no RMS" if node.rms is None else number(node.rms)
    return rms if node.state == "flowing" else f"{rms} ({node.state})"


def _dot(summary: GradientsSummary) -> str:
    ids = {node.name: f"n{index}" for index, node in enumerate(summary.nodes)}
    lines = ["digraph gradients {", "  node [shape=box, style=filled, fontcolor=white];"]
    for node in summary.nodes:
        name = printable(node.name).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        lines.append(f'  {ids[node.name]} [label="{name}\\n{_caption(node)}", fillcolor="{_COLOURS[node.state]}"];')
    for edge in summary.edges:
        label = "" if edge.ratio is None else f"x {number(edge.ratio)}"
        lines.append(f'  {ids[edge.source]} -> {ids[edge.target]} [label="{label}"];')
    return "\n".join([*lines, "}", ""])


def _svg(summary: GradientsSummary) -> str:
    """Draws a bar for each block, with the output at the top, on a logarithmic scale."""
    logs = [math.log10(node.rms) for node in summary.nodes if node.rms]
    low = math.floor(min(logs, default=0) - 0.1)
    high = math.ceil(max(logs, default=1))
    names = [printable(node.name) for node in summary.nodes]
    margin = round(max(map(len, names), default=0) * _CHARACTER_WIDTH) + 20
    parts = [f'<text x="10" y="20" font-weight="bold">Gradient RMS by block, from 1e{low} to 1e{high}</text>']
    for row, (name, node) in enumerate(reversed(list(zip(names, summary.nodes, strict=True))), start=2):
        y = row * _ROW_HEIGHT
        length = round(_MAX_BAR_LENGTH * (math.log10(node.rms) - low) / (high - low)) if node.rms else 2
        colour = _COLOURS[node.state]
        parts += [
            f'<text x="{margin - 8}" y="{y + 12}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{margin}" y="{y}" width="{length}" height="{_ROW_HEIGHT - 4}" fill="{colour}"/>',
            f'<text x="{margin + length + 6}" y="{y + 12}">{_caption(node)}</text>',
        ]
    size = f'width="{margin + _MAX_BAR_LENGTH + 180}" height="{(len(names) + 3) * _ROW_HEIGHT}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="12">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>", ""])
