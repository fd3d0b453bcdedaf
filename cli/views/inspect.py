"""The view of `inspect`: one row a role, each tensor on request, or one tensor in depth."""

import math
from collections.abc import Iterator
from operator import attrgetter

from tfdebug.analyzers.commands.inspect.report import GroupStats, InspectReport, InspectSummary, Pooled, TensorDetail
from tfdebug.analyzers.common.tensor_stats import TensorStats
from tfdebug.analyzers.core.statistics import median
from tfdebug.analyzers.core.wording import byte_size, counted, listed, quantity
from tfdebug.cli.options import Listing
from tfdebug.cli.views import Presentation, ranking
from tfdebug.cli.views.heat_maps import depth_maps, grid_map
from tfdebug.cli.views.sections import (
    Cell,
    Column,
    Facts,
    HeatMap,
    Histogram,
    Page,
    Section,
    SmallHistogram,
    Sparkline,
    Table,
    optional_share,
    prioritized_columns,
    shape_text,
)

_MAX_ROLES = 24
"""With the findings above it, a table this long fits a screen or two."""


def _largest(stats: TensorStats | Pooled) -> float | None:
    if stats.inf:
        return math.inf
    return None if stats.min is None or stats.max is None else max(abs(stats.min), abs(stats.max))


def _zero_share(stats: TensorStats | Pooled) -> float | None:
    return stats.zeros / stats.count if stats.zeros is not None and stats.count else None


_STATS = ("count", "nan", "inf", "min", "max", "mean", "std", "rms", "l2", "skewness", "kurtosis", "entropy")
SORT_KEYS: ranking.SortKeys = {"largest": _largest, "zeros": _zero_share, **{key: attrgetter(key) for key in _STATS}}


def page(report: InspectReport, presentation: Presentation) -> Page:
    return Page(list(_subtitle(report)), list(_sections(report, presentation)))


def _subtitle(report: InspectReport) -> Iterator[str]:
    summary = report.summary
    if summary.tensors:
        yield f"{quantity(summary.count)} {'value' if summary.count == 1 else 'values'}"
    dtypes = list(summary.by_dtype) or list(dict.fromkeys(row.dtype for row in report.tensors))
    if dtypes:
        yield listed(dtypes)
    if report.sources:
        yield f"{byte_size(sum(source.bytes for source in report.sources))} in {counted(len(report.sources), 'file')}"
    if report.other_tensors:
        yield f"{counted(len(report.other_tensors), 'other tensor')}"


def _sections(report: InspectReport, presentation: Presentation) -> Iterator[Section]:
    summary, listing = report.summary, presentation.listing
    if summary.cast is not None:
        losses: list[tuple[str, Cell]] = [("overflow", summary.cast.overflow), ("flush to zero", summary.cast.flushed)]
        yield Facts(f"Values lost in a cast to {summary.cast.dtype}", losses)
    if report.detail is not None and report.tensors:
        yield from tensor_sections(report.tensors[0], report.detail)
        return
    if not report.tensors:
        return
    if presentation.spacious:
        yield from rms_by_depth(summary.groups)
    if presentation.spacious or not ranking.is_asked_for(listing):
        yield _roles(summary, ranking.MAX_ROWS_UNASKED if presentation.spacious else _MAX_ROLES)
    if presentation.spacious or ranking.is_asked_for(listing):
        yield _tensors(report, listing)


def rms_by_depth(groups: list[GroupStats]) -> Iterator[HeatMap]:
    """Yields maps of each role's RMS in each block, relative to the role's median."""
    rows = []
    for group in groups:
        if known := [rms for rms in group.block_rms if rms]:
            typical = median(known)
            ratios = [None if rms is None else rms / typical for rms in group.block_rms]
            rows.append((group.group, dict(zip(group.blocks, ratios, strict=False))))
    return depth_maps("RMS by depth", rows, "Relative to the median of each row.", centre=1)


def _roles(summary: InspectSummary, limit: int) -> Table:
    groups = summary.groups
    kept = set(sorted(range(len(groups)), key=lambda number: _row_priority(groups[number]))[:limit])
    rows: list[list[Cell]] = [
        [
            group.group,
            group.role.value,
            group.tensors,
            shape_text(group.shape),
            group.pooled.nan + group.pooled.inf or None,
            group.pooled.rms,
            _largest(group.pooled),
            optional_share(_zero_share(group.pooled)),
            Sparkline(group.block_rms) if len(group.blocks) > 1 and group.pooled.tensors else None,
            SmallHistogram(group.profile) if any(group.profile) else None,
        ]
        for number, group in enumerate(groups)
        if number in kept
    ]
    note = ""
    if hidden := len(groups) - len(kept) + summary.groups_left_out:
        note = f"{counted(hidden, 'smaller role')} not shown; --all lists each tensor."
    titles = {"Role": 0, "Kind": 6, "n": 4, "Shape": 5, "NaN/Inf": 0, "RMS": 0, "Largest": 3, "Zeros": 7}
    titles |= {"By depth": 1, "Values": 2}
    return Table("Roles", prioritized_columns(titles), rows, note)


def _row_priority(group: GroupStats) -> tuple[bool, int]:
    """Sort key: roles with a NaN or an Inf first, then the largest."""
    return not (group.pooled.nan or group.pooled.inf), -group.count


def _tensors(report: InspectReport, listing: Listing) -> Table:
    order, note = ranking.ranked(report.tensors, listing, SORT_KEYS, default="largest")
    key = ranking.sort_key(listing, default="largest")
    pooled = report.summary.by_dtype.values()
    priorities = {"rms": 1, "largest": 2, "mean": 5, "std": 6, "min": 8, "max": 8, "zeros": 7, "kurtosis": 9}
    priorities |= {stat: 0 for stat in ("nan", "inf") if any(getattr(each, stat) for each in pooled)}
    if key != "name":
        priorities[key] = 0
    titles = {"rms": "RMS", "l2": "L2", "nan": "NaN"}
    columns = [Column("Tensor"), Column("Dtype", 4), Column("Shape", 3)]
    columns += [Column(titles.get(stat, stat.capitalize()), priority) for stat, priority in priorities.items()]

    def cells(row: TensorStats) -> list[Cell]:
        stats = (optional_share(_zero_share(row)) if stat == "zeros" else SORT_KEYS[stat](row) for stat in priorities)
        return [row.name, row.quantization or row.dtype, shape_text(row.shape), *stats]

    return Table("Tensors", columns, ranking.cells_in_order(report.tensors, order, cells), note)


def tensor_sections(row: TensorStats, detail: TensorDetail) -> Iterator[Section]:
    """Yields the sections that show one tensor in depth."""
    header: list[tuple[str, Cell]] = [("role", row.role.value), ("dtype", row.dtype), ("shape", shape_text(row.shape))]
    yield Facts(row.name, header + [(stat, getattr(row, stat)) for stat in (*_STATS, "zeros")])
    if row.min is None or row.max is None:
        return
    yield Histogram("Values", row.min, row.max, detail.histogram)
    yield Facts(
        "Quantiles", [(f"{100 * float('0.' + name[1:]):g}%", value) for name, value in detail.quantiles.items()]
    )
    yield Facts("Largest values", [(str(element.index), element.value) for element in detail.largest])
    axes = [(name, norms) for name, norms in (("rows", row.rows), ("columns", row.columns)) if norms]
    if axes:
        columns = [Column(title) for title in ("Norms of", "Count", "Typical", "Largest", "At", "Dead")]
        yield Table("Norms", columns, [[name, n.count, n.typical, n.largest, n.largest_at, n.dead] for name, n in axes])
    if row.count > 1:
        yield grid_map("RMS of", detail.block_rms, detail.block_shape)
