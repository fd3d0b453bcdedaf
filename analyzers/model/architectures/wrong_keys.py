"""Finds the keys of a config that are to blame for wrong shapes, and the values that the weights call for."""

from collections.abc import Iterator, Mapping, Sequence

from tfdebug.analyzers.model.architectures.formulas import Sizes
from tfdebug.analyzers.model.architectures.table import Formula

Demand = tuple[Sequence[Sequence[Formula]], Sequence[int]]
"""The shapes that a tensor may have, and the one that it has."""


def wrong_keys(sizes: Sizes, demands: Sequence[Demand], trusted: str = "") -> dict[str, int]:
    """Returns the values with which more shapes would be right and no fewer, taking the best key first.

    The `trusted` key is taken to be right.
    """
    found: dict[str, int] = {}
    while wrong := _unmet(sizes, demands):
        fixed = {trusted, *found}
        guesses = {guess: None for at in wrong for guess in _guesses(sizes, demands[at]) if guess[0] not in fixed}
        left = {guess: _unmet(sizes.replacing(*guess), demands) for guess in guesses}
        harmless = (guess for guess in guesses if left[guess].keys() <= wrong.keys())
        better = [guess for guess in harmless if _count(left[guess]) < _count(wrong)]
        if not better:
            break
        key, size = min(better, key=lambda guess: _count(left[guess]))
        found[key], sizes = size, sizes.replacing(key, size)
    return found


def mend_all(sizes: Sizes, demands: Sequence[Demand], values: Mapping[str, int]) -> bool:
    """Whether these values would make every shape right."""
    for key, size in values.items():
        sizes = sizes.replacing(key, size)
    return not _unmet(sizes, demands)


def _unmet(sizes: Sizes, demands: Sequence[Demand]) -> dict[int, int]:
    """Returns the number of wrong axes of each demand that has any."""
    counts = (
        min(sum(not sizes.fit([formula], [size]) for formula, size in zip(each, shape, strict=True)) for each in shapes)
        for shapes, shape in demands
    )
    return {at: count for at, count in enumerate(counts) if count}


def _count(unmet: dict[int, int]) -> int:
    return sum(unmet.values())


def _guesses(sizes: Sizes, demand: Demand) -> Iterator[tuple[str, int]]:
    """Yields the values that would mend an axis, if its formula is linear in the key or divides by it."""
    shapes, shape = demand
    for formula, size in (axis for formulas in shapes for axis in zip(formulas, shape, strict=True)):
        given = sizes.of(formula)
        for key in sizes.keys_of(formula) if given not in (None, size) else ():
            value = sizes.of(key) or 0
            slope = (sizes.replacing(key, 2 * value).of(formula) or 0) - (given or 0)
            guess = value + (size - (given or 0)) * value // slope if slope > 0 else value * (given or 0) // size
            if guess > 0:
                yield key, guess
