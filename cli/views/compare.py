"""The view of `compare`: where the change lies by role and depth, and the tensors that moved most."""

from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter

from tfdebug.analyzers.commands.compare.report import (
    ChangeDetail,
    CompareReport,
    QuantizationType,
    SettingChange,
    TensorChange,
)
from tfdebug.analyzers.core.wording import percent
from tfdebug.analyzers.model.roles import LEARNED
from tfdebug.cli.options import Listing
from tfdebug.cli.views import Presentation, ranking
from tfdebug.cli.views.heat_maps import depth_maps, grid_map
from tfdebug.cli.views.sections import (
    Cell,
    Column,
    Facts,
    Histogram,
    Page,
    Precise,
    Section,
    Sentences,
    Share,
    Table,
    optional_share,
    prioritized_columns,
    shape_text,
)

_MAX_MAP_ROWS = 24
_TOP_TENSORS = 8
_TOP_SETTINGS = 12
_MAX_VALUE_WIDTH = 16
"""Two values of this width leave room for a setting's name in 80 columns."""

SORT_KEYS: ranking.SortKeys = {
    key: attrgetter(key) for key in ("relative_l2", "max_abs_diff", "cosine", "changed", "count")
}


def page(report: CompareReport, presentation: Presentation) -> Page:
    subtitle = [f"{count:,} {relation}" for relation, count in report.summary.relations.items()]
    if (model := report.summary.model) and model.relative_l2:
        subtitle.append(f"{percent(model.relative_l2)} change overall")
    if keys := report.summary.keys:
        subtitle.insert(0, f"A's {keys[0] or 'top level'} against B's {keys[1] or 'top level'}")
    return Page(subtitle, list(_sections(report, presentation)))


def _sections(report: CompareReport, presentation: Presentation) -> Iterator[Section]:
    if report.detail is not None and report.tensors:
        yield from pair_sections(report.tensors[0], report.detail)
        return
    summary = report.summary
    asked = ranking.is_asked_for(presentation.listing)
    is_unrelated = any(finding.rule == "unrelated-models" for finding in report.findings)
    if settings := [change for change in report.settings if not change.is_note or asked or presentation.spacious]:
        yield from _settings(settings, None if presentation.spacious or asked else _TOP_SETTINGS)
    moved = sum(pooled.moved for pooled in summary.by_role.values())
    if moved > 1 and not is_unrelated and (presentation.spacious or not asked):
        groups = [group for group in summary.groups if group.role in LEARNED and len(group.blocks) > 1]
        limit = None if presentation.spacious else _MAX_MAP_ROWS
        largest = sorted(groups, key=lambda group: -group.pooled.count)[:limit]
        kept = {group.group for group in largest}
        rows = [(g.group, dict(zip(g.blocks, g.block_relative_l2, strict=False))) for g in groups if g.group in kept]
        yield from depth_maps("Relative change", rows, as_percent=True)
    if summary.quantization and not is_unrelated:
        yield _quantization(summary.quantization)
    if asked or presentation.spacious:
        yield _tensors("Tensors", report, presentation.listing)
    elif moved and not is_unrelated:
        top = replace(presentation.listing, top=min(moved, _TOP_TENSORS))
        yield _tensors("Tensors that changed most", report, top)


def _settings(changes: list[SettingChange], limit: int | None) -> Iterator[Section]:
    """Yields a table of the settings that have short values, and then a sentence for each of the others."""
    rows: list[list[Cell]] = []
    sentences: list[tuple[str, str]] = []
    shown = sorted(changes, key=attrgetter("is_note"))[:limit]
    for change in shown:
        a, b = ("unset" if value is None else str(value).removesuffix(".0") for value in (change.a, change.b))
        if (change.a, change.b) == (None, None) or max(len(a), len(b)) > _MAX_VALUE_WIDTH:
            sentences.append((change.part, change.message))
        else:
            rows.append([change.key, change.part, a, b])
    if len(shown) < len(changes):
        sentences.append((f"{len(changes) - len(shown):,} more", "--all lists every one"))
    if rows:
        yield Table("Settings that differ", prioritized_columns({"Setting": 0, "In": 1, "A": 0, "B": 0}), rows)
    if sentences:
        yield Sentences("Other settings that differ" if rows else "Settings that differ", sentences)


def _quantization(types: list[QuantizationType]) -> Table:
    columns = prioritized_columns(
        {
            "Type": 0,
            "Tensors": 0,
            "Median error": 0,
            "Expected": 0,
            "Worst tensor": 3,
            "Worst error": 1,
            "Worst expected": 2,
        }
    )
    rows: list[list[Cell]] = [
        [
            each.type,
            each.tensors,
            Share(each.median_error),
            optional_share(each.median_expected_error),
            each.worst,
            Share(each.worst_error),
            optional_share(each.worst_expected_error),
        ]
        for each in types
    ]
    return Table("Quantization", columns, rows)


def _tensors(title: str, report: CompareReport, listing: Listing) -> Table:
    order, note = ranking.ranked(report.tensors, listing, SORT_KEYS, default="relative_l2")
    columns = prioritized_columns(
        {"Tensor": 0, "Relation": 0, "Type": 1, "Change": 0, "Expected": 2}
        | {"Cosine": 3, "Largest": 4, "Changed": 5, "In B": 6, "How": 7}
    )
    return Table(title, columns, ranking.cells_in_order(report.tensors, order, _cells), note)


def _cells(row: TensorChange) -> list[Cell]:
    return [
        row.name,
        f"{row.relation} (guess)" if row.matched_by == "similarity" else row.relation,
        " to ".join(filter(None, (row.quantization, row.quantization_b))),
        optional_share(row.relative_l2),
        optional_share(row.expected_error),
        None if row.cosine is None else Precise(row.cosine),
        row.max_abs_diff,
        Share(row.changed / row.count) if row.changed is not None and row.count else None,
        row.name_b if row.name_b != row.name else None,
        "; ".join(filter(None, (row.convention, row.explanation))),
    ]


def pair_sections(row: TensorChange, detail: ChangeDetail) -> Iterator[Section]:
    """Yields the sections that show one tensor's change in depth."""
    sides: list[tuple[str, Cell]] = [
        ("A", f"{row.quantization or row.dtype} {shape_text(row.shape)}"),
        ("B", f"{row.quantization_b or row.dtype_b} {shape_text(row.shape_b)}"),
    ]
    if row.name_b != row.name:
        sides.append(("name in B", row.name_b))
    if row.convention:
        sides.append(("measured after", row.convention))
    if row.expected_error is not None:
        sides.append(("expected_error", row.expected_error))
    yield Facts(row.name, [*sides, ("relation", row.relation), *((key, getattr(row, key)) for key in SORT_KEYS)])
    if row.elements:
        cells: list[list[Cell]] = [
            [str(e.index), *(f"{v:.9g}" if v is not None else "not finite" for v in (e.a, e.b)), e.flipped_bit]
            for e in row.elements
        ]
        yield Table("Changed elements", [Column(title) for title in ("Index", "A", "B", "Flipped bit")], cells)
    yield Histogram("Values in A", detail.low, detail.high, detail.histogram_a)
    yield Histogram("Values in B", detail.low, detail.high, detail.histogram_b)
    if row.changed and (row.count or 0) > 1:
        yield grid_map("RMS of B − A in", detail.block_rms, detail.block_shape)
