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
from tfdebug.cli.views.sections import Cell, Column, Page, Section, Share, Table

_LARGEST, _MOST_LAYOUTS = 6, 3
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
    layouts = Counter(map(_layout, summary.layers)).most_common(_MOST_LAYOUTS)
    subtitle = [f"{counted(count, 'layer')} of {layout}" for layout, count in layouts]
    if summary.sequences:
        when = "" if summary.step is None else f" at step {summary.step:,}"
        subtitle.append(f"maps of {counted(summary.sequences, 'sequence')}{when}")
    return Page(subtitle, list(_sections(report, presentation)))


def _layout(layer: AttentionLayer) -> str:
    shared = f" sharing {counted(layer.kv_heads, 'key')}" * (layer.kv_heads < layer.heads)
    fused = f", fused and {layer.layout}{' by its values' * layer.layout_is_inferred}" * (layer.layout != "separate")
    return f"{counted(layer.heads, 'head')}{shared}{fused}"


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
            yield from head_maps("First token", first, as_percent=True, least=0.05)
    key = (listing.sort or "name").removeprefix("-")
    if report.heads:
        own = replace(listing, top=_LARGEST) if is_brief else _own(listing, key not in _MAP_COLUMNS)
        order, note = ranking.ranked(report.heads, own, SORT_KEYS, "logit_scale" if has_scales else "ov_norm")
        columns = [Column("Layer"), Column("Head"), *_WEIGHT_COLUMNS.values()]
        yield Table("Weights", columns, [_weight_cells(report.heads[place]) for place in order], note)
    if report.maps:
        order, note = ranking.ranked(report.maps, _own(listing, key not in _WEIGHT_COLUMNS), SORT_KEYS, "first_token")
        if is_brief and len(report.maps) > _LARGEST:
            order, note = _examples(report.maps), f"The clearest of {len(report.maps):,}; --all lists every one."
        columns = [Column("Maps of"), Column("Head"), *_MAP_COLUMNS.values(), Column("Pattern", 1), Column("Rows", 5)]
        yield Table("Maps", columns, [_map_cells(report.maps[place]) for place in order], note)


def _focus(head: MapStats) -> float | None:
    return None if head.relative_entropy is None else max(round(1 - head.relative_entropy, 4), 0)


def _own(listing: Listing, can_sort: bool) -> Listing:
    """A table that lacks the figure asked for keeps its own order."""
    return listing if can_sort else replace(listing, sort=None, top=listing.top or (None if listing.all else _LARGEST))


def _examples(maps: list[MapStats]) -> list[int]:
    """The two strongest heads by each mass."""
    places = (
        sorted(range(len(maps)), key=lambda place: -(SORT_KEYS[key](maps[place]) or 0))[:2]
        for key in ("first_token", "previous_token", "local")
    )
    return list(dict.fromkeys(place for pair in places for place in pair))


def _weight_cells(head: HeadStats) -> list[Cell]:
    return [head.layer, head.head, *(getattr(head, key) for key in _WEIGHT_COLUMNS)]


def _map_cells(head: MapStats) -> list[Cell]:
    masses = (head.relative_entropy, head.first_token, head.previous_token, head.local)
    shares = (None if mass is None else Share(mass) for mass in masses)
    return [head.layer, head.head, head.entropy, *shares, head.pattern, head.rows]
