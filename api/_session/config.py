"""The settings of a `DebugSession`."""

from msgspec import Struct

from tfdebug.analyzers.core.options import FailOn
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.types import PathLike


class DebugConfig(Struct, frozen=True, kw_only=True):
    """The settings of a `DebugSession`."""

    enable_tensor_inspection: bool = True
    """Whether `debug_tensor` measures anything, so that its calls can stay in the code."""
    enable_gradient_debugging: bool = True
    """Whether `debug_gradients` records anything."""
    max_tracked_tensors: int = 1000
    """How many analyses the report keeps. Beyond that, the oldest that passed leave it."""
    max_gradient_history: int = 100
    """How many steps of gradients are kept. The first step with a NaN always is."""
    sampling_rate: float = 1.0
    """The share of each name's `debug_tensor` calls that is measured, evenly spaced and starting with the first."""
    output_dir: PathLike = "debug"
    """The folder to which `hooks` records."""
    fail_on: FailOn | None = None
    """The least severity that makes a report fail."""

    def __post_init__(self) -> None:
        if self.max_tracked_tensors < 1 or self.max_gradient_history < 1:
            raise TfdebugError("max_tracked_tensors and max_gradient_history must be at least 1")
        if not 0 < self.sampling_rate <= 1:
            raise TfdebugError(f"sampling_rate is {self.sampling_rate}, and must be above 0 and at most 1")
