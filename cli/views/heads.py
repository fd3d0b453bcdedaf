"""The layer-by-head heat map."""

from collections.abc import Iterable, Iterator

from tfdebug.analyzers.heads.names import block_in, stack_of
from tfdebug.cli.views.sections import HeatMap

HeadFigure = tuple[str, int | None, float | None]
"""A layer's name, a head, and its figure."""

_MOST_STACKS = 6


def head_maps(
    title: str, figures: Iterable[HeadFigure], *, as_percent: bool = False, least: float = 0.0
) -> Iterator[HeatMap]:
    """One for each stack. Blocks run across, as in the other maps of depth, and heads down."""
    stacks: dict[str, dict[str, dict[int | None, float | None]]] = {}
    for layer, head, value in figures:
        stacks.setdefault(stack_of(layer), {}).setdefault(layer, {})[head] = value
    for place, (stack, layers) in enumerate(list(stacks.items())[:_MOST_STACKS], start=1):
        heads = list(dict.fromkeys(head for by_head in layers.values() for head in by_head))
        values = [[by_head.get(head) for by_head in layers.values()] for head in heads]
        if any(value is not None for row in values for value in row):
            labels = ["all heads" if head is None else f"head {head}" for head in heads]
            note = f"The first {place} of {len(stacks):,} stacks." * (place == _MOST_STACKS < len(stacks))
            yield HeatMap(
                f"{title}: {stack}", labels, list(map(block_in, layers)), values, note, as_percent, least=least
            )
