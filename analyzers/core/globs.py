"""Shell-style patterns over tensor names."""

import difflib
import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence

from tfdebug.loaders.errors import TfdebugError

_INDEX = re.compile(r"\[[0-9:, ]+\]\Z")


def stored_name(name: str) -> str:
    """Returns a finding's name of a tensor without the index of a slice: `w` for `w[3]`."""
    return _INDEX.sub("", name) if name.endswith("]") else name


def matcher(globs: Iterable[str]) -> Callable[[str], object]:
    """Returns a function that tests whether a name matches any of the patterns.

    `*` crosses dots. A name always matches itself, even one that holds brackets.
    """
    patterns = [pattern for glob in globs for pattern in (fnmatch.translate(glob), re.escape(glob) + r"\Z")]
    return re.compile("|".join(patterns) or "(?!)").match


def select(names: Sequence[str], include: Sequence[str], exclude: Sequence[str]) -> list[int]:
    """Returns the indices of the names that `include` matches and `exclude` does not. An empty `include` takes all."""
    if not include and not exclude:
        return list(range(len(names)))
    included, excluded = matcher(include or ["*"]), matcher(exclude)
    return [index for index, name in enumerate(names) if included(name) and not excluded(name)]


def find_tensor(label: str, names: list[str], wanted: str) -> int:
    """Returns the index of the tensor that `wanted` names in full, or by a pattern or ending that only it matches."""
    if wanted in names:
        return names.index(wanted)
    matches = select(names, [wanted, f"*.{wanted}"], [])
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise TfdebugError(f"{label}: {wanted!r} matches {len(matches):,} tensors, such as {names[matches[0]]}")
    nearest = difflib.get_close_matches(wanted, names[:20_000], n=1)
    hint = f"; did you mean {nearest[0]}?" if nearest else ""
    raise TfdebugError(f"{label}: no tensor is named {wanted!r}{hint}")
