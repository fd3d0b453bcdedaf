"""The view of `saliency`: where the importance lies, the tokens that move the loss, and the vocabulary."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from operator import attrgetter

from tfdebug.analyzers.commands.saliency.report import SaliencyReport, TokenRow, Vocabulary
from tfdebug.cli.options import Listing
from tfdebug.cli.views import Presentation, ranking
from tfdebug.cli.views.heat_maps import head_maps
from tfdebug.cli.views.sections import Cell, Column, Page, Section, Share, Sparkline, Table

_LARGEST, _MOST_STACKS = 6, 12
_REFERENCES = {
    "cluster": ("Least trained", "a cluster of nearly equal rows"),
    "mean": ("Least distinct", "the mean row, a weak sign of little training"),
}

SORT_KEYS: ranking.SortKeys = {key: attrgetter(key) for key in ("importance", "signed", "count")}


def page(report: SaliencyReport, presentation: Presentation) -> Page:
    steps = {"gradients": report.summary.step, "input gradients": report.summary.input_step}
    subtitle = [f"{kind} of step {step:,}" for kind, step in steps.items() if step is not None]
    return Page(subtitle, list(_sections(report, presentation)))


def _sections(report: SaliencyReport, presentation: Presentation) -> Iterator[Section]:
    asked = ranking.is_asked_for(presentation.listing)
    listing = presentation.listing if asked or presentation.spacious else replace(presentation.listing, top=_LARGEST)
    most = listing.top or (None if listing.all else ranking.MOST_ROWS_UNASKED if presentation.spacious else _LARGEST)
    if report.blocks:
        yield _blocks(report)
    if presentation.spacious or not asked:
        yield from head_maps("Share of heads", ((h.layer, h.head, h.share) for h in report.heads), as_percent=True)
    if report.tensors:
        yield _tensors(report, listing)
    if report.tokens:
        yield _tokens(report, most)
    if report.vocabulary:
        yield from _vocabulary(report.vocabulary, most)


def _share(value: float | None) -> Share | None:
    return None if value is None else Share(value)


def _blocks(report: SaliencyReport) -> Table:
    rows: list[list[Cell]] = []
    for stack, found in groupby(report.blocks, attrgetter("stack")):
        blocks = list(found)
        top = max(blocks, key=lambda block: block.importance or 0)
        total = None if top.share is None else sum(block.share or 0 for block in blocks)
        rows.append([stack, _share(total), Sparkline([b.importance for b in blocks]), top.block, _share(top.share)])
    columns = [Column(title) for title in ("Importance of", "Share", "By block", "Top block", "Its share")]
    return Table("Blocks", columns, rows[:_MOST_STACKS])


def _tensors(report: SaliencyReport, listing: Listing) -> Table:
    order, note = ranking.ranked(report.tensors, listing, SORT_KEYS, default="importance")
    columns = [Column("Tensor"), Column("Importance"), Column("Share"), Column("Signed", 3), Column("Values", 4)]
    shown = (report.tensors[place] for place in order)
    return Table("Tensors", columns, [[t.name, t.importance, _share(t.share), t.signed, t.count] for t in shown], note)


def _spelt(token: str | None, token_id: int | None) -> str:
    return repr(token[:40]) if token is not None else "?" if token_id is None else f"id:{token_id}"


def _tokens(report: SaliencyReport, most: int | None) -> Table:
    tokens = report.tokens
    if most is not None and most < len(tokens):
        tokens = sorted(tokens, key=lambda token: -abs(token.attribution or 0))[:most]
    columns = [Column(title) for title in ("Input token", "Sequence", "Place", "Attribution", "Share", "Gradient")]
    rows: list[list[Cell]] = [
        [_spelt(t.token, t.id), t.sequence, t.position, t.attribution, _share(t.share), t.gradient_norm] for t in tokens
    ]
    note = f"A positive attribution raises the loss. {ranking.note_on_rest(len(tokens), len(report.tokens))}".rstrip()
    return Table("Token attribution", columns, rows, note)


def _vocabulary(vocabulary: Vocabulary, most: int | None) -> Iterator[Table]:
    def table(title: str, rows: list[TokenRow], note: str = "") -> Table:
        columns = [Column(title), Column("Id"), Column("Cosine"), Column("Norm"), Column("Distance")]
        return Table(
            title, columns, [[_spelt(r.token, r.id), str(r.id), r.cosine, r.norm, r.distance] for r in rows], note
        )

    if shown := vocabulary.least_trained[:most]:
        title, reference = _REFERENCES[vocabulary.reference]
        yield table(title, shown, f"By distance from {reference}; a typical token is at 1.")
    for each in vocabulary.neighbours:
        note = "" if each.nearest else f"{_spelt(each.of.token, each.of.id)} has no direction, and so no neighbours."
        yield table(f"Nearest to {_spelt(each.of.token, each.of.id)}", each.nearest, note)
