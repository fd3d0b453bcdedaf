"""Builds the heat maps of roles by depth, of heads by layer, and of the parts of one tensor."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from tfdebug.analyzers.model.heads.head_config import block_in, stack_of
from tfdebug.cli.views.sections import HeatMap

DepthRow = tuple[str, Mapping[int, float | None]]
"""A group's pattern, and a statistic for each of its blocks."""
HeadStat = tuple[str, int | None, float | None]
"""A layer's name, a head, and its statistic."""

_MAX_BLOCKS = 512  # beyond this, the number in a name is no depth
_MAX_ROWS = 200
_MAX_STACKS = 6


def depth_maps(
    title: str, rows: Sequence[DepthRow], note: str = "", *, as_percent: bool = False, centre: float | None = None
) -> Iterator[HeatMap]:
    """Yields a map for each stack of blocks, with rows named for what follows the block's number."""
    stacks: dict[str, list[DepthRow]] = {}
    for pattern, by_block in rows[:_MAX_ROWS]:
        if len(by_block) > 1:
            stack, _, rest = pattern.partition("*")
            stacks.setdefault(f"{stack}*", []).append((rest.lstrip("./") or pattern, by_block))
    for stack, members in stacks.items():
        blocks = sorted({block for _, by_block in members for block in by_block})
        values = [[by_block.get(block) for block in blocks] for _, by_block in members]
        if len(blocks) <= _MAX_BLOCKS and any(value is not None for row in values for value in row):
            yield HeatMap(
                title if stack == "*" else f"{title}: {stack}",  # the layers of an nn.Sequential have only numbers
                row_labels=[label for label, _ in members],
                column_labels=[str(block) for block in blocks],
                values=values,
                note=note,
                as_percent=as_percent,
                centre=centre,
            )


def grid_map(title_start: str, cells: list[list[float | None]], cell_shape: tuple[int, int]) -> HeatMap:
    """Returns the map of one tensor, in which each cell stands for a tile of `cell_shape`."""
    height, width = cell_shape
    return HeatMap(
        f"{title_start} each {height}×{width} block",
        row_labels=[f"row {index * height}" for index in range(len(cells))],
        column_labels=[str(index * width) for index in range(len(cells[0]) if cells else 0)],
        values=cells,
        note="A gap holds NaN or Inf." if any(None in row for row in cells) else "",
    )


def head_maps(
    title: str, stats: Iterable[HeadStat], *, as_percent: bool = False, floor: float = 0.0
) -> Iterator[HeatMap]:
    """Yields a map for each stack. Blocks run across, as in the other maps of depth, and heads down."""
    stacks: dict[str, dict[str, dict[int | None, float | None]]] = {}
    for layer, head, value in stats:
        stacks.setdefault(stack_of(layer), {}).setdefault(layer, {})[head] = value
    for number, (stack, layers) in enumerate(list(stacks.items())[:_MAX_STACKS], start=1):
        heads = list(dict.fromkeys(head for by_head in layers.values() for head in by_head))
        values = [[by_head.get(head) for by_head in layers.values()] for head in heads]
        if any(value is not None for row in values for value in row):
            is_last_shown = number == _MAX_STACKS and number < len(stacks)
            yield HeatMap(
                f"{title}: {stack}",
                row_labels=["all heads" if head is None else f"head {head}" for head in heads],
                column_labels=list(map(block_in, layers)),
                values=values,
                note=f"The first {number} of {len(stacks):,} stacks." if is_last_shown else "",
                as_percent=as_percent,
                floor=floor,
            )
