"""Applies `--all`, `--sort` and `--top` to any command's list of tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, TypeVar

from tfdebug.cli.options import Listing
from tfdebug.cli.views import Presentation
from tfdebug.cli.views.sections import Cell
from tfdebug.loaders.errors import TfdebugError

Row = TypeVar("Row")
SortKeys = Mapping[str, Callable[[Any], float | None]]

MAX_ROWS_UNASKED = 2000
"""How many tensors a spacious format lists without being asked. A web browser slows down past this many rows."""


def is_asked_for(listing: Listing) -> bool:
    """Returns whether the user asked for a list, with `--all`, `--sort` or `--top`."""
    return listing.all or listing.sort is not None or listing.top is not None


def top_unless_asked(presentation: Presentation, top: int) -> Listing:
    """Returns the listing, cut to its `top` rows unless the user asked for a list or the format has room."""
    if presentation.spacious or is_asked_for(presentation.listing):
        return presentation.listing
    return replace(presentation.listing, top=top)


def row_limit(listing: Listing, default: int) -> int | None:
    """Returns how many rows to show: `--top`, None for `--all`, or else `default`."""
    if listing.top:
        return listing.top
    return None if listing.all else default


def check_sort_key(listing: Listing, keys: SortKeys) -> None:
    """Raises `TfdebugError` if `--sort` names none of the keys."""
    if listing.sort is not None and listing.sort.removeprefix("-") not in ("name", *keys):
        raise TfdebugError(f"--sort: {listing.sort!r} is not one of name, {', '.join(keys)}")


def sort_key(listing: Listing, default: str) -> str:
    """Returns the key to sort by, without its sign. `default` is what `--top` ranks by when it stands alone."""
    if listing.sort:
        return listing.sort.removeprefix("-")
    return default if listing.top else "name"


def ranked(rows: Sequence[Row], listing: Listing, keys: SortKeys, default: str) -> tuple[list[int], str]:
    """Returns the indices of the rows to list, and a note on the rest.

    `rows` must be in natural order. A row whose statistic is undefined goes last.
    """
    check_sort_key(listing, keys)
    order = list(range(len(rows)))
    key = sort_key(listing, default)
    reverse = (listing.sort or "").startswith("-")
    if key != "name":
        sign = 1 if reverse else -1
        stats = [math.inf if value is None else sign * value for value in map(keys[key], rows)]
        order.sort(key=stats.__getitem__)
    elif reverse:
        order.reverse()
    default_limit = None if is_asked_for(listing) else MAX_ROWS_UNASKED
    order = order[: listing.top or default_limit]
    return order, note_on_rest(len(order), len(rows))


def note_on_rest(shown: int, total: int, which: str | None = "first") -> str:
    """Returns the note under a table that shows only some rows, such as the `first` or `largest`; else nothing."""
    if shown >= total:
        return ""
    note = f"{shown:,} of {total:,}; --all lists every one."
    return f"The {which} {note}" if which else note


def cells_in_order(rows: Sequence[Row], order: list[int], cells: Callable[[Row], list[Cell]]) -> list[list[Cell]]:
    """Returns the cells of the rows at these indices. It walks the rows once, since a report may build them lazily."""
    wanted = set(order)
    built = {index: cells(row) for index, row in enumerate(islice(rows, max(order, default=-1) + 1)) if index in wanted}
    return [built[index] for index in order]
