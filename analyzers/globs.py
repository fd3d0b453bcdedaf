"""Shell-style patterns over tensor names."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence


def matcher(globs: Iterable[str]) -> Callable[[str], object]:
    """`*` crosses dots. A name always matches itself, even one that holds brackets."""
    patterns = [pattern for glob in globs for pattern in (fnmatch.translate(glob), re.escape(glob) + r"\Z")]
    return re.compile("|".join(patterns) or "(?!)").match


def select(names: Sequence[str], include: Sequence[str], exclude: Sequence[str]) -> list[int]:
    if not include and not exclude:
        return list(range(len(names)))
    included, excluded = matcher(include or ["*"]), matcher(exclude)
    return [index for index, name in enumerate(names) if included(name) and not excluded(name)]
