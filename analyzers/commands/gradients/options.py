"""The options of `gradients`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tfdebug.analyzers.core.options import OptionError, Selection, argument, flag
from tfdebug.loaders.types import Weights


@dataclass(frozen=True, kw_only=True)
class GradientsOptions(Selection):
    """Each dump is a source as for `inspect`, or a recording. A module gives its `.grad`. Several form a series."""

    dumps: Sequence[Weights] = argument(
        "A file of named gradients, or a recording. Several files are read as a series of steps.", "DUMP..."
    )
    weights: Weights | None = flag(None, "The weights, for gradient-to-weight ratios.", "CKPT")
    loss_scale: float | None = flag(None, "The loss scaler's factor, by which the gradients are divided.", "X")
    threshold: float | None = flag(None, "Also fail if a gradient's L2 norm is above this.", "X")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in (("loss_scale", self.loss_scale), ("threshold", self.threshold)):
            if value is not None and not 0 < value < math.inf:
                raise OptionError(name, f"is {value}, and must be a positive number")
