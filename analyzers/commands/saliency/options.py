"""The options of `saliency`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tfdebug.analyzers.common.qkv_order import HeadOptions
from tfdebug.loaders.types import Weights


@dataclass(frozen=True)
class SaliencyOptions:
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    variant: str | None = None
    key: str | None = None
    gradients: Weights | None = None
    input_gradients: Weights | None = None
    step: int | None = None
    tokens: Sequence[str] = ()
    layout: HeadOptions = field(default_factory=HeadOptions)
