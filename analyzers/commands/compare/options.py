"""The options of `compare`."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfdebug.analyzers.core.options import KEY_HELP, READING_PANEL, OptionError, Selection, argument, flag
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.types import Weights

_EXPECT = "Expectations"
_KEY_HELP = f"{KEY_HELP} Give it twice to use different keys for A and B."


@dataclass(frozen=True, kw_only=True)
class CompareOptions(Selection):
    """`a` and `b` are each a source as for `inspect`."""

    a: Weights = argument("The earlier weights: a file, a model folder or a shard index.", "A")
    b: Weights = argument("The later weights.", "B")
    # The one command with two models takes a key for each.
    key: Sequence[str] = flag((), _KEY_HELP, "KEY", READING_PANEL)  # type: ignore[assignment]
    tensor: str | None = flag(None, "Show one tensor's histograms, and where in it the change is.", "NAME")
    rename: Sequence[str] = flag(
        (), "Rewrite one side's tensor names, so that they pair with the other's.", "REGEX=REPLACEMENT"
    )
    expect_equal: bool = flag(False, "Fail unless all values are equal.", panel=_EXPECT)
    rtol: float | None = flag(None, "The relative tolerance for equality, as in numpy.isclose.", "X", _EXPECT, low=0)
    atol: float | None = flag(None, "The absolute tolerance for equality, as in numpy.isclose.", "X", _EXPECT, low=0)
    expect_frozen: Sequence[str] = flag((), "Fail if these tensors changed.", "GLOB", _EXPECT)
    expect_changed: Sequence[str] = flag((), "Fail if these tensors did not change.", "GLOB", _EXPECT)
    max_error: float | None = flag(
        None, "Fail if a tensor's relative error is above this, such as 0.1 for 10%.", "X", _EXPECT, low=0
    )
    adapter: Weights | None = flag(None, "Fail unless B is A with this LoRA merged in.", "DIR", _EXPECT)
    weights_only: bool = False
    """Whether to leave out side files, conversions and quantization errors. Commands that compose this one do."""

    not_offered = ("weights_only",)

    @classmethod
    def of_checkpoints(cls, a: str, b: str, selection: Selection) -> "CompareOptions":
        """Returns the options that compare two checkpoints of one run, each read under `selection`."""
        key = () if selection.key is None else (selection.key,)
        return cls(
            a=a,
            b=b,
            include=selection.include,
            exclude=selection.exclude,
            variant=selection.variant,
            key=key,
            weights_only=True,
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.key) > 2:
            raise OptionError("key", "is given more than twice")
        expects = self.expect_equal or self.expect_frozen or self.expect_changed
        for name, tolerance in (("--rtol", self.rtol), ("--atol", self.atol)):
            if tolerance is not None and not expects:
                raise TfdebugError(f"{name} has no effect without --expect-equal, --expect-frozen or --expect-changed")
