"""Guesses the renames that would turn the names a model does not know into those that it lacks."""

from collections import defaultdict
from collections.abc import Mapping
from difflib import SequenceMatcher
from itertools import product

from msgspec import Struct

from tfdebug.loaders.io.natural_order import natural_key
from tfdebug.loaders.tensors.tensor import Shape

_MAX_KINDS = 300
"""How many kinds of tensor on each side suggest a rename. Every pair of them is tried."""

_Edit = tuple[str, str]


class Rename(Struct):
    """One replacement of whole words in names. An empty `old` or `new` adds or removes words."""

    old: str
    new: str
    names: dict[str, str]
    """The names that it mends, each with what it becomes."""


def guess_renames(stored: Mapping[str, Shape | None], wanted: Mapping[str, Shape]) -> list[Rename]:
    """Pairs names of one shape and the same block numbers, the widest rename first.

    A name whose shape is None, for unknown, is paired only with one that ends in the same module and parameter.
    """
    candidates: dict[_Edit, dict[str, str]] = defaultdict(dict)
    for (kind, names), (other, others) in product(_by_kind(stored), _by_kind(wanted)):
        shape = stored[next(iter(names.values()))]
        ends_alike = kind.split(".")[-2:] == other.split(".")[-2:]
        if shape == wanted[next(iter(others.values()))] or (shape is None and ends_alike):
            candidates[_edit(kind, other)] |= {name: others[at] for at, name in names.items() if at in others}
    renames = []
    free_stored, free_wanted = set(stored), set(wanted)
    for (old, new), pairs in sorted(candidates.items(), key=lambda item: (-len(item[1]), -_likeness(item[1]))):
        if mended := {a: b for a, b in pairs.items() if a in free_stored and b in free_wanted}:
            renames.append(Rename(old, new, mended))
            free_stored -= mended.keys()
            free_wanted -= set(mended.values())
    return renames


def _by_kind(names: Mapping[str, object]) -> list[tuple[str, dict[tuple[str, ...], str]]]:
    """Sorts names by their pattern, with a star for each number, and then by their numbers."""
    kinds: dict[str, dict[tuple[str, ...], str]] = defaultdict(dict)
    for name in sorted(names, key=natural_key):
        words = name.split(".")
        kinds[".".join("*" if word.isdecimal() else word for word in words)][tuple(filter(str.isdecimal, words))] = name
    return list(kinds.items())[:_MAX_KINDS]


def _edit(old: str, new: str) -> _Edit:
    """Returns the words in which two names differ, without those that they start and end with alike."""
    a, b = old.split("."), new.split(".")
    for end in (-1, 0):
        while a and b and a[end] == b[end]:
            del a[end], b[end]
    return ".".join(a), ".".join(b)


def _likeness(pairs: dict[str, str]) -> float:
    """Returns how alike the first pair is. It settles `wq` and `wo`, whose shapes are the same."""
    return next((SequenceMatcher(None, a, b).quick_ratio() for a, b in pairs.items()), 0.0)
