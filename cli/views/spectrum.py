"""The view of `spectrum`: the medians of each role, and a map by depth."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tfdebug.analyzers.commands.spectrum.report import Spectrum, SpectrumReport
from tfdebug.analyzers.core.statistics import median, median_low
from tfdebug.analyzers.core.wording import number
from tfdebug.cli.options import Listing
from tfdebug.cli.views import Presentation, ranking
from tfdebug.cli.views.heat_maps import depth_maps
from tfdebug.cli.views.sections import Cell, Column, Page, Section, Share, Table, shape_text

_MAX_ROLES = 30
_MAX_MAPPED_ROLES = 16


class _Stat(NamedTuple):
    """A statistic of a spectrum, and how it is shown."""

    key: str
    column: Column
    is_share: bool = False

    def cell(self, value: float | None) -> Cell:
        return Share(value) if self.is_share and value is not None else value


_OF_MATRICES = (
    _Stat("spectral_norm", Column("σ max", 4)),
    _Stat("stable_rank", Column("Stable", 0)),
    _Stat("effective_rank", Column("Effective", 3)),
    _Stat("rank_99", Column("99% in", 9)),
    _Stat("alpha", Column("Alpha", 0)),
    _Stat("error", Column("Error", 7)),
    _Stat("ks_distance", Column("KS", 8)),
    _Stat("int8_error", Column("int8", 6), is_share=True),
    _Stat("int4_error", Column("int4", 3), is_share=True),
    _Stat("traps", Column("Traps", 2)),
)
_OF_UPDATES = (
    _Stat("relative_l2", Column("Change", 1), is_share=True),
    _Stat("spectral_norm", Column("σ max", 6)),
    _Stat("stable_rank", Column("Stable", 4)),
    _Stat("effective_rank", Column("Effective", 7)),
    _Stat("rank_90", Column("90% in", 3)),
    _Stat("rank_99", Column("99% in", 0)),
    _Stat("rank", Column("Rank", 2)),
    _Stat("lora_rank", Column("LoRA r", 0)),
)


def _getter(key: str) -> Callable[[Any], float | None]:
    """Returns a function that takes a statistic from a row or from its power-law fit; None if neither has it."""
    return lambda row: getattr(row, key, getattr(getattr(row, "power_law", None), key, None))


SORT_KEYS: ranking.SortKeys = {stat.key: _getter(stat.key) for stat in (*_OF_MATRICES, *_OF_UPDATES)}


def page(report: SpectrumReport, presentation: Presentation) -> Page:
    summary = report.summary
    medians = {"alpha": summary.median_alpha, "stable rank": summary.median_stable_rank}
    subtitle = [f"median {name} {number(value)}" for name, value in medians.items() if value is not None]
    if estimated := sum(row.approximate for row in (*report.matrices, *report.updates)):
        subtitle.append(f"{estimated:,} approximate (~), to stay within {summary.memory_mib:,} MiB")
    return Page(subtitle, list(_sections(report, presentation)))


def _sections(report: SpectrumReport, presentation: Presentation) -> Iterator[Section]:
    spacious = presentation.spacious
    asked = ranking.is_asked_for(presentation.listing)
    kinds: list[tuple[str, Sequence[Spectrum], Sequence[_Stat], str]] = [
        ("Updates", report.updates, _OF_UPDATES, "rank_90"),
        ("Weights", report.matrices, _OF_MATRICES, "stable_rank"),
    ]
    present = [kind for kind in kinds if kind[1]]
    for title, rows, possible, drawn in present:
        stats = [stat for stat in possible if _median(rows, stat.key) is not None]
        roles: dict[str, list[Spectrum]] = defaultdict(list)
        for row in rows:
            roles[row.group].append(row)
        if spacious or not asked:
            yield _medians(title, roles, stats, None if spacious else _MAX_ROLES)
        has_room = spacious or (not asked and len(present) == 1 and len(roles) <= _MAX_MAPPED_ROLES)
        if has_room and any(map(SORT_KEYS[drawn], rows)):
            name = "Stable rank" if drawn == "stable_rank" else "Directions that hold 90% of the update"
            yield from depth_maps(name, [(role, _by_block(members, drawn)) for role, members in roles.items()])
        if spacious or asked:
            yield _matrices(title, rows, stats, presentation.listing)


def _median(rows: Sequence[Spectrum], key: str) -> float | None:
    values = [value for value in map(SORT_KEYS[key], rows) if value is not None]
    if not values:
        return None
    return median_low(values) if isinstance(values[0], int) else median(values)


def _by_block(rows: Sequence[Spectrum], key: str) -> dict[int, float | None]:
    blocks: dict[int, list[Spectrum]] = defaultdict(list)
    for row in rows:
        if row.block is not None:
            blocks[row.block].append(row)
    return {block: _median(members, key) for block, members in sorted(blocks.items())}


def _medians(title: str, roles: dict[str, list[Spectrum]], stats: Sequence[_Stat], limit: int | None) -> Table:
    largest = set(sorted(roles, key=lambda role: -sum(row.shape[0] * row.shape[1] for row in roles[role]))[:limit])
    cells: list[list[Cell]] = []
    for role, rows in roles.items():
        if role in largest:
            shapes = {row.shape for row in rows}
            label = f"{role} ~" if any(row.approximate for row in rows) else role
            shape = shape_text(shapes.pop() if len(shapes) == 1 else None)
            cells.append([label, len(rows), shape, *(stat.cell(_median(rows, stat.key)) for stat in stats)])
    columns = [Column(f"{title} (medians)"), Column("n", 5), Column("Shape", 5), *(each.column for each in stats)]
    note = (
        f"The largest {limit} of {len(roles):,} roles; --all lists every matrix." if len(largest) < len(roles) else ""
    )
    return Table(f"{title} by role", columns, cells, note)


def _matrices(title: str, rows: Sequence[Spectrum], stats: Sequence[_Stat], listing: Listing) -> Table:
    order, note = ranking.ranked(rows, listing, SORT_KEYS, "spectral_norm")
    key = ranking.sort_key(listing, "spectral_norm")

    def cells(row: Spectrum) -> list[Cell]:
        values = (stat.cell(SORT_KEYS[stat.key](row)) for stat in stats)
        return [f"{row.label} ~" if row.approximate else row.label, shape_text(row.shape), *values]

    columns = [Column(each.column.title) if each.key == key else each.column for each in stats]
    return Table(title, [Column(title), Column("Shape", 5), *columns], ranking.cells_in_order(rows, order, cells), note)
