"""The options of `saliency`."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfdebug.analyzers.core.options import HeadOptions, Selection, argument, flag
from tfdebug.loaders.types import Weights


@dataclass(frozen=True, kw_only=True)
class SaliencyOptions(HeadOptions, Selection):
    """`source` is weights as for `inspect`, or a recording. Each dump is a path, a recording, or tensors by name."""

    source: Weights = argument("Weights, or a recording.", "PATH")
    gradients: Weights | None = flag(None, "The weights' gradients, or a recording.", "DUMP", is_judged=True)
    input_gradients: Weights | None = flag(
        None, "A batch's embeddings and their gradient, or a recording.", "DUMP", is_judged=True
    )
    step: int | None = flag(None, "The training step whose dumps are read. By default, the latest.", "N")
    token: Sequence[str] = flag((), "List this token's nearest neighbours; id:N names a row of the embedding.", "TEXT")
