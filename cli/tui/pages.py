"""Draws the pane's pages on a tensor or a module. They are drawn in the background, since they may read values."""

import heapq
import math
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from msgspec import Struct, structs
from rich.cells import chop_cells

from tfdebug.analyzers.commands.browse.module_tree import Node
from tfdebug.analyzers.commands.browse.open_checkpoint import Change, Inspection, OpenCheckpoint
from tfdebug.analyzers.commands.browse.values import Corner, grid_shape, row_index
from tfdebug.analyzers.commands.browse.view_state import ViewState
from tfdebug.analyzers.commands.compare.report import TensorChange
from tfdebug.analyzers.common.tensor_stats import TensorStats
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.report import Finding
from tfdebug.analyzers.core.wording import byte_size, counted, percent, quantity
from tfdebug.cli.options import Listing
from tfdebug.cli.reporters import phrases
from tfdebug.cli.reporters.table import finding_lines
from tfdebug.cli.reporters.terminal import Line, Span, Terminal
from tfdebug.cli.reporters.terminal_sections import draw
from tfdebug.cli.tui.lines import MARK_STYLES, shortened
from tfdebug.cli.views import Presentation, compare, inspect, page_of
from tfdebug.cli.views.sections import (
    Cell,
    Column,
    Facts,
    HeatMap,
    Histogram,
    Section,
    Share,
    Table,
    prioritized_columns,
    shape_text,
)
from tfdebug.loaders.tensors.tensor import Shape, Tensor

Tab = Literal["Stats", "Heat map", "Values", "Change"]
Paragraph = Iterable[Line]
"""Lines that belong together. A blank line follows each such paragraph."""

_MAX_FINDINGS = 50
_MAX_ROWS = 20
_ROOM_FOR_STATS = 19
_WIDTH_FOR_ROLES = 80
_PLAIN = Presentation(Listing())
_NOT_YET = "Not measured yet."

_CELL_WIDTH = 11
_INTEGER_WIDTH = 21  # a 64-bit one is shown whole


class Subject(Struct, frozen=True):
    """What a page is about: a node of the tree, and what is known of its checkpoint."""

    state: ViewState
    node: Node
    terminal: Terminal
    """The terminal, with the pane's width."""
    finding: Finding | None = None
    """The finding to show first."""

    def prose(self, text: str, style: str = "") -> list[Line]:
        return list(self.terminal.prose(text, style))


def name_lines(subject: Subject) -> list[Line]:
    """Returns the full name of the tensor or the module, wrapped to the pane's width."""
    node, terminal = subject.node, subject.terminal
    name = terminal.clean(node.path if node.is_tensor else node.path[:-1])
    return [[(part, "bold")] for part in chop_cells(name, terminal.width) if part]


def heading(subject: Subject) -> list[Line]:
    """Returns the name, and a line of facts that the headers alone give."""
    node, checkpoint, terminal = subject.node, subject.state.checkpoint, subject.terminal
    lines = name_lines(subject)
    tensors = [checkpoint.tensors[name] for name in node.names if name in checkpoint.tensors] if checkpoint else []
    if not tensors:
        return lines
    if node.is_tensor:
        facts = [tensors[0].quantization or tensors[0].dtype.name, shape_text(tensors[0].shape)]
    else:
        facts = [counted(len(tensors), "tensor"), f"{quantity(sum(tensor.count for tensor in tensors))} values"]
    if not any(tensor.quantization for tensor in tensors):
        facts.append(byte_size(sum(tensor.nbytes for tensor in tensors)))
    return lines + subject.prose(terminal.glyphs.separator.join(facts), "dim")


def page(subject: Subject, tab: Tab, pool: Pool | None) -> list[Line]:
    """Returns the page of a tab. Without a pool it reads nothing, and says what is known already."""
    state = subject.state
    paragraphs: list[Paragraph] = []
    if state.failure:
        paragraphs.append(subject.prose(f"{state.failure}.", MARK_STYLES["unread"]))
    if state.checkpoint is None:
        if not state.failure:
            paragraphs.append(subject.prose(_NOT_YET, "dim"))
    elif tab == "Change":
        paragraphs += _change_page(subject, state.checkpoint, pool)
    elif subject.node.is_tensor:
        paragraphs += _tensor_page(subject, state.checkpoint, tab, pool)
    else:
        paragraphs += _module_page(subject, tab)
    lines = heading(subject)
    for paragraph in filter(None, map(list, paragraphs)):
        if lines and tab != "Heat map":  # a heat map fits 24 lines only without blank ones
            lines.append([])
        lines += paragraph
    return lines


def _tensor_page(subject: Subject, checkpoint: OpenCheckpoint, tab: Tab, pool: Pool | None) -> Iterator[Paragraph]:
    name, state = subject.node.path, subject.state
    if tab == "Stats":
        yield from _findings(subject)
        if state.inspection is None:
            yield subject.prose("Not judged yet: the rules run once every tensor is measured.", "dim")
        elif name in state.inspection.unread and not checkpoint.tensors[name].unreadable:
            yield subject.prose("This tensor was not checked. The tree's top row says why.", MARK_STYLES["unread"])
        if state.change and checkpoint.previous and (change := state.change.of(name)):
            yield subject.prose(f"Since {checkpoint.previous.name}: {_change_phrase(change, subject)}.")
    if pool is None:
        yield subject.prose("Reading its values.", "dim")
        return
    measured = checkpoint.measure_tensor(name, pool)
    if measured.detail is None:
        yield subject.prose(f"Not read: {measured.stats.unread}.", MARK_STYLES["unread"])
        return
    stats, *others = inspect.tensor_sections(measured.stats, measured.detail)
    others = [section for section in others if not _is_blank(section)]
    maps = [section for section in others if isinstance(section, HeatMap)]
    if tab == "Stats":
        yield from _drawn([_retitled(stats, "Statistics", without=("dtype", "shape")), *others], subject)
    elif measured.stats.count < 2:
        yield subject.prose("A heat map needs several values.", "dim")
    else:
        yield from _drawn(maps, subject) or [subject.prose("Every block holds NaN or Inf.", "red")]


def _module_page(subject: Subject, tab: Tab) -> Iterator[Paragraph]:
    inspection = subject.state.inspection
    is_root = subject.node.parent is None
    if tab == "Values":
        yield subject.prose("Choose a tensor to see its values.", "dim")
    elif inspection is None:
        if tab == "Stats":
            yield from _findings(subject)
        yield subject.prose("Not measured." if subject.state.failure else _NOT_YET, "dim")
    elif tab == "Heat map":
        groups = inspection.report.summary.groups
        own = [group for group in groups if group.group.startswith(subject.node.path)]
        maps = list(inspect.rms_by_depth(own)) or list(inspect.rms_by_depth(groups))
        yield from _drawn(maps, subject) or [subject.prose("Choose a tensor to see its heat map.", "dim")]
    else:
        if is_root:
            yield subject.prose(inspection.report.summary.headline, "bold")
            yield from (subject.prose(f"Unread: {reason}.", "magenta") for reason in inspection.report.unread)
        yield from _findings(subject)
        if is_root and subject.terminal.width >= _WIDTH_FOR_ROLES:
            yield from _drawn(page_of(inspection.report, _PLAIN).sections, subject)
        yield from _drawn(_largest_tensors(subject, inspection), subject)
        if is_root:
            yield [line for note in phrases.footnotes(inspection.report) for line in subject.prose(note, "dim")]


def _findings(subject: Subject) -> Iterator[Paragraph]:
    state = subject.state
    if state.report is None:
        return
    findings = sorted(state.findings_on(subject.node), key=lambda finding: finding is not subject.finding)
    for finding in findings[:_MAX_FINDINGS]:
        if finding.suppressed:
            yield subject.prose(f"Accepted by a {finding.suppressed}, {finding.rule}: {finding.message}", "dim")
        else:  # the tree marks a finding's other tensors
            shown = structs.replace(finding, tensors=[]) if subject.node.is_tensor else finding
            yield finding_lines(state.report, shown, subject.terminal)
    if hidden := len(findings[_MAX_FINDINGS:]):
        yield subject.prose(f"{counted(hidden, 'more finding')}; press n to go through them.", "bold")


def _largest_tensors(subject: Subject, inspection: Inspection) -> Iterator[Section]:
    """Yields the table of a module's tensors with the largest RMS."""
    node = subject.node
    names = _top_names(node, inspection.rms)
    stats = (inspection.report.tensors[inspection.row_of[name]] for name in names)
    rows: list[list[Cell]] = [
        [_short_name(row.name, subject), shape_text(row.shape), _non_finite_count(row), row.rms, row.min, row.max]
        for row in stats
    ]
    titles = {"Tensor": 0, "Shape": 4, "NaN/Inf": 0, "RMS": 0, "Min": 3, "Max": 3}
    if rows:
        yield Table("Tensors", prioritized_columns(titles), rows, _note(node, len(rows), "RMS"))


def _change_page(subject: Subject, checkpoint: OpenCheckpoint, pool: Pool | None) -> Iterator[Paragraph]:
    change, node = subject.state.change, subject.node
    if checkpoint.previous is None:
        yield subject.prose("No checkpoint comes before this one.", "dim")
    elif node.is_tensor and pool:
        report = checkpoint.compare(pool, tensor=node.path).report
        (row,) = report.tensors
        yield subject.prose(f"Since {checkpoint.previous.name}: {_change_phrase(row, subject)}.")
        if report.detail:
            stats, *others = compare.pair_sections(row, report.detail)
            others.sort(key=lambda section: isinstance(section, Histogram))  # where it moved says more
            others = [section for section in others if not _is_blank(section)]
            yield from _drawn([_retitled(stats, "A is the previous checkpoint, B is this one"), *others], subject)
    elif change is None or node.is_tensor:
        yield subject.prose("Not measured." if subject.state.failure and not node.is_tensor else _NOT_YET, "dim")
    elif node.parent is None:
        whole = page_of(change.report, _PLAIN)
        yield subject.prose(f"Since {checkpoint.previous.name}: {', '.join(whole.subtitle)}.")
        yield from _drawn([each for each in whole.sections if isinstance(each, HeatMap)], subject)
        yield from _drawn(_moved_most(subject, change), subject)
        yield from (subject.prose(f"Unread: {reason}.", "magenta") for reason in change.report.unread)
        yield [line for note in phrases.footnotes(change.report) for line in subject.prose(note, "dim")]
    else:
        yield subject.prose(f"Since {checkpoint.previous.name}:")
        yield from _drawn(_moved_most(subject, change), subject)


def _moved_most(subject: Subject, change: Change) -> Iterator[Section]:
    """Yields the table of a module's tensors that changed most.

    First come those that differ and have no relative L2, such as one that turned to NaN.
    """
    node = subject.node
    related = ((name, change.relation[name]) for name in node.names if name in change.relation)
    sizes = {name: 0 if how == "identical" else change.relative_l2.get(name) or math.inf for name, how in related}
    rows: list[list[Cell]] = [
        [
            _short_name(name, subject),
            _relation(name, change, subject),
            Share(sizes[name]) if sizes[name] < math.inf else None,
        ]
        for name in _top_names(node, sizes)
    ]
    if rows:
        columns = [Column("Tensor"), Column("Relation"), Column("Change")]
        yield Table("Tensors", columns, rows, _note(node, len(rows), "change"))


def _relation(name: str, change: Change, subject: Subject) -> str:
    is_still_broken = change.relation[name] == "identical" and subject.state.holds_non_finite([name])
    return "NaN/Inf" if is_still_broken else change.relation[name]


def _non_finite_count(row: TensorStats) -> int | None:
    return (row.nan or 0) + (row.inf or 0) or None


def _short_name(name: str, subject: Subject) -> str:
    """Returns a tensor's name below the module, shortened to leave room for its statistics."""
    terminal = subject.terminal
    return shortened(terminal.clean(name[len(subject.node.path) :]), terminal.width - _ROOM_FOR_STATS, terminal)


def _top_names(node: Node, stats: dict[str, float]) -> list[str]:
    return heapq.nlargest(_MAX_ROWS, filter(stats.__contains__, node.names), key=stats.__getitem__)


def _note(node: Node, shown: int, stat: str) -> str:
    return f"The {shown} of {len(node.names):,} with the largest {stat}." if shown < len(node.names) else ""


def _change_phrase(change: TensorChange, subject: Subject) -> str:
    if change.relation == "identical" and subject.state.holds_non_finite(subject.node.names):
        return "it still holds the same NaN or Inf"
    size = f" by {percent(change.relative_l2)} of its norm" if change.relative_l2 else ""
    return change.relation + size + (f" ({change.explanation})" if change.explanation else "")


def _retitled(section: Section, title: str, without: tuple[str, ...] = ()) -> Section:
    """Returns the facts under another title, and without those that the heading gives already."""
    assert isinstance(section, Facts)
    return Facts(title, [pair for pair in section.pairs if pair[0] not in without])


def _is_blank(section: Section) -> bool:
    return isinstance(section, HeatMap) and all(value is None for row in section.values for value in row)


def _drawn(sections: Iterable[Section], subject: Subject) -> list[Paragraph]:
    return [draw(_narrowed(section), subject.terminal) for section in sections]


def _narrowed(section: Section) -> Section:
    """Drops a table's empty columns, and shortens a heat map's row labels.

    A tensor's map then fits 80 columns beside the tree. Cells that had to merge would hide a gap.
    """
    if isinstance(section, Table):
        return section.without_empty_columns()
    if isinstance(section, HeatMap):
        return structs.replace(section, row_labels=[label.removeprefix("row ") for label in section.row_labels])
    return section


def value_lines(subject: Subject, checkpoint: OpenCheckpoint, corner: Corner, height: int, pool: Pool) -> list[Line]:
    """Returns the page of the Values tab: a grid of as many values as fit, from `corner` on."""
    tensor = checkpoint.tensors[subject.node.path]
    lines = heading(subject)
    top, left = corner
    last_row = max(grid_shape(tensor.shape)[0] - 1, 0)
    margin = len(_row_label(tensor.shape, last_row))
    width = _cell_width(tensor)
    rows = max(height - len(lines) - 1, 1)
    columns = max((subject.terminal.width - margin) // width, 1)
    window = checkpoint.read_values(tensor.name, corner, rows, columns, pool)
    if not window.size:
        return [*lines, [], *subject.prose("It holds no values.", "dim")]
    ticks = (str(left + at).rjust(width) for at in range(window.shape[1]) if len(tensor.shape) > 1)
    lines.append([(" " * margin + "".join(ticks), "dim")])
    for at, row in enumerate(window.tolist()):
        lines.append(
            [(_row_label(tensor.shape, top + at).rjust(margin), "dim"), *(_value_cell(each, width) for each in row)]
        )
    return lines


def _cell_width(tensor: Tensor) -> int:
    name = tensor.dtype.name
    if name.endswith("int64"):
        return _INTEGER_WIDTH
    return _CELL_WIDTH + 1 if name.endswith(("int32", "float64")) else _CELL_WIDTH


def _row_label(shape: Shape, row: int) -> str:
    return ",".join(map(str, row_index(shape, row))) if math.prod(shape) else ""


def _value_cell(value: Any, width: int) -> Span:
    if math.isnan(value):
        return "NaN".rjust(width), "bold red"
    if math.isinf(value):
        return ("Inf" if value > 0 else "-Inf").rjust(width), "bold red"
    whole = f"{int(value)}"
    text = whole if value == int(value) and len(whole) < width else f"{value:.4g}"
    return text.rjust(width), "" if value else "dim"
