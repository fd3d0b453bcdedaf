"""What a session can be told."""

from msgspec import Struct

from tfdebug.analyzers.core.options import FailOn
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.types import PathLike


class DebugConfig(Struct, frozen=True, kw_only=True):
    enable_tensor_inspection: bool = True
    """Whether `debug_tensor` measures anything, so that its calls can stay in the code."""
    enable_gradient_debugging: bool = True
    """The same, for `debug_gradients`."""
    max_tracked_tensors: int = 1000
    """Beyond this many analyses, the oldest that passed leave the report."""
    max_gradient_history: int = 100
    """In steps. The first step with a NaN is always kept."""
    sampling_rate: float = 1.0
    """The share of each name's `debug_tensor` calls that is measured, evenly spaced and starting with the first."""
    output_dir: PathLike = "debug"
    """Where `hooks` records."""
    fail_on: FailOn | None = None

    def __post_init__(self) -> None:
        if self.max_tracked_tensors < 1 or self.max_gradient_history < 1:
            raise TfdebugError("max_tracked_tensors and max_gradient_history must be at least 1")
        if not 0 < self.sampling_rate <= 1:
            raise TfdebugError(f"sampling_rate is {self.sampling_rate}, and must be above 0 and at most 1")
