"""The options of `inspect`."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfdebug.analyzers.core.casts import CastTarget


@dataclass(frozen=True)
class InspectOptions:
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    variant: str | None = None
    key: str | None = None
    headers_only: bool = False
    tensor: str | None = None
    cast: CastTarget | None = None
    verify: bool = False
