"""The options of `attention`."""

from dataclasses import dataclass

from tfdebug.analyzers.core.options import HeadOptions, Selection, argument, flag
from tfdebug.loaders.types import Weights


@dataclass(frozen=True, kw_only=True)
class AttentionOptions(HeadOptions, Selection):
    """`source` is weights as for `inspect`, attention maps by name, or a recording."""

    source: Weights = argument("Weights, a dump of attention maps, or a recording.", "PATH")
    maps: Weights | None = flag(
        None, "A dump of attention maps, or a recording, to check beside the weights.", "DUMP", is_judged=True
    )
    step: int | None = flag(None, "The training step whose maps are read. By default, the latest.", "N")
