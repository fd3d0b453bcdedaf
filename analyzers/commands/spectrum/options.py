"""The options of `spectrum`."""

from dataclasses import dataclass

from tfdebug.analyzers.core.options import Selection, argument, flag
from tfdebug.loaders.types import Weights

_MIN_MEMORY_MIB = 32
_DEFAULT_MEMORY_MIB = 1024
"""Enough to be exact where the short side is under 7,500."""


@dataclass(frozen=True, kw_only=True)
class SpectrumOptions(Selection):
    """`source` and `base` are as for `inspect`. While it runs, NumPy's BLAS has one thread in the whole process."""

    source: Weights = argument("A model or a LoRA: a file, a folder or a shard index.", "PATH")
    base: Weights | None = flag(None, "Also measure each matrix's change from this model.", "MODEL", is_judged=True)
    memory: int = flag(
        _DEFAULT_MEMORY_MIB, "The memory limit in MiB. Larger matrices get an estimate.", "MIB", low=_MIN_MEMORY_MIB
    )
    traps: bool = flag(
        False, "Also count correlation traps: large singular values that remain after a matrix is shuffled."
    )
