"""The report of `spectrum`."""

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Report, Summary
from tfdebug.analyzers.model.roles import Role


class Spectrum(Struct, kw_only=True):
    """The statistics of a matrix's singular values σ. All are null if it was not read or holds NaN or Inf."""

    name: str
    expert: int | None = None
    """The index of the expert or the layer, where a tensor stacks several."""
    shape: tuple[int, int]
    """Its shape as a matrix: a convolution's kernel is flattened to one vector for each filter."""
    role: Role
    group: str
    block: int | None = None
    approximate: bool = False
    """Whether σ was estimated, since the matrix is too large for the memory limit."""
    unread: str | None = None
    """Why it could not be measured, if it could not."""
    non_finite: int | None = None
    """How many of its values are NaN or Inf."""
    frobenius_norm: float | None = None
    spectral_norm: float | None = None
    stable_rank: float | None = None
    """Σσ² divided by the largest σ²."""
    effective_rank: float | None = None
    """The exponential of the entropy of σ / Σσ."""
    rank: int | None = None
    """How many σ are larger than rounding to the dtype could make them."""
    rank_90: int | None = None
    """The fewest σ that hold 90% of Σσ²."""
    rank_99: int | None = None
    """The fewest σ that hold 99% of Σσ²."""

    @property
    def label(self) -> str:
        return self.name if self.expert is None else f"{self.name}[{self.expert}]"


class PowerLaw(Struct):
    """The fit of a density λ^−alpha to the largest eigenvalues λ = σ²."""

    alpha: float
    error: float
    """The standard error of alpha."""
    ks_distance: float
    """The largest gap between the fitted and the observed distribution; 0 is a perfect fit."""
    tail: int
    """How many eigenvalues were fitted."""
    lambda_min: float
    """The smallest eigenvalue that was fitted."""


class MatrixStats(Spectrum, kw_only=True):
    """The spectrum of one weight matrix, and what quantizing it would lose."""

    power_law: PowerLaw | None = None
    """The fit to its largest eigenvalues; null if too few are distinct."""
    int8_error: float | None = None
    """The relative L2 error of symmetric rounding to 8 bits, with a scale for each stored row."""
    int4_error: float | None = None
    """The relative L2 error of symmetric rounding to 4 bits, with a scale for each 128 values of a row."""
    traps: int | None = None
    """With `--traps`: how many eigenvalues stand out of the random bulk after the values are shuffled."""


class UpdateStats(Spectrum, kw_only=True):
    """The spectrum of an update: a weight minus its base, or a LoRA's scaled B·A."""

    relative_l2: float | None = None
    """The update's norm divided by the base weight's."""
    lora_rank: int | None = None
    """The rank of its factors; `rank_99` is how much of that is used."""


class SpectrumSummary(Summary, kw_only=True):
    memory_mib: int | None = None
    """The limit on working memory, which decides what is approximate."""
    median_alpha: float | None = None
    median_stable_rank: float | None = None


class SpectrumReport(Report, kw_only=True, tag="spectrum"):
    summary: SpectrumSummary = field(default_factory=SpectrumSummary)
    matrices: list[MatrixStats] = field(default_factory=list)
    updates: list[UpdateStats] = field(default_factory=list)
