"""Sorts the names of tensors and files by the values of their numbers: `layers.2` before `layers.10`."""

import re

split_at_numbers = re.compile(r"([0-9]{1,9})").split
"""Splits a name into text and numbers, by turns. A longer number, such as a timestamp, is cut every nine digits."""


def natural_key(name: str) -> str:
    """Returns the sort key of a name."""
    return natural_key_of_parts(split_at_numbers(name))


def natural_key_of_parts(parts: list[str]) -> str:
    """Returns the sort key of a name that `split_at_numbers` has already split."""
    padded = parts.copy()
    padded[1::2] = [number.zfill(9) for number in parts[1::2]]
    return "".join(padded)
