"""The heat maps of roles by depth, and of heads by layer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from tfdebug.analyzers.model.heads.declared import block_in, stack_of
from tfdebug.cli.views.sections import HeatMap

DepthRow = tuple[str, Mapping[int, float | None]]
"""A group's pattern, and a figure for each of its blocks."""

_MOST_BLOCKS = 512  # beyond this, the number in a name is no depth
_MOST_ROWS = 200

HeadStat = tuple[str, int | None, float | None]
"""A layer's name, a head, and its figure."""

_MOST_STACKS = 6


def depth_maps(
    title: str, rows: Sequence[DepthRow], note: str = "", *, as_percent: bool = False, centre: float | None = None
) -> Iterator[HeatMap]:
    """One map for each stack of blocks, with rows named for what follows the block's number."""
    stacks: dict[str, list[DepthRow]] = {}
    for pattern, by_block in rows[:_MOST_ROWS]:
        if len(by_block) > 1:
            stack, _, rest = pattern.partition("*")
            stacks.setdefault(f"{stack}*", []).append((rest.lstrip("./") or pattern, by_block))
    for stack, members in stacks.items():
        blocks = sorted({block for _, by_block in members for block in by_block})
        values = [[by_block.get(block) for block in blocks] for _, by_block in members]
        if len(blocks) <= _MOST_BLOCKS and any(value is not None for row in values for value in row):
            labels = [label for label, _ in members]
            yield HeatMap(
                f"{title}: {stack}", labels, [str(block) for block in blocks], values, note, as_percent, centre
            )


def shape_text(shape: Sequence[int] | None) -> str:
    return "mixed" if shape is None else "×".join(map(str, shape)) or "scalar"


def grid_map(figure: str, cells: list[list[float | None]], cell_shape: tuple[int, int]) -> HeatMap:
    height, width = cell_shape
    return HeatMap(
        f"{figure} each {height}×{width} block",
        [f"row {index * height}" for index in range(len(cells))],
        [str(index * width) for index in range(len(cells[0]) if cells else 0)],
        cells,
        "A gap holds NaN or Inf." if any(None in row for row in cells) else "",
    )


def head_maps(
    title: str, stats: Iterable[HeadStat], *, as_percent: bool = False, least: float = 0.0
) -> Iterator[HeatMap]:
    """One for each stack. Blocks run across, as in the other maps of depth, and heads down."""
    stacks: dict[str, dict[str, dict[int | None, float | None]]] = {}
    for layer, head, value in stats:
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
