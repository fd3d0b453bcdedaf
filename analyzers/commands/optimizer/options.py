"""The options of `optimizer`."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfdebug.loaders.types import Weights


@dataclass(frozen=True)
class OptimizerOptions:
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    variant: str | None = None
    weights: Weights | None = None
