"""Finds the files in a folder that the ranks of a job wrote one each of, such as `model_rank3.pt`."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats.distributed.ranks import Rank
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.file_names import rank_template, ranks_in
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.io.sources import read_bytes

NOT_A_MODEL = re.compile(r"optim|rng|random|sched|scaler|sampler|extra_state")
"""Matches the name of a file of optimizer or random state, which each rank may keep for itself."""

_TORCH_FILE = re.compile(r"[^.*][^*]*\.(pt|pth|bin|ckpt|pth\.tar)", re.IGNORECASE)
_NUMBER = re.compile(r"[0-9]{1,6}")
_META = re.compile(r"consolidated\.\*\.pth?")
_VERL = re.compile(r"\w+_world_size_([0-9]{1,6})_rank_\*\.pt")
_OPTIMIZER = re.compile(r"(?<![a-z])opt(im(izer)?)?(?![a-z])", re.IGNORECASE)
_DISTRIBUTED_TENSOR = re.compile(rb"torch\.distributed\.(_?tensor|_shard\.sharded_tensor)")
_PEEK_BYTES = 2**18
"""How much of a file is searched for a distributed tensor. Its pickle comes first, and may begin with settings."""


class RankGroup(Struct):
    """The files that have the same name but for their rank."""

    folder: str
    template: str
    """Their path within the folder, with `*` for each rank."""
    names: dict[Rank, str]

    @property
    def path(self) -> str:
        return os.path.join(self.folder, self.template)

    @property
    def paths(self) -> list[str]:
        return [os.path.join(self.folder, name) for name in self.names.values()]

    @property
    def world_size(self) -> int:
        """How many ranks the names say that there are, or 0."""
        found = _VERL.fullmatch(self.template)
        return int(found[1]) if found else 0

    @property
    def has_known_name(self) -> bool:
        """Whether verl's or Meta's names prove that the files are parts of one model, whatever they hold."""
        return bool(self.world_size or (_META.fullmatch(self.template) and max(self.names) > (0,)))

    @property
    def is_optimizer(self) -> bool:
        return bool(_OPTIMIZER.search(self.template)) and "model" not in self.template

    @property
    def is_model(self) -> bool:
        return "model" in self.template or not (self.is_optimizer or NOT_A_MODEL.search(self.template))

    def name_of(self, rank: Rank) -> str:
        """Returns the name that a rank's file would have, with as many digits as the others."""
        example = re.fullmatch(re.escape(self.template).replace(r"\*", "([0-9]+)"), self.names[min(self.names)])
        widths = [len(digits) if digits.startswith("0") else 1 for digits in (example.groups() if example else ())]
        name = self.template
        for number, width in zip(rank, widths, strict=False):
            name = name.replace("*", f"{number:0{width}}", 1)
        return name


def find_groups(folder: str) -> list[RankGroup]:
    """Returns the groups whose files are known to be parts of a whole: by their names, or by holding shards."""
    return [group for group in _alike(folder) if group.has_known_name or _holds_shards(group)]


def model_group(folder: str) -> RankGroup | None:
    """Returns the group that is the folder's model. None if there is none, or several that are equally likely."""
    groups = [group for group in find_groups(folder) if group.is_model]
    if known := [group for group in groups if group.has_known_name]:
        return known[0]
    if len(groups) > 1:
        groups = [group for group in groups if "model" in group.template and "ema" not in group.template]
    return groups[0] if len(groups) == 1 else None


def optimizer_group(folder: str) -> RankGroup | None:
    return next((group for group in find_groups(folder) if group.is_optimizer), None)


def _alike(folder: str) -> Iterator[RankGroup]:
    labelled: dict[str, dict[Rank, str]] = defaultdict(dict)
    numbered: dict[str, list[str]] = defaultdict(list)
    for name in filter(_TORCH_FILE.fullmatch, _names(folder)):
        if rank := tuple(ranks_in(name)):
            labelled[rank_template(name)][rank] = name
        elif _NUMBER.search(name):
            numbered[_NUMBER.sub("*", name)].append(name)
    yield from (RankGroup(folder, template, dict(sorted(names.items()))) for template, names in labelled.items())
    yield from filter(None, (_numbered(folder, template, names) for template, names in numbered.items()))


def _names(folder: str) -> Iterator[str]:
    """Yields the names in a folder, and the paths in any subfolders of one rank each."""
    for name in list_folder(folder):
        if not _TORCH_FILE.fullmatch(name) and ranks_in(name) and fs.is_folder(path := os.path.join(folder, name)):
            with suppress(TfdebugError):
                yield from (f"{name}/{inner}" for inner in list_folder(path))
        else:
            yield name


def _numbered(folder: str, template: str, names: list[str]) -> RankGroup | None:
    """Groups names without the word `rank`, such as `shard_0.pt`, if the numbers that vary count as ranks do."""
    texts = [_NUMBER.findall(name) for name in names]
    columns = [{int(text) for text in column} for column in zip(*texts, strict=True)]
    is_meta = bool(_META.fullmatch(template))
    axes = [place for place, column in enumerate(columns) if len(column) > 1 or is_meta]
    if not is_meta and (not axes or any(max(columns[axis]) >= 2 * len(columns[axis]) for axis in axes)):
        return None
    fillers = iter("*" if place in axes else text for place, text in enumerate(texts[0]))
    by_rank = {tuple(int(text[axis]) for axis in axes): name for text, name in zip(texts, names, strict=True)}
    return RankGroup(folder, re.sub(r"\*", lambda _: next(fillers), template), dict(sorted(by_rank.items())))


def _holds_shards(group: RankGroup) -> bool:
    """Whether the first or the last file names a distributed tensor. One of them may be damaged."""
    for rank in {min(group.names), max(group.names)}:
        with suppress(TfdebugError):
            file = fs.file(os.path.join(group.folder, group.names[rank]))
            if _DISTRIBUTED_TENSOR.search(read_bytes(file, 0, min(file.size, _PEEK_BYTES))):
                return True
    return False
