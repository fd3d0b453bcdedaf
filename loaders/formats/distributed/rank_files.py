"""Loads a model that is saved as a file for each rank, unjoined.

Meta names them `consolidated.00.pth` and on, and verl `model_world_size_8_rank_0.pt`.
"""

import os
import re

from tfdebug.loaders.formats.distributed.ranks import (
    absent_ranks,
    add_rank,
    missing_files_defect,
    without_repeated_notes,
)
from tfdebug.loaders.formats.registry import load_part
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.tensors.checkpoint import Checkpoint

_NAME = re.compile(r"(?P<head>consolidated\.|model_world_size_(?P<size>[0-9]{1,6})_rank_)(?P<rank>[0-9]{1,6})\.pth?")


def load(folder: str) -> Checkpoint:
    matches = list(filter(None, map(_NAME.fullmatch, list_folder(folder))))
    first = matches[0]
    names = {(int(found["rank"]),): found[0] for found in matches if found["head"] == first["head"]}
    whole = Checkpoint(is_partition=True)
    for (rank,), name in sorted(names.items()):
        add_rank(whole, load_part(os.path.join(folder, name)), f"rank_{rank:02}/")
    if holes := absent_ranks(names, [int(first["size"] or 0)]):
        digits, suffix = 1 if first["size"] else 2, first[0][first.end("rank") :]
        absent = [f"{first['head']}{rank:0{digits}}{suffix}" for (rank,) in holes]
        why = f"from a save by {first['size']} ranks" if first["size"] else "though a later rank is there"
        whole.defects.append(missing_files_defect(folder, absent, why))
    whole.defects = without_repeated_notes(whole.defects)
    return whole
