"""The options of `graph`."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class GraphOptions:
    dim: Mapping[str, int] = field(default_factory=dict)
