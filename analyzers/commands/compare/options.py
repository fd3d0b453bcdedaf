"""The options of `compare`."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfdebug.analyzers.compute.measure.differences import Closeness
from tfdebug.loaders.types import Weights


@dataclass(frozen=True)
class CompareOptions:
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    variant: str | None = None
    keys: Sequence[str] = ()
    """One for whichever side has it, or one for each."""
    rename: Sequence[str] = ()
    tensor: str | None = None
    adapter: Weights | None = None
    expect_equal: bool = False
    rtol: float | None = None
    atol: float | None = None
    expect_frozen: Sequence[str] = ()
    expect_changed: Sequence[str] = ()

    @property
    def closeness(self) -> Closeness | None:
        return None if self.rtol is None and self.atol is None else Closeness(self.rtol or 0.0, self.atol or 0.0)
