"""The options of `optimizer`."""

from dataclasses import dataclass

from tfdebug.analyzers.core.options import Selection, argument, flag
from tfdebug.loaders.types import Weights


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions(Selection):
    """`source` is a path, or an optimizer's `state_dict()`."""

    not_offered = ("key",)

    source: Weights = argument("A checkpoint's folder, or a file that holds the state.", "PATH")
    weights: Weights | None = flag(None, "The weights, if they do not lie beside the state.", "CKPT")
