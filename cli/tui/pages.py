"""What the pane says of a tensor or a module. Pages are drawn in the background, since they may read."""

import heapq
import math
from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct, structs
from rich.cells import chop_cells

from tfdebug.analyzers.commands.browse.module_tree import Node
from tfdebug.analyzers.commands.browse.open_checkpoint import Change, Inspection, OpenCheckpoint
from tfdebug.analyzers.commands.browse.view_state import ViewState
from tfdebug.analyzers.commands.compare.report import TensorChange
from tfdebug.analyzers.common.tensor_stats import TensorStats
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.report import Finding
from tfdebug.analyzers.core.wording import byte_size, counted, percent, quantity
from tfdebug.cli.options import Listing
from tfdebug.cli.reporters import phrases
from tfdebug.cli.reporters.table import finding_lines
from tfdebug.cli.reporters.terminal import Line, Terminal
from tfdebug.cli.reporters.terminal_sections import draw
from tfdebug.cli.tui.lines import MARK_STYLES, fitted
from tfdebug.cli.views import Presentation, compare, inspect, page_of
from tfdebug.cli.views.heat_maps import shape_text
from tfdebug.cli.views.sections import Cell, Column, Facts, HeatMap, Histogram, Section, Share, Table

Tab = Literal["Figures", "Heat map", "Values", "Change"]
Block = Iterable[Line]
"""A blank line follows each."""

_MOST_FINDINGS = 50
_MOST_ROWS = 20
_ROOM_FOR_FIGURES = 19
_WIDTH_FOR_ROLES = 80
_PLAIN = Presentation(Listing())
_NOT_YET = "Not measured yet."


class Subject(Struct, frozen=True):
    sight: ViewState
    node: Node
    terminal: Terminal
    """As wide as the pane."""
    finding: Finding | None = None
    """The one to show first."""

    def prose(self, text: str, style: str = "") -> list[Line]:
        return list(self.terminal.prose(text, style))


def name_lines(subject: Subject) -> list[Line]:
    node, terminal = subject.node, subject.terminal
    name = terminal.clean(node.path if node.is_tensor else node.path[:-1] if node.parent else "")
    return [[(part, "bold")] for part in chop_cells(name, terminal.width) if part]


def heading(subject: Subject) -> list[Line]:
    """From headers alone."""
    node, visit, terminal, lines = subject.node, subject.sight.visit, subject.terminal, name_lines(subject)
    tensors = [visit.tensors[name] for name in node.names if name in visit.tensors] if visit else []
    if not tensors:
        return lines
    if node.is_tensor:
        facts = [tensors[0].quantization or tensors[0].dtype.name, shape_text(tensors[0].shape)]
    else:
        facts = [counted(len(tensors), "tensor"), f"{quantity(sum(tensor.count for tensor in tensors))} values"]
    facts += [] if any(each.quantization for each in tensors) else [byte_size(sum(each.nbytes for each in tensors))]
    return lines + subject.prose(terminal.glyphs.separator.join(facts), "dim")


def page(subject: Subject, tab: Tab, pool: Pool | None) -> list[Line]:
    """Without a pool it reads nothing, and says what is known already."""
    sight, lines = subject.sight, heading(subject)
    blocks: list[Block] = [subject.prose(f"{sight.failure}.", MARK_STYLES["unread"])] if sight.failure else []
    if sight.visit is None:
        blocks += [] if sight.failure else [subject.prose(_NOT_YET, "dim")]
    elif tab == "Change":
        blocks += _change(subject, sight.visit, pool)
    elif subject.node.is_tensor:
        blocks += _tensor(subject, sight.visit, tab, pool)
    else:
        blocks += _module(subject, tab)
    for block in filter(None, map(list, blocks)):
        lines += [[], *block] if lines and tab != "Heat map" else block  # which just fits 24 lines without
    return lines


def _tensor(subject: Subject, visit: OpenCheckpoint, tab: Tab, pool: Pool | None) -> Iterator[Block]:
    name, sight = subject.node.path, subject.sight
    if tab == "Figures":
        yield from _findings(subject)
        if sight.inspection is None:
            yield subject.prose("Not judged: the rules need every tensor measured.", "dim")
        elif name in sight.inspection.unread and not visit.tensors[name].unreadable:
            yield subject.prose("Its weights were not checked; see the top row.", MARK_STYLES["unread"])
        if sight.change and visit.before and (change := sight.change.of(name)):
            yield subject.prose(f"Since {visit.before.name}: {_change_phrase(change)}.")
    if pool is None:
        yield subject.prose("Reading its values.", "dim")
        return
    look = visit.look(name, pool)
    if look.detail is None:
        yield subject.prose(f"Not read: {look.stats.unread}.", MARK_STYLES["unread"])
        return
    stats, *others = inspect.tensor_sections(look.stats, look.detail)
    others = [section for section in others if not _is_blank(section)]
    maps = [section for section in others if isinstance(section, HeatMap)]
    if tab == "Figures":
        yield from _drawn([_retitled(stats, "Figures", without=("dtype", "shape")), *others], subject)
    elif look.stats.count < 2:
        yield subject.prose("A heat map needs several values.", "dim")
    else:
        yield from _drawn(maps, subject) or [subject.prose("Every block holds NaN or Inf.", "red")]


def _module(subject: Subject, tab: Tab) -> Iterator[Block]:
    inspection, is_root = subject.sight.inspection, subject.node.parent is None
    if tab == "Values":
        yield subject.prose("Choose a tensor to see its values.", "dim")
    elif inspection is None:
        yield from _findings(subject) if tab == "Figures" else ()
        yield subject.prose("Not measured." if subject.sight.failure else _NOT_YET, "dim")
    elif tab == "Heat map":
        groups = inspection.report.summary.groups
        own = [group for group in groups if group.group.startswith(subject.node.path)]
        maps = list(inspect.rms_by_depth(own)) or list(inspect.rms_by_depth(groups))
        yield from _drawn(maps, subject) or [subject.prose("Choose a tensor to see its heat map.", "dim")]
    else:
        yield subject.prose(inspection.report.summary.headline, "bold") if is_root else []
        yield from _findings(subject)
        has_room = is_root and subject.terminal.width >= _WIDTH_FOR_ROLES
        yield from _drawn(page_of(inspection.report, _PLAIN).sections if has_room else [], subject)
        yield from _drawn(_largest(subject, inspection), subject)
        notes = phrases.footnotes(inspection.report) if is_root else []
        yield [line for note in notes for line in subject.prose(note, "dim")]


def _findings(subject: Subject) -> Iterator[Block]:
    sight = subject.sight
    if sight.report is None:
        return
    findings = sorted(sight.findings_on(subject.node), key=lambda finding: finding is not subject.finding)
    for finding in findings[:_MOST_FINDINGS]:
        if finding.suppressed:
            yield subject.prose(f"Accepted by a {finding.suppressed}, {finding.rule}: {finding.message}", "dim")
        else:  # the tree marks a finding's other tensors
            shown = structs.replace(finding, tensors=[]) if subject.node.is_tensor else finding
            yield finding_lines(sight.report, shown, subject.terminal)
    if hidden := len(findings[_MOST_FINDINGS:]):
        yield subject.prose(f"{counted(hidden, 'more finding')}; n goes through them.", "bold")


def _largest(subject: Subject, inspection: Inspection) -> Iterator[Section]:
    node = subject.node
    names = _top(node, inspection.rms)
    stats = (inspection.report.tensors[inspection.row_of[name]] for name in names)
    rows: list[list[Cell]] = [
        [_short_name(row.name, subject), shape_text(row.shape), _bad(row), row.rms, row.min, row.max] for row in stats
    ]
    titles = {"Tensor": 0, "Shape": 4, "NaN/Inf": 0, "RMS": 0, "Min": 3, "Max": 3}
    if rows:
        yield Table("Tensors", [Column(*each) for each in titles.items()], rows, _note(node, len(rows), "RMS"))


def _change(subject: Subject, visit: OpenCheckpoint, pool: Pool | None) -> Iterator[Block]:
    change, node = subject.sight.change, subject.node
    if visit.before is None:
        yield subject.prose("No checkpoint comes before this one.", "dim")
    elif node.is_tensor and pool:
        report = visit.compare(pool, tensor=node.path).report
        (row,) = report.tensors
        yield subject.prose(f"Since {visit.before.name}: {_change_phrase(row)}.")
        if report.detail:
            stats, *others = compare.pair_sections(row, report.detail)
            others.sort(key=lambda section: isinstance(section, Histogram))  # where it moved says more
            others = [section for section in others if not _is_blank(section)]
            yield from _drawn([_retitled(stats, "A is before, and B is here"), *others], subject)
    elif change is None or node.is_tensor:
        yield subject.prose("Not measured." if subject.sight.failure and not node.is_tensor else _NOT_YET, "dim")
    elif node.parent is None:
        whole = page_of(change.report, _PLAIN)
        yield subject.prose(f"Since {visit.before.name}: {', '.join(whole.subtitle)}.")
        yield from _drawn([each for each in whole.sections if isinstance(each, HeatMap)], subject)
        yield from _drawn(_moved_most(subject, change), subject)
        yield [line for note in phrases.footnotes(change.report) for line in subject.prose(note, "dim")]
    else:
        yield subject.prose(f"Since {visit.before.name}:")
        yield from _drawn(_moved_most(subject, change), subject)


def _moved_most(subject: Subject, change: Change) -> Iterator[Section]:
    """First come those that differ and have no figure for it, such as one that turned to NaN."""
    node = subject.node
    related = ((name, change.relation[name]) for name in node.names if name in change.relation)
    sizes = {name: 0 if how == "identical" else change.relative_l2.get(name) or math.inf for name, how in related}
    rows: list[list[Cell]] = [
        [_short_name(name, subject), change.relation[name], Share(sizes[name]) if sizes[name] < math.inf else None]
        for name in _top(node, sizes)
    ]
    if rows:
        columns = [Column("Tensor"), Column("Relation"), Column("Change")]
        yield Table("Tensors", columns, rows, _note(node, len(rows), "change"))


def _bad(row: TensorStats) -> int | None:
    return (row.nan or 0) + (row.inf or 0) or None


def _short_name(name: str, subject: Subject) -> str:
    terminal = subject.terminal
    return fitted(terminal.clean(name[len(subject.node.path) :]), terminal.width - _ROOM_FOR_FIGURES, terminal)


def _top(node: Node, stats: dict[str, float]) -> list[str]:
    return heapq.nlargest(_MOST_ROWS, filter(stats.__contains__, node.names), key=stats.__getitem__)


def _note(node: Node, shown: int, figure: str) -> str:
    return f"The {shown} of {len(node.names):,} with the largest {figure}." if shown < len(node.names) else ""


def _change_phrase(change: TensorChange) -> str:
    size = f" by {percent(change.relative_l2)} of its norm" if change.relative_l2 else ""
    return change.relation + size + (f" ({change.explanation})" if change.explanation else "")


def _retitled(section: Section, title: str, without: tuple[str, ...] = ()) -> Section:
    """The heading has said the rest."""
    assert isinstance(section, Facts)
    return Facts(title, [pair for pair in section.pairs if pair[0] not in without])


def _is_blank(section: Section) -> bool:
    return isinstance(section, HeatMap) and all(value is None for row in section.values for value in row)


def _drawn(sections: Iterable[Section], subject: Subject) -> list[Block]:
    return [draw(_narrowed(section), subject.terminal) for section in sections]


def _narrowed(section: Section) -> Section:
    """So that a tensor's map fits 80 columns beside the tree. Cells that had to merge would hide a gap."""
    if not isinstance(section, HeatMap):
        return section
    return structs.replace(section, row_labels=[label.removeprefix("row ") for label in section.row_labels])
