"""The options of `gradients`."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfdebug.loaders.types import Weights


@dataclass(frozen=True)
class GradientOptions:
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    variant: str | None = None
    key: str | None = None
    weights: Weights | None = None
    loss_scale: float | None = None
    threshold: float | None = None
