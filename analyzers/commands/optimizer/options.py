"""The options of `optimizer`."""

from dataclasses import dataclass

from tfdebug.analyzers.core.options import Selection, argument, flag
from tfdebug.loaders.types import Weights


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions(Selection):
    """`source` is a path, an optimizer, or its `state_dict()`. Give the model as `weights` to name the parameters."""

    not_offered = ("key", "checks_weights")

    source: Weights = argument("A checkpoint's folder, or a file that holds the state.", "PATH")
    weights: Weights | None = flag(None, "The weights, if they are not saved next to the optimizer's state.", "CKPT")
    checks_weights: bool = True
    """Whether to look for NaN and Inf in the weights too. `run` has already done that."""
