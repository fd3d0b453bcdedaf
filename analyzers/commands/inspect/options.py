"""The options of `inspect`."""

from dataclasses import dataclass
from typing import Literal

from tfdebug.analyzers.core.options import Selection, argument, flag
from tfdebug.loaders.types import Weights

CastTarget = Literal["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


@dataclass(frozen=True, kw_only=True)
class InspectOptions(Selection):
    """`source` is a file, a model folder, a shard index, a `torch.nn.Module`, or a mapping of names to tensors.

    A fault in it is a finding of the report; `TfdebugError` means that it could not be judged at all.
    """

    source: Weights = argument("A file, a model folder or a shard index.", "PATH...", report_each=True)
    tensor: str | None = flag(None, "Show one tensor's histogram, quantiles and largest values.", "NAME")
    cast: CastTarget | None = flag(
        None, "Report what would overflow or flush to zero in float16, bfloat16, float8_e4m3fn or float8_e5m2.", "DTYPE"
    )
    headers_only: bool = flag(False, "Check only files, names and shapes, without reading any values.")
    verify: bool = flag(False, "Verify checksums, for files that have them.")
    load: bool = flag(False, "Check that transformers, diffusers or PEFT can load the model. Needs the `load` extra.")
    base: Weights | None = flag(None, "Check that the adapter in PATH fits this base model.", "MODEL", is_judged=True)
