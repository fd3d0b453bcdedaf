"""The options of `memory`."""

from dataclasses import dataclass, field

from tfdebug.analyzers.commands.memory.estimate import Recipe


@dataclass(frozen=True)
class MemoryOptions:
    """All are for a checkpoint."""

    recipe: Recipe = field(default_factory=Recipe)
    variant: str | None = None
    key: str | None = None
