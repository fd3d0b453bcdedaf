"""The options of `architecture`."""

from dataclasses import dataclass

from tfdebug.analyzers.core.options import Selection, argument
from tfdebug.loaders.types import Weights


@dataclass(frozen=True, kw_only=True)
class ArchitectureOptions(Selection):
    """`source` is as for `inspect`. Only headers are read."""

    not_offered = ("include", "exclude")

    source: Weights = argument("A file, a model folder or a shard index.", "PATH")
