"""`--all`, `--sort` and `--top`, for any command's list of tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, TypeVar

from tfdebug.cli.options import Listing
from tfdebug.cli.views.sections import Cell
from tfdebug.loaders.errors import TfdebugError

Row = TypeVar("Row")
SortKeys = Mapping[str, Callable[[Any], float | None]]

MOST_ROWS_UNASKED = 2000
"""A spacious format lists tensors without being asked; a browser slows down past this many rows."""


def is_asked_for(listing: Listing) -> bool:
    return listing.all or listing.sort is not None or listing.top is not None


def check_sort_key(listing: Listing, keys: SortKeys) -> None:
    if listing.sort is not None and listing.sort.removeprefix("-") not in ("name", *keys):
        raise TfdebugError(f"--sort: {listing.sort!r} is not one of name, {', '.join(keys)}")


def sort_key(listing: Listing, default: str) -> str:
    """`default` is what `--top` ranks by when it stands alone."""
    return (listing.sort or (default if listing.top else "name")).removeprefix("-")


def ranked(rows: Sequence[Row], listing: Listing, keys: SortKeys, default: str) -> tuple[list[int], str]:
    """The positions of the rows to list, and a note on the rest. Rows are in natural order; undefined goes last."""
    check_sort_key(listing, keys)
    order, key, reverse = list(range(len(rows))), sort_key(listing, default), (listing.sort or "").startswith("-")
    if key != "name":
        stats = [math.inf if value is None else value if reverse else -value for value in map(keys[key], rows)]
        order.sort(key=stats.__getitem__)
    elif reverse:
        order.reverse()
    order = order[: listing.top or (None if is_asked_for(listing) else MOST_ROWS_UNASKED)]
    return order, note_on_rest(len(order), len(rows))


def note_on_rest(shown: int, total: int, which: str = "first") -> str:
    return f"The {which} {shown:,} of {total:,}; --all lists every one." if shown < total else ""


def cells_in_order(rows: Sequence[Row], order: list[int], cells: Callable[[Row], list[Cell]]) -> list[list[Cell]]:
    """Walks the rows once, since a report may build them on demand."""
    wanted = set(order)
    built = {index: cells(row) for index, row in enumerate(islice(rows, max(order, default=-1) + 1)) if index in wanted}
    return [built[index] for index in order]
