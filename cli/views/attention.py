"""The view of `attention`: a layer-by-head map, and the heads that stand out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter

from tfdebug.analyzers.commands.attention.report import AttentionLayer, AttentionReport, HeadStats, MapStats
from tfdebug.analyzers.core.wording import counted
from tfdebug.cli.options import Listing
from tfdebug.cli.views import Presentation, ranking
from tfdebug.cli.views.heat_maps import head_maps
from tfdebug.cli.views.sections import Cell, Column, Page, Section, Table, optional_share

_TOP_HEADS = 6
_MAX_LAYOUTS = 3
_WEIGHT_COLUMNS = {
    "q_norm": Column("Q", 3),
    "k_norm": Column("K", 3),
    "v_norm": Column("V", 3),
    "o_norm": Column("O", 3),
    "ov_norm": Column("OV", 1),
    "logit_scale": Column("Logit scale"),
    "similarity": Column("Similarity", 4),
}
_MAP_COLUMNS = {
    "entropy": Column("Entropy", 4),
    "relative_entropy": Column("Relative"),
    "first_token": Column("First"),
    "previous_token": Column("Previous"),
    "local": Column("Local", 3),
}

SORT_KEYS: ranking.SortKeys = {key: attrgetter(key) for key in (*_WEIGHT_COLUMNS, *_MAP_COLUMNS)}


def page(report: AttentionReport, presentation: Presentation) -> Page:
    summary = report.summary
    layouts = Counter(map(_layout, summary.layers)).most_common(_MAX_LAYOUTS)
    subtitle = [f"{counted(count, 'layer')} of {layout}" for layout, count in layouts]
    if summary.sequences:
        when = "" if summary.step is None else f" at step {summary.step:,}"
        subtitle.append(f"maps of {counted(summary.sequences, 'sequence')}{when}")
    return Page(subtitle, list(_sections(report, presentation)))


def _layout(layer: AttentionLayer) -> str:
    text = counted(layer.heads, "head")
    if layer.kv_heads < layer.heads:
        text += f" sharing {counted(layer.kv_heads, 'key')}"
    if layer.layout != "separate":
        text += f", fused and {layer.layout}"
        if layer.layout_is_inferred:
            text += " (inferred)"
    return text


def _sections(report: AttentionReport, presentation: Presentation) -> Iterator[Section]:
    listing, spacious = presentation.listing, presentation.spacious
    is_brief = not spacious and not ranking.is_asked_for(listing)
    has_scales = any(head.logit_scale is not None for head in report.heads)
    if spacious or is_brief:
        yield from head_maps("Logit scale", ((h.layer, h.head, h.logit_scale) for h in report.heads))
        if spacious or not has_scales:
            yield from head_maps("OV norm", ((h.layer, h.head, h.ov_norm) for h in report.heads))
        # On a logarithmic scale, one sharp head would leave all the others' entropies looking the same.
        focus = ((h.layer, h.head, _focus(h)) for h in report.maps)
        yield from head_maps("Focus (1 − relative entropy)", focus, as_percent=True)
        if spacious:
            first = ((h.layer, h.head, h.first_token) for h in report.maps)
            yield from head_maps("First token", first, as_percent=True, floor=0.05)
    key = (listing.sort or "name").removeprefix("-")
    if report.heads:
        own = replace(listing, top=_TOP_HEADS) if is_brief else _listing_for_table(listing, key not in _MAP_COLUMNS)
        order, note = ranking.ranked(report.heads, own, SORT_KEYS, "logit_scale" if has_scales else "ov_norm")
        columns = [Column("Layer"), Column("Head"), *_WEIGHT_COLUMNS.values()]
        yield Table("Weights", columns, [_weight_cells(report.heads[index]) for index in order], note)
    if report.maps:
        order, note = ranking.ranked(
            report.maps, _listing_for_table(listing, key not in _WEIGHT_COLUMNS), SORT_KEYS, "first_token"
        )
        if is_brief and len(report.maps) > _TOP_HEADS:
            order = _examples(report.maps)
            note = f"The clearest patterns of {len(report.maps):,} heads; --all lists every one."
        columns = [Column("Maps of"), Column("Head"), *_MAP_COLUMNS.values(), Column("Pattern", 1), Column("Rows", 5)]
        yield Table("Maps", columns, [_map_cells(report.maps[index]) for index in order], note)


def _focus(head: MapStats) -> float | None:
    return None if head.relative_entropy is None else max(round(1 - head.relative_entropy, 4), 0)


def _listing_for_table(listing: Listing, can_sort: bool) -> Listing:
    """Returns the listing for one of the two tables. One that lacks the statistic to sort by keeps its own order."""
    if can_sort:
        return listing
    default_top = None if listing.all else _TOP_HEADS
    return replace(listing, sort=None, top=listing.top or default_top)


def _examples(maps: list[MapStats]) -> list[int]:
    """Returns the indices of the two heads that attend most to the first, the previous and the nearby tokens."""
    chosen: list[int] = []
    for key in ("first_token", "previous_token", "local"):
        masses = [SORT_KEYS[key](head) or 0 for head in maps]
        chosen += sorted(range(len(maps)), key=masses.__getitem__, reverse=True)[:2]
    return list(dict.fromkeys(chosen))


def _weight_cells(head: HeadStats) -> list[Cell]:
    return [head.layer, head.head, *(getattr(head, key) for key in _WEIGHT_COLUMNS)]


def _map_cells(head: MapStats) -> list[Cell]:
    masses = (head.relative_entropy, head.first_token, head.previous_token, head.local)
    return [head.layer, head.head, head.entropy, *map(optional_share, masses), head.pattern, head.rows]
