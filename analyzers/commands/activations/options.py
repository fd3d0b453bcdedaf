"""The options of `activations`."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfdebug.analyzers.core.options import Selection, argument, flag
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.types import Weights


@dataclass(frozen=True, kw_only=True)
class ActivationsOptions(Selection):
    """`dump` and `other` are each a recording, a file, or a mapping of module names to their outputs."""

    dump: Weights = argument("A recording, or module outputs saved by name.", "DUMP")
    other: Weights | None = argument(
        "A second dump, made from the same input, to compare with the first.", "[OTHER]", default=None
    )
    step: int | None = flag(None, "The training step to read from a recording.", "N")
    channel_axis: int | None = flag(
        None, "The axis that holds the channels. By default the last, or 1 for images.", "N"
    )
    rename: Sequence[str] = flag(
        (), "Rewrite one side's tensor names, so that they pair with the other's.", "REGEX=REPLACEMENT"
    )
    rtol: float | None = flag(None, "Fail where the relative error between the two dumps is above this.", "X", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.other is None and (self.rename or self.rtol is not None):
            raise TfdebugError("--rename and --rtol need a second dump")
