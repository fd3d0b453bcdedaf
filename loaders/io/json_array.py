"""Streams the items of a JSON array that may not fit in memory.

The text is cut where two objects seem to meet, and all before the cut is decoded as one array. Only a true boundary
gives valid JSON, so a wrong cut is noticed, and that text is then read item by item.
"""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

_LAST_BOUNDARY = re.compile(r".*\}(?=\s*,\s*\{)", re.DOTALL | re.ASCII)
_SEPARATOR = re.compile(r"[\s,]*")
_MAX_TOKEN_LENGTH = len("-Infinity")


class UnclosedArrayError(ValueError):
    """The text ends before the array does."""


class ItemTooLongError(ValueError):
    """One item is longer than the caller allows."""


class JsonArrayStream:
    """Iterates over an array's items, in batches.

    At a malformed item it gives the items before it, and then raises the decoder's `ValueError` or `RecursionError`.
    """

    def __init__(
        self,
        start: str,
        blocks: Iterator[str],
        *,
        decode_batch: Callable[[str], Any],
        decode_item: Callable[[str, int], tuple[Any, int]],
        max_item_length: int,
    ) -> None:
        """`start` is the text that was already read past the opening bracket, and `blocks` gives the rest.

        `decode_batch` takes a whole array, and returns None or raises `ValueError` if it cannot decode it.
        `decode_item` works as `json.JSONDecoder.raw_decode` does.
        """
        self.pending = ""
        """Text that is read and not decoded. After the last item, it starts with the closing bracket."""
        # `start` is decoded before more is read, since the next read fails if a gzip is cut there.
        self._blocks = chain([start] if start else [], blocks)
        self._decode_batch, self._decode_item = decode_batch, decode_item
        self._max_item_length = max_item_length

    def __iter__(self) -> Iterator[list[Any]]:
        while True:
            block = next(self._blocks, "")
            self.pending += block
            batch = self._take_up_to_last_boundary()
            if batch is not None:
                yield batch
            if batch is None or not block:
                yield from self._take_item_by_item()
            if self.pending.startswith("]"):
                return
            if not block:
                raise UnclosedArrayError
            if len(self.pending) > self._max_item_length:
                raise ItemTooLongError

    def _take_up_to_last_boundary(self) -> list[Any] | None:
        boundary = _LAST_BOUNDARY.match(self.pending)
        if boundary is None:
            return None
        start = _skip_separator(self.pending, 0)
        try:
            batch: list[Any] | None = self._decode_batch(f"[{self.pending[start : boundary.end()]}]")
        except (ValueError, RecursionError):
            return None
        if batch is not None:
            self.pending = self.pending[boundary.end() :]
        return batch

    def _take_item_by_item(self) -> Iterator[list[Any]]:
        text, items = self.pending, []
        position = _skip_separator(text, 0)
        try:
            while position < len(text) and text[position] != "]":
                item, end = self._decode_item(text, position)
                items.append(item)
                position = _skip_separator(text, end)
        except (ValueError, RecursionError) as error:
            if not _needs_more_text(error):
                yield items
                raise
        self.pending = text[position:]
        yield items


def _skip_separator(text: str, position: int) -> int:
    return _SEPARATOR.match(text, position).end()  # type: ignore[union-attr]


def _needs_more_text(error: Exception) -> bool:
    """Whether an item may have failed to decode only because the text ends within it."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.pos >= len(error.doc) - _MAX_TOKEN_LENGTH or error.msg.startswith("Unterminated")
