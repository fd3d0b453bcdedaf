"""Parses a table's cells as numbers, however they are spelled."""

import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ABSENT = frozenset({"", "-", "--", "–", "—", "na", "n/a", "#n/a", "<na>", "none", "null", "no log"})
_TENSOR = re.compile(r"(?:tensor|np\.float\d+)\(([^,()]+).*\)")
_NAN = re.compile(r"[-+]?([qs]?nan[qs]?(\(\w*\))?|\.nan|1[.,]#([qs]nan|ind)0*(e[-+]0+)?)", re.IGNORECASE)
_INF = re.compile(r"([-+]?)(\.inf|1[.,]#inf0*(e[-+]0+)?)", re.IGNORECASE)
"""NaN and Inf as C's `printf` writes them on Windows and AIX, and as YAML does."""
_GROUPED = {
    False: re.compile(r"[-+]?[1-9]\d{0,2}([,' \u2019]\d{2,3})*[,' \u2019]\d{3}(\.\d*)?"),
    True: re.compile(r"[-+]?[1-9]\d{0,2}([.' \u2019]\d{3})+(,\d*)?"),
}
"""Numbers with thousands separators, by whether the decimal mark is a comma."""


def number(cell: Any, decimal_comma: bool = False) -> float | None:
    """Returns a cell's number, or None if nothing was logged. Raises ValueError for what is no number."""
    if isinstance(cell, str):
        return _parse(cell.strip(), decimal_comma)
    if cell is None or isinstance(cell, bool):
        return None
    if is_pandas_na(cell):
        return math.nan
    try:
        return float(cell.item() if hasattr(cell, "item") else cell)
    except (TypeError, OverflowError, RuntimeError) as error:  # torch raises the last for a tensor of several values.
        raise ValueError(error) from error


def is_pandas_na(cell: Any) -> bool:
    """Whether a cell is `pandas.NA`, which nullable columns have in place of NaN."""
    return type(cell).__name__ == "NAType"


def _parse(text: str, decimal_comma: bool) -> float | None:
    if text.casefold() in _ABSENT:
        return None
    text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("∞", "inf").removeprefix("'")
    if wrapped := _TENSOR.fullmatch(text):
        return float(wrapped[1])
    if _NAN.fullmatch(text):
        return math.nan
    if infinite := _INF.fullmatch(text):
        return float(f"{infinite[1]}inf")
    digits = text.removesuffix("%").rstrip()
    if _GROUPED[decimal_comma].fullmatch(digits):
        digits = re.sub(r"[^-\d,]" if decimal_comma else r"[^-\d.]", "", digits)
    return float(digits.replace(",", ".")) / (100 if text.endswith("%") else 1)


def numbers(cells: Sequence[Any], decimal_comma: bool) -> tuple[NDArray[np.bool_], NDArray[np.float64], list[int]]:
    """Returns which cells hold a number, those numbers, and the places of the cells that hold something else."""
    kinds = set(map(type, cells))
    with suppress(ValueError, OverflowError):
        if kinds <= {int, float}:
            return np.ones(len(cells), bool), np.array(cells, np.float64), []
        if kinds == {str}:
            return *_plain_numbers(cells, decimal_comma), []
    present = np.zeros(len(cells), bool)
    values, others = [], []
    for index, cell in enumerate(cells):
        try:
            value = number(cell, decimal_comma)
        except ValueError:
            others.append(index)
        else:
            if value is not None:
                present[index] = True
                values.append(value)
    return present, np.array(values, np.float64), others


def _plain_numbers(cells: Sequence[str], decimal_comma: bool) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
    """Parses cells that are all empty or plain numbers, quickly. Raises ValueError for any other."""
    present = np.ones(len(cells), bool)
    if not all(cells):
        present = np.fromiter(map(bool, cells), bool, len(cells))
        cells = list(compress(cells, cells))
    if decimal_comma and cells:
        joined = "\0".join(cells)
        if "." in joined or joined.count("\0") >= len(cells):
            raise ValueError("a point may group thousands")
        cells = joined.replace(",", ".").split("\0")
    return present, np.fromiter(map(float, cells), np.float64, len(cells))
