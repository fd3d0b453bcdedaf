"""What the name of a file or a folder says of its place in a run."""

import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import PurePath

from msgspec import Struct

_NUMBER = re.compile(
    r"(?P<fixed>(?<![a-z])(rank|seed|fold|version|run|trial|shard|[dpt]p|bf|fp)[-_=]?[0-9]+)"
    r"|(?P<metric>(?<==)-?[0-9]+\.[0-9]+(e[-+]?[0-9]+)?|(?<![0-9.])[0-9]+\.[0-9]+|(?<=[-_=])(nan|inf)(?![a-z]))"
    r"|(?P<count>[0-9]+)"
)
_LONGEST_COUNT = 15
_REPEAT = re.compile(r"-v[0-9]+$")  # Lightning's suffix for a name that was taken
_STEP = re.compile(r"(?<![a-z])(?:steps?|iters?|iterations?|updates?|ba)[-_=]?([0-9]+)|([0-9]+)[-_]?(?:steps|iters)")
_EPOCH = re.compile(r"(?<![a-z])(?:epochs?|ep)[-_=]?([0-9]+)")
_STANDS_APART = re.compile(r"(^|[-_=.]|checkpoint|ckpt)#")
_SAVE_WORD = re.compile(r"checkpoint|ckpt|step|iter|epoch|model|weights|snapshot")
_SIDE_WORD = re.compile(r"(?<![a-z])(ema|swa|best|tmp|temp|backup)(?![a-z])")
_STANDARD_FOLDER = re.compile(r"(checkpoint|ckpt|(global_)?step|iter|epoch)[-_=]?#")
_GRADIENTS = re.compile(r"(?<![a-z])grad(ient)?s?(?![a-z])(?![-_]?(norm|acc|clip|scal|check))")


class Name(Struct, frozen=True):
    template: str
    """With `#` for each number that may change from one save to the next."""
    counts: tuple[int, ...]
    step: int | None
    epoch: int | None

    @property
    def is_numbered(self) -> bool:
        """`model_50` is, and `resnet50` is not."""
        is_counted = self.step is not None or self.epoch is not None
        return is_counted or bool(self.counts and _STANDS_APART.search(self.template))

    @property
    def is_standard(self) -> bool:
        """Whether a folder of this name is a checkpoint, whatever it holds."""
        return bool(_STANDARD_FOLDER.fullmatch(self.template))

    @property
    def likelihood(self) -> tuple[bool, bool]:
        """Higher for a name that is more likely the run's own series of saves."""
        return not _SIDE_WORD.search(self.template), bool(_SAVE_WORD.search(self.template))


def parse_name(stem: str) -> Name:
    stem, counts = _REPEAT.sub("", stem.lower()), []

    def blank(found: re.Match[str]) -> str:
        if found["fixed"] or len(found["count"] or "") > _LONGEST_COUNT:
            return found[0]
        if found["count"]:
            counts.append(int(found["count"]))
        return "#"

    template = _NUMBER.sub(blank, stem)
    step = counts[0] if template == "checkpoint-#" else _count(_STEP, stem)
    return Name(template, tuple(counts), step, _count(_EPOCH, stem))


def _count(pattern: re.Pattern[str], stem: str) -> int | None:
    digits = found[found.lastindex or 0] if (found := pattern.search(stem)) else ""
    return int(digits) if 0 < len(digits) <= _LONGEST_COUNT else None


def ordinals(names: Sequence[Name]) -> list[int]:
    """What orders the names of one template: the step, else the epoch, else the first count that changes."""
    for stated in ([name.step for name in names], [name.epoch for name in names]):
        known = [count for count in stated if count is not None]
        if len(known) == len(names) and (len(names) == 1 or len(set(known)) > 1):
            return known
    columns = list(zip(*(name.counts for name in names), strict=False)) or [(0,) * len(names)]
    return list(next((column for column in columns if len(set(column)) > 1), columns[-1]))


def names_gradients(name: str) -> bool:
    return bool(_GRADIENTS.search(name.lower()))


def shared_depth(path: str, other: str) -> int:
    """How many parts two paths begin with in common."""
    pairs = zip(PurePath(path).parts, PurePath(other).parts, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def natural_order(name: str) -> list[tuple[int, str]]:
    return [(len(part) if part.isdecimal() else 0, part) for part in re.split(r"([0-9]+)", name)]
