"""The options of `attention`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tfdebug.analyzers.common.qkv_order import HeadOptions
from tfdebug.analyzers.core import globs
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.types import Weights


@dataclass(frozen=True)
class AttentionOptions:
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    variant: str | None = None
    key: str | None = None
    maps: Weights | None = None
    step: int | None = None
    layout: HeadOptions = field(default_factory=HeadOptions)

    def selects(self, tensors: Sequence[Tensor]) -> bool:
        """A layer is read whole if any of its tensors is included and none is excluded."""
        names = [tensor.name for tensor in tensors]
        return bool(globs.select(names, self.include, ())) and len(globs.select(names, (), self.exclude)) == len(names)
