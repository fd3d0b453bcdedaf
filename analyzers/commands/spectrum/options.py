"""The options of `spectrum`."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfdebug.loaders.types import Weights


@dataclass(frozen=True)
class SpectrumOptions:
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    variant: str | None = None
    key: str | None = None
    base: Weights | None = None
    memory: int | None = None
    traps: bool = False
