"""A tensor's values, as many as fit."""

import math
from typing import Any

from tfdebug.analyzers.commands.browse.open_checkpoint import OpenCheckpoint
from tfdebug.analyzers.commands.browse.values import Corner, extent, row_index
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.cli.reporters.terminal import Line, Span
from tfdebug.cli.tui.pages import Subject, heading
from tfdebug.loaders.tensors.tensor import Shape, Tensor

_CELL_WIDTH = 11
_INTEGER_WIDTH = 21  # a 64-bit one is shown whole


def value_lines(subject: Subject, visit: OpenCheckpoint, corner: Corner, height: int, pool: Pool) -> list[Line]:
    tensor, lines = visit.tensors[subject.node.path], heading(subject)
    (top, left), margin = corner, len(_label(tensor.shape, max(extent(tensor.shape)[0] - 1, 0)))
    width = _cell_width(tensor)
    columns = max((subject.terminal.width - margin) // width, 1)
    window = visit.values(tensor.name, corner, max(height - len(lines) - 1, 1), columns, pool)
    if not window.size:
        return [*lines, [], *subject.prose("It holds no values.", "dim")]
    ticks = (str(left + at).rjust(width) for at in range(window.shape[1]) if len(tensor.shape) > 1)
    lines.append([(" " * margin + "".join(ticks), "dim")])
    for at, row in enumerate(window.tolist()):
        lines.append([(_label(tensor.shape, top + at).rjust(margin), "dim"), *(_cell(each, width) for each in row)])
    return lines


def _cell_width(tensor: Tensor) -> int:
    name = tensor.dtype.name
    return _INTEGER_WIDTH if name.endswith("int64") else _CELL_WIDTH + name.endswith(("int32", "float64"))


def _label(shape: Shape, row: int) -> str:
    return ",".join(map(str, row_index(shape, row))) if math.prod(shape) else ""


def _cell(value: Any, width: int) -> Span:
    if not math.isfinite(value):
        return ("NaN" if math.isnan(value) else "Inf" if value > 0 else "-Inf").rjust(width), "bold red"
    whole = f"{int(value)}"
    text = whole if value == int(value) and len(whole) < width else f"{value:.4g}"
    return text.rjust(width), "" if value else "dim"
