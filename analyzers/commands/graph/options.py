"""The options of `graph`."""

from collections.abc import Mapping
from dataclasses import dataclass

from tfdebug.analyzers.core.options import OptionError, Options, argument, flag


def _parse_dimensions(words: list[str]) -> dict[str, int]:
    sizes = {}
    for word in words:
        name, _, size = word.rpartition("=")
        if not name or not size.isdecimal() or len(size) > 18:
            raise OptionError("dim", f"{word}: expected NAME=N, such as batch_size=1")
        sizes[name] = int(size)
    return sizes


@dataclass(frozen=True, kw_only=True)
class GraphOptions(Options):
    """`path` is an ONNX model or a recording, and `dim` gives symbolic dimensions their sizes."""

    path: str = argument("An ONNX model, or a recording that holds a graph.", "PATH")
    dim: Mapping[str, int] | None = flag(
        None, "The size of a symbolic dimension, such as batch_size=1.", "NAME=N", parse=_parse_dimensions
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, size in (self.dim or {}).items():
            if not 0 <= size < 2**31:
                raise OptionError("dim", f"{name} is {size}, and must be a size")
