"""The options of `inspect`."""

from dataclasses import dataclass
from typing import Literal

from tfdebug.analyzers.core.options import Selection, argument, flag
from tfdebug.loaders.types import Weights

CastTarget = Literal["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


@dataclass(frozen=True, kw_only=True)
class InspectOptions(Selection):
    """`source` is a file, a model folder, a shard index, or a mapping of names to NumPy arrays or torch tensors.

    A fault in it is a finding of the report; `TfdebugError` means that it could not be judged at all.
    """

    source: Weights = argument("A file, a model folder or a shard index.", "PATH...", report_each=True)
    tensor: str | None = flag(None, "Show one tensor in depth.", "NAME")
    cast: CastTarget | None = flag(
        None, "Report what would overflow or flush to zero in float16, bfloat16, float8_e4m3fn or float8_e5m2.", "DTYPE"
    )
    headers_only: bool = flag(False, "Check files and structure; read no values.")
    verify: bool = flag(False, "Check the files' checksums, where they have any.")
    load: bool = flag(False, "Ask transformers, diffusers or PEFT whether it loads. Needs the extra `load`.")
    base: Weights | None = flag(None, "For an adapter: the model that it must fit.", "MODEL", is_judged=True)
