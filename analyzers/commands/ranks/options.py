"""The options of `ranks`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tfdebug.analyzers.core.options import Selection, argument, flag

Layout = Literal["data", "tensor", "partitioned"]


@dataclass(frozen=True, kw_only=True)
class RanksOptions(Selection):
    """Each path is a folder of per-rank files, or else each is the file of one rank."""

    not_offered = ("variant",)

    paths: Sequence[str] = argument("Folders of per-rank files, or each rank's file.", "PATH...")
    layout: Layout | None = flag(
        None, "The kind of parallelism: data, tensor or partitioned. By default, it is guessed from the files.", "KIND"
    )
    world_size: int | None = flag(None, "The number of ranks that there should be.", "N", low=1)
    time: str | None = flag(
        None, "The column in the logs that holds each rank's time, for finding slow ranks.", "COLUMN"
    )
