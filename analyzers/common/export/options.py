"""The options that `export` and `fix` share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tfdebug.analyzers.core.options import OptionError, Selection, WorkerOptions, argument, flag
from tfdebug.loaders.types import Weights

Precision = Literal["float32", "float16", "bfloat16"]

WRITING_PANEL = "Writing"
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,15})?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class WriteOptions(WorkerOptions, Selection):
    """What to read, where to write it, and what to change on the way."""

    not_offered = ("cluster",)

    source: Weights = argument("A file, a model folder, a sharded save or a URL.", "SOURCE")
    target: str = argument("The folder to create. It must not exist.", "TARGET", is_judged=False)
    dtype: Precision | None = flag(None, "Cast the floats to float32, float16 or bfloat16.", "DTYPE", WRITING_PANEL)
    dequantize: bool = flag(False, "Decode quantized weights, to float32 or to --dtype.", panel=WRITING_PANEL)
    rename: Sequence[str] = flag((), "Rewrite the tensors' names.", "REGEX=REPLACEMENT", WRITING_PANEL)
    max_shard_size: str | int = flag("5GB", "The size of a file of weights, such as 500MB.", "SIZE", WRITING_PANEL)
    dry_run: bool = flag(False, "Print the plan, and write nothing.", panel=WRITING_PANEL)
    allow_errors: bool = flag(False, "Write what can be read, even if an error remains.", panel=WRITING_PANEL)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.shard_bytes:
            raise OptionError("max_shard_size", f"is {self.max_shard_size!r}, and must be a size such as 5GB or 500MiB")

    @property
    def shard_bytes(self) -> int:
        """`max_shard_size` in bytes; 0 if it is no size."""
        if (found := _SIZE.fullmatch(str(self.max_shard_size).strip())) is None:
            return 0
        number, unit, is_binary = found.groups()
        return int(float(number) * (1024 if is_binary else 1000) ** ("kmgt".index(unit.lower()) + 1 if unit else 0))
