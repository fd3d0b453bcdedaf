"""`--all`, `--sort` and `--top`, for any command's list of tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from tfdebug.cli.options import Listing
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


def ranked(rows: Sequence[Row], listing: Listing, keys: SortKeys, default: str) -> tuple[Sequence[Row], str]:
    """The rows to list, and a note on those left out. Rows come in natural order; undefined figures go last."""
    check_sort_key(listing, keys)
    total, key, reverse = len(rows), sort_key(listing, default), (listing.sort or "").startswith("-")
    if key == "name":
        rows = rows[::-1] if reverse else rows
    else:
        figure, sign = keys[key], 1 if reverse else -1
        rows = sorted(rows, key=lambda row: (figure(row) is None, sign * (figure(row) or 0)))
    rows = rows[: listing.top or (None if is_asked_for(listing) else MOST_ROWS_UNASKED)]
    return rows, f"The first {len(rows):,} of {total:,}; --all lists every one." if len(rows) < total else ""
