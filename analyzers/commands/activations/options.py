"""The options of `activations`."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ActivationsOptions:
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    variant: str | None = None
    key: str | None = None
    step: int | None = None
    channel_axis: int | None = None
    rename: Sequence[str] = ()
    rtol: float | None = None
