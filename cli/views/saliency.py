"""The view of `saliency`: where the importance lies, the tokens that move the loss, and the vocabulary."""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

from tfdebug.analyzers.commands.saliency.report import SaliencyReport, TokenRow, Vocabulary
from tfdebug.cli.options import Listing
from tfdebug.cli.views import Presentation, ranking
from tfdebug.cli.views.heat_maps import head_maps
from tfdebug.cli.views.sections import Cell, Column, Page, Section, Sparkline, Table, optional_share

_TOP_ROWS = 6
_MAX_STACKS = 12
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
    listing = ranking.top_unless_asked(presentation, _TOP_ROWS)
    limit = ranking.row_limit(listing, ranking.MAX_ROWS_UNASKED if presentation.spacious else _TOP_ROWS)
    if report.blocks:
        yield _blocks(report)
    if presentation.spacious or not asked:
        yield from head_maps("Share of heads", ((h.layer, h.head, h.share) for h in report.heads), as_percent=True)
    if report.tensors:
        yield _tensors(report, listing)
    if report.tokens:
        yield _tokens(report, limit)
    if report.vocabulary:
        yield from _vocabulary(report.vocabulary, limit)


def _blocks(report: SaliencyReport) -> Table:
    rows: list[list[Cell]] = []
    for stack, found in groupby(report.blocks, attrgetter("stack")):
        blocks = list(found)
        top = max(blocks, key=lambda block: block.importance or 0)
        total = None if top.share is None else sum(block.share or 0 for block in blocks)
        rows.append(
            [
                stack,
                optional_share(total),
                Sparkline([b.importance for b in blocks]),
                top.block,
                optional_share(top.share),
            ]
        )
    columns = [Column(title) for title in ("Importance of", "Share", "By block", "Top block", "Its share")]
    return Table("Blocks", columns, rows[:_MAX_STACKS])


def _tensors(report: SaliencyReport, listing: Listing) -> Table:
    order, note = ranking.ranked(report.tensors, listing, SORT_KEYS, default="importance")
    columns = [Column("Tensor"), Column("Importance"), Column("Share"), Column("Signed", 3), Column("Values", 4)]
    shown = (report.tensors[index] for index in order)
    return Table(
        "Tensors", columns, [[t.name, t.importance, optional_share(t.share), t.signed, t.count] for t in shown], note
    )


def _token_text(token: str | None, token_id: int | None) -> str:
    if token is not None:
        return repr(token[:40])
    return "?" if token_id is None else f"id:{token_id}"


def _tokens(report: SaliencyReport, limit: int | None) -> Table:
    tokens = report.tokens
    if limit is not None and limit < len(tokens):
        tokens = sorted(tokens, key=lambda token: -abs(token.attribution or 0))[:limit]
    columns = [Column(title) for title in ("Input token", "Sequence", "Position", "Attribution", "Share", "Gradient")]
    rows: list[list[Cell]] = [
        [_token_text(t.token, t.id), t.sequence, t.position, t.attribution, optional_share(t.share), t.gradient_norm]
        for t in tokens
    ]
    note = f"A positive attribution raises the loss. {ranking.note_on_rest(len(tokens), len(report.tokens))}".rstrip()
    return Table("Token attribution", columns, rows, note)


def _vocabulary(vocabulary: Vocabulary, limit: int | None) -> Iterator[Table]:
    def table(title: str, rows: list[TokenRow], note: str = "") -> Table:
        columns = [Column(title), Column("Id"), Column("Cosine"), Column("Norm"), Column("Distance")]
        cells: list[list[Cell]] = [[_token_text(r.token, r.id), str(r.id), r.cosine, r.norm, r.distance] for r in rows]
        return Table(title, columns, cells, note)

    if shown := vocabulary.least_trained[:limit]:
        title, reference = _REFERENCES[vocabulary.reference]
        yield table(title, shown, f"By distance from {reference}; a typical token is at 1.")
    for each in vocabulary.neighbours:
        token = _token_text(each.of.token, each.of.id)
        note = "" if each.nearest else f"{token} is zero or not finite, so it has no neighbours."
        yield table(f"Nearest to {token}", each.nearest, note)
