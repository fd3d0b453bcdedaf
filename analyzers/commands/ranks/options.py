"""The options of `ranks`."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfdebug.analyzers.commands.ranks.report import Layout


@dataclass(frozen=True)
class RanksOptions:
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    key: str | None = None
    layout: Layout | None = None
    world_size: int | None = None
    time: str | None = None
